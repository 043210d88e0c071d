"""The records of Parquet files and hub data sets, through the `datasets` library."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from support.errors import UserError, import_extra
from support.readers.records import Record
from support.readers.splits import in_split

if TYPE_CHECKING:
    from datasets import Dataset

BATCH_ROWS = 64
Loaded = tuple["Dataset", str]  # and the split to give its rows, or "" to leave them as they are


def parquet_records(path: str) -> Iterator[Record]:
    return _records(path, partial(_load_parquet, path))


def hub_records(source: str, name: str, subset: str, split: str) -> Iterator[Record]:
    return _records(source, partial(_load_split, name, subset, split))


def _records(source: str, load: Callable[[ModuleType], Loaded]) -> Iterator[Record]:
    """`datasets` keeps a memory-mapped copy in its cache, in which any row is cheap to reach."""
    datasets = import_extra("datasets", f"reading {source}")
    datasets.disable_progress_bars()
    try:
        dataset, split = load(datasets)
    except Exception as error:  # from the network, the file system or Arrow
        raise UserError(f"cannot load the data set {source}: {error.__cause__ or error}") from error
    dataset = dataset.with_format("arrow")  # leaves images as bytes
    index = 0
    for batch in dataset.iter(BATCH_ROWS):
        for fields in batch.to_pylist():
            if split:
                fields["split"] = split
            yield Record(f"{source}, row {index + 1}", fields, partial(_row_at, dataset, index))
            index += 1


def _row_at(dataset: "Dataset", index: int) -> dict[str, Any]:
    return dataset[index].to_pylist()[0]


def _load_parquet(path: str, datasets: ModuleType) -> Loaded:
    """Not `Dataset.from_parquet`: that holds a row group in memory, and a row group is often the whole file."""
    from pyarrow import parquet

    def rows(path: str, modified: float) -> Iterator[dict[str, Any]]:  # the arguments are the cache's key
        file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        for batch in file.iter_batches(BATCH_ROWS):
            yield from batch.to_pylist()

    schema = parquet.read_schema(path).remove_metadata()
    features = datasets.Features.from_arrow_schema(schema)
    arguments = {"path": os.path.abspath(path), "modified": os.path.getmtime(path)}
    dataset = datasets.Dataset.from_generator(rows, features, gen_kwargs=arguments, writer_batch_size=BATCH_ROWS)
    return dataset, ""


def _load_split(name: str, subset: str, wanted: str, datasets: ModuleType) -> Loaded:
    """A data set has splits of its own, and its rows may have a `split` column too, perhaps with other names."""
    splits = datasets.load_dataset(name, subset or None, split=None)
    matching = [wanted] if wanted in splits else [split for split in splits if in_split(split, wanted)]
    if len(matching) > 1:  # joining them would put test rows into training
        raise ValueError(f"it has the splits {', '.join(splits)}: choose one with the split setting")
    if not matching:
        first, *others = splits.values()
        if not others and "split" in first.column_names:  # all in one, for the column to divide
            return first, ""
        return datasets.load_dataset(name, subset or None, split=wanted), ""  # a slice, or else its error

    split = str(matching[0])
    dataset = splits[split]
    if list(splits) == ["train"]:  # the name that `datasets` gives to data that has no splits
        return dataset, ""
    in_column = dataset.unique("split") if "split" in dataset.column_names else []
    if any(value and in_split(str(value), split) for value in in_column):
        return dataset, ""
    return dataset, split
