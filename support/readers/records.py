"""Records, which are a source's rows before their fields mean anything, and those of JSON files."""

import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from support.errors import UserError

MAX_ROW_CHARACTERS = 250_000_000


class Record(NamedTuple):
    where: str  # the file and the row, for messages
    fields: Any
    reread: Callable[[], Any] | None = None  # fetches the fields again, so that embedded images need not be kept
    fault: str = ""  # why the row could not be parsed


class Lines:
    """A file's lines from a byte offset on. Knows the last line's number and the next one's offset."""

    def __init__(self, path: str, offset: int = 0, number: int = 0, limit: int = 0) -> None:
        self.path = path
        self.offset = offset
        self.number = number
        self.limit = limit or MAX_ROW_CHARACTERS

    def __iter__(self) -> Iterator[str]:
        # Bad bytes pass as surrogates and fail in `encode`, where their line is known.
        with open(self.path, encoding="utf-8", errors="surrogateescape", newline="") as file:
            file.seek(self.offset)
            for line in iter(partial(file.readline, self.limit + 1), ""):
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
        return _line_records(path)
    return _document_records(path)


def _is_json_lines(path: str) -> bool:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        if file.read(100).lstrip().startswith("["):  # an array's one line may hold any number of rows
            return False
    filled_lines = filter(None, map(str.strip, Lines(path)))
    if next(filled_lines, "{}").endswith("}"):
        return True
    # The first line may just be a bad row.
    has_whole_rows = any(line.startswith("{") and line.endswith("}") for line in islice(filled_lines, 1))
    return has_whole_rows and not path.lower().endswith(".json")


def _line_records(path: str) -> Iterator[Record]:
    lines = Lines(path)
    offset = 0
    for line in lines:
        if line.strip():
            yield _parse(line, path, lines.number, partial(_json_at, path, offset))
        offset = lines.offset


def _document_records(path: str) -> Iterator[Record]:
    lines = Lines(path, limit=os.path.getsize(path))
    document = _parse("".join(lines), path, 1)
    if document.fault:
        raise UserError(f"{document.where}: {document.fault}")
    items = document.fields if isinstance(document.fields, list) else [document.fields]
    for number, fields in enumerate(items, 1):
        yield Record(f"{path}, item {number}", fields)


def _parse(text: str, path: str, first_line: int, reread: Callable[[], Any] | None = None) -> Record:
    where = f"{path}, line {first_line}"
    try:
        return Record(where, json.loads(text.rstrip()), reread)
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        return Record(where, None, fault=f"not valid JSON ({error.msg})")
    except (ValueError, RecursionError) as error:
        return Record(where, None, fault=f"not valid JSON ({error})")


def _json_at(path: str, offset: int) -> Any:
    line = next(iter(Lines(path, offset)))
    return json.loads(line)
