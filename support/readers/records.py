"""Text files to raw rows: JSON Lines, JSON and delimited tables, whatever their fields mean."""

import csv
import gc
import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

from support.errors import UserError

MAX_ROW_CHARACTERS = 250_000_000
MAX_TITLE_LINES = 50


class Record(NamedTuple):
    where: str  # the file and the row, for messages
    fields: Any
    reread: Callable[[], Any] | None = None  # fetches the fields again, so that embedded images need not be kept


@lru_cache(maxsize=1024)
def field_name(written: str) -> str:
    """' Image Path', 'image-path' and 'imagePath' are all 'image_path'."""
    return re.sub(r"[\s_-]+|(?<=[a-z]{2})(?=[A-Z])", "_", str(written).strip()).lower()


@contextmanager
def paused_garbage_collection() -> Iterator[None]:
    """Rows form no cycles, and searching millions of them for one makes loading grow faster than the file."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Lines:
    """A file's lines from a byte offset on. Knows the last line's number and the next one's offset."""

    def __init__(self, path: str, offset: int = 0, limit: int = 0) -> None:
        self.path, self.offset, self.limit, self.number = path, offset, limit or MAX_ROW_CHARACTERS, 0

    def __iter__(self) -> Iterator[str]:
        # Bad bytes pass as surrogates and fail in `encode`, where their line is known.
        with open(self.path, encoding="utf-8", errors="surrogateescape", newline="") as file:
            file.seek(self.offset)
            while line := file.readline(self.limit + 1):
                self.number += 1
                if len(line) > self.limit:
                    raise UserError(f"{self.where} is longer than the limit of {self.limit:,} characters")
                try:
                    self.offset += len(line.encode())
                except UnicodeEncodeError:
                    raise UserError(f"{self.where} is not UTF-8 text: save the file as UTF-8") from None
                yield line.removeprefix("\ufeff")

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.number}"


def json_records(path: str) -> Iterator[Record]:
    """One record per line of JSON Lines, or per item of a JSON array."""
    if _is_json_lines(path):
        lines, offset = _Lines(path), 0
        for line in lines:
            if line.strip():
                yield Record(lines.where, _parse_json(line, path, lines.number), partial(_json_at, path, offset))
            offset = lines.offset
        return
    document = _parse_json("".join(_Lines(path, limit=os.path.getsize(path))), path, 1)
    for number, fields in enumerate(document if isinstance(document, list) else [document], 1):
        yield Record(f"{path}, item {number}", fields)


def _is_json_lines(path: str) -> bool:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        if file.read(100).lstrip().startswith("["):  # an array's one line may hold any number of rows
            return False
    first = next((line.strip() for line in _Lines(path) if line.strip()), "{}")
    return first.endswith("}")


def _parse_json(text: str, path: str, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise UserError(f"{where}: not valid JSON ({error.msg})") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}, line {first_line}: not valid JSON ({error})") from None


def _json_at(path: str, offset: int) -> Any:
    return json.loads(next(iter(_Lines(path, offset))))


def table_records(path: str, image_columns: Collection[str]) -> Iterator[Record]:
    """One record per row below the header, which is the first row that names an image column."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _Lines(path)
    header, separator = _find_header(lines, image_columns)
    rows = _split(lines, separator)
    while True:
        where, offset = f"{path}, line {lines.number + 1}", lines.offset
        try:
            cells = next(rows, None)
        except csv.Error as error:
            raise UserError(f'{where}: {error}. Quote a cell that contains ", and double each " inside it') from None
        if cells is None:
            return
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"{where} has {len(cells)} cells and the header has {len(header)}. "
                f"Keep empty cells, and quote a cell that contains {separator!r}"
            )
        yield Record(where, dict(zip(header, cells)), partial(_cells_at, path, offset, header, separator))


def _find_header(lines: _Lines, image_columns: Collection[str]) -> tuple[list[str], str]:
    for line in islice(lines, MAX_TITLE_LINES):
        splits = {separator: next(csv.reader([line], delimiter=separator), []) for separator in ",\t;|"}
        separator = max(splits, key=lambda separator: len(splits[separator]))
        header = [field_name(cell.strip(' "')) for cell in splits[separator]]
        if any(name in image_columns for name in header):
            if repeated := [name for name in header if name and header.count(name) > 1]:
                raise UserError(f"{lines.where}: the header names the column {repeated[0]!r} twice")
            while not header[-1]:
                header.pop()
            return header, separator
    raise UserError(f"{lines.path} has no header row that names an image column ({', '.join(image_columns)})")


def _split(lines: _Lines, separator: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _cells_at(path: str, offset: int, header: list[str], separator: str) -> dict[str, str]:
    return dict(zip(header, next(_split(_Lines(path, offset), separator))))
