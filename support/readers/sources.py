"""What the user names as data, to records: a file, a folder of images or a hub data set."""

import glob
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from support.errors import UserError
from support.readers.fields import Renames
from support.readers.folders import folder_records, is_image
from support.readers.formats import unpack_document
from support.readers.hub import hub_records, parquet_records
from support.readers.records import Record, json_records
from support.readers.tables import table_records

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
FILE_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet")
HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*)/[\w.-]+(:[\w.-]+)?")  # owner/name or owner/name:subset


def read_records(source: str, split: str, renames: Renames) -> Iterator[Record]:
    if os.path.isdir(source):
        return _read_folder(source, split, renames)
    if os.path.exists(source):
        return _read_file(source, renames)
    hub_id = HUB_ID.fullmatch(source)
    if not hub_id or source.lower().endswith(FILE_SUFFIXES) or os.path.isdir(hub_id["owner"]):
        raise UserError(f"{source}: no such file or folder")
    name, _, subset = source.partition(":")
    return hub_records(source, name, subset, split)


def _read_folder(folder: str, split: str, renames: Renames) -> Iterator[Record]:
    paths = sorted(glob.glob("**/*.*", root_dir=folder, recursive=True))  # glob skips hidden files
    parquet_files = sum(path.endswith(".parquet") for path in paths)
    if parquet_files > sum(map(is_image, paths)):  # a downloaded hub data set
        return hub_records(folder, folder, "", split)
    return folder_records(folder, paths, split, renames, partial(_read_file, renames=renames))


def _read_file(path: str, renames: Renames) -> Iterator[Record]:
    suffix = Path(path).suffix.lower()
    if suffix in JSON_SUFFIXES:
        for record in json_records(path):
            yield from unpack_document(record)
    elif suffix in TABLE_SUFFIXES:
        yield from table_records(path, renames.names_image)
    elif suffix == ".parquet":
        yield from parquet_records(path)
    else:
        raise UserError(f"{path}: cannot read this kind of file. Give a folder or one of {', '.join(FILE_SUFFIXES)}")
