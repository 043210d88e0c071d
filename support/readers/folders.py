"""The records of a folder of images, with what its sub-folders and the files beside the images say about them."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from support.errors import UserError, import_extra
from support.readers.fields import Fields, Renames, field_name
from support.readers.records import Record

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".heic")
METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
# Only such a name is worth importing `datasets` for, which a plain folder must not need.
LIKE_A_SPLIT = re.compile(r"(?<![a-z])(train|e?val|dev|test)(ing|id|idation|uation)?(?![a-z])")
NO_SPLIT = "none"  # so that an image beside the split folders is not taken for a member of them all

ReadFile = Callable[[str], Iterator[Record]]


def folder_records(folder: str, paths: list[str], split: str, renames: Renames, read: ReadFile) -> Iterator[Record]:
    """`paths` are the folder's files, relative to it and in order. `read` gives the records of a metadata file."""
    images = [path for path in paths if is_image(path)]
    texts = {path for path in paths if path.endswith(".txt")}
    described = _metadata(folder, paths, renames, read)
    splits = _splits(folder, set(map(_sub_folder, images)))
    other_split = NO_SPLIT if splits and split else ""

    for image in images:
        beside = {"split": splits.get(_sub_folder(image), other_split)}
        text_file = image.rpartition(".")[0] + ".txt"
        if text_file in texts:
            try:
                beside["txt"] = Path(folder, text_file).read_text("utf-8-sig").strip()
            except UnicodeDecodeError:
                yield Record(os.path.join(folder, text_file), None, fault="not UTF-8 text: save the file as UTF-8")
        if image not in described:
            yield Record(folder, beside | {"image": image})
        for record in described.pop(image, []):
            filled = {name: value for name, value in record.fields.items() if value or name not in beside}
            yield Record(record.where, beside | filled)
    for records in described.values():  # bad rows, and images that the listing lacks
        for record in records:
            if isinstance(record.fields, dict):
                sub_folder = _sub_folder(os.path.relpath(record.where, folder))  # that of its metadata file
                record.fields.setdefault("split", splits.get(sub_folder, other_split))
            yield record


def is_image(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def _sub_folder(path: str) -> str:
    return path.rpartition("/")[0]


def _metadata(folder: str, paths: list[str], renames: Renames, read: ReadFile) -> dict[str, list[Record]]:
    """The rows of all metadata files, by the image that they name."""
    described = defaultdict(list)
    for path in paths:
        if path.rpartition("/")[2] not in METADATA_FILES:
            continue
        try:
            records = list(read(os.path.join(folder, path)))
        except UserError as error:  # the images can still be captioned
            records = [Record(folder, None, fault=str(error))]
        for record in records:
            image = _move_image_path(record.fields, os.path.dirname(path), renames)
            described[image].append(record)
    return described


def _move_image_path(fields: Fields | None, sub_folder: str, renames: Renames) -> str:
    """Makes a path that starts at its metadata file start at the top folder, and returns it. "" if there is none."""
    if isinstance(fields, dict):
        for name, value in fields.items():
            if renames.names_image(field_name(name)) and isinstance(value, str) and is_image(value.strip()):
                fields[name] = os.path.normpath(os.path.join(sub_folder, value.strip().replace("\\", "/")))
                return fields[name]
    return ""


def _splits(folder: str, sub_folders: set[str]) -> dict[str, str]:
    """The split of each sub-folder that is in one, by the rules of `datasets`. The outermost name decides."""
    splits = {}
    for sub_folder in sub_folders:
        for name in reversed(sub_folder.lower().split("/")):
            if not LIKE_A_SPLIT.search(name):
                continue
            data_files = import_extra("datasets.data_files", f"reading the splits of {folder}")
            for split, patterns in data_files.DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME.items():
                if any(fnmatchcase(f"/{name}/", pattern) for pattern in patterns):
                    splits[sub_folder] = str(split)
    return splits
