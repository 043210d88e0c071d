"""What the user names as data, to raw rows: a file, a folder of images or a hub data set."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from support.errors import UserError, import_extra
from support.readers.records import Record, json_records, table_records

IMAGE_FIELDS = ("image", "images", "image_path", "image_name", "image_file", "file_name", "filename")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".heic")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
FILE_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet")
BATCH_ROWS = 64
HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*)/[\w.-]+(:[\w.-]+)?")  # owner/name or owner/name:subset


def read_records(source: str, split: str) -> Iterator[Record]:
    suffix = Path(source).suffix.lower()
    if os.path.isdir(source):
        return _folder_records(source, split)
    if not os.path.exists(source):
        hub_id = HUB_ID.fullmatch(source)
        if hub_id and suffix not in FILE_SUFFIXES and not os.path.isdir(hub_id["owner"]):
            name, _, subset = source.partition(":")
            return _dataset_records(source, lambda datasets: _one_split(datasets, name, subset, split))
        raise UserError(f"{source}: no such file or folder")
    if suffix in JSON_SUFFIXES:
        return json_records(source)
    if suffix in TABLE_SUFFIXES:
        return table_records(source, IMAGE_FIELDS)
    if suffix == ".parquet":
        return _dataset_records(source, lambda datasets: _parquet(datasets, source))
    raise UserError(f"{source}: cannot read this kind of file. Give a folder or one of {', '.join(FILE_SUFFIXES)}")


def _folder_records(folder: str, split: str) -> Iterator[Record]:
    paths = sorted(glob.glob("**/*.*", root_dir=folder, recursive=True))  # glob skips hidden files
    images = [path for path in paths if path.lower().endswith(IMAGE_SUFFIXES)]
    if sum(path.endswith(".parquet") for path in paths) > len(images):  # a downloaded hub data set
        return _dataset_records(folder, lambda datasets: _one_split(datasets, folder, "", split))
    return (Record(folder, {"image": path}) for path in images)


def _parquet(datasets: Any, path: str) -> Any:
    """Not `Dataset.from_parquet`: that holds a row group in memory, and a row group is often the whole file."""
    from pyarrow import parquet

    def rows(path: str, modified: float) -> Iterator[dict[str, Any]]:  # the arguments are the cache's key
        for batch in parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False).iter_batches(BATCH_ROWS):
            yield from batch.to_pylist()

    features = datasets.Features.from_arrow_schema(parquet.read_schema(path).remove_metadata())
    arguments = {"path": os.path.abspath(path), "modified": os.path.getmtime(path)}
    return datasets.Dataset.from_generator(rows, features, gen_kwargs=arguments, writer_batch_size=BATCH_ROWS)


def _one_split(datasets: Any, name: str, subset: str, split: str) -> Any:
    loaded = datasets.load_dataset(name, subset or None, split=split or None)
    if split:
        return loaded
    if len(loaded) > 1:  # joining them would put test rows into training
        raise ValueError(f"it has the splits {', '.join(loaded)}: choose one with the split setting")
    return next(iter(loaded.values()))


def _dataset_records(source: str, load: Callable[[Any], Any]) -> Iterator[Record]:
    """`datasets` keeps a memory-mapped copy in its cache, in which any row is cheap to reach."""
    datasets = import_extra("datasets", f"reading {source}")
    datasets.disable_progress_bars()
    try:
        dataset = load(datasets).with_format("arrow")  # leaves images as bytes
    except Exception as error:  # from the network, the file system or Arrow
        raise UserError(f"cannot load the data set {source}: {error.__cause__ or error}") from error
    rows = (row for batch in dataset.iter(BATCH_ROWS) for row in batch.to_pylist())
    for index, fields in enumerate(rows):
        yield Record(f"{source}, row {index + 1}", fields, partial(_row_at, dataset, index))


def _row_at(dataset: Any, index: int) -> dict[str, Any]:
    return dataset[index].to_pylist()[0]
