"""The records of delimited tables: CSV, TSV and their like."""

import csv
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from support.errors import UserError
from support.readers.fields import field_name
from support.readers.records import MAX_ROW_CHARACTERS, Lines, Record

SEPARATORS = ",\t;|"
MAX_TITLE_LINES = 50


def table_records(path: str, names_image: Callable[[str], bool]) -> Iterator[Record]:
    """One record per row below the header, which is the first row that names an image column."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = Lines(path)
    header, separator = _find_header(lines, names_image)
    for where, offset, cells in _rows(lines, separator):
        if isinstance(cells, csv.Error):
            yield Record(where, None, fault=f'{cells}. Quote a cell that contains ", and double each " inside it')
        elif not any(map(str.strip, cells)):
            continue
        elif len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
            counts = f"it has {len(cells)} cells and the header has {len(header)}"
            yield Record(where, None, fault=f"{counts}. Keep empty cells, and quote a cell that contains {separator!r}")
        else:
            reread = partial(_cells_at, path, offset, header, separator)
            yield Record(where, _named(header, cells), reread)


def _find_header(lines: Lines, names_image: Callable[[str], bool]) -> tuple[list[str], str]:
    first_row: list[str] = []
    for line in islice(lines, MAX_TITLE_LINES):
        splits = {separator: next(csv.reader([line], delimiter=separator), []) for separator in SEPARATORS}
        separator = max(splits, key=lambda separator: len(splits[separator]))
        header = [cell.strip(' "') for cell in splits[separator]]
        first_row = first_row or header
        names = [field_name(cell) for cell in header]
        if not any(map(names_image, names)):
            continue
        for name in names:
            if name and names.count(name) > 1:
                raise UserError(f"{lines.where}: the header names the column {name!r} twice")
        while not header[-1].strip():
            header.pop()
        return header, separator
    raise UserError(
        f"{lines.path} has no header row that names an image column; it begins with {first_row!r:.200}. "
        'Call that column "image", or name it with --fields image=NAME'
    )


def _rows(lines: Lines, separator: str) -> Iterator[tuple[str, int, list[str] | csv.Error]]:
    """Each row's place, its byte offset, and its cells or what is wrong with its quotes."""
    reader = _reader(lines, separator)
    while True:
        offset, number = lines.offset, lines.number
        cells: list[str] | csv.Error
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # A stray quote may have swallowed the lines below it, so go back and take its own line alone.
            lines = Lines(lines.path, offset, number)
            line = next(iter(lines))
            reader = _reader(lines, separator)
            # Files with tabs or bars, such as Flickr30k's, often quote nothing: there a quote is part of the text.
            cells = line.rstrip("\r\n").split(separator) if separator in "\t|" else error
        yield f"{lines.path}, line {number + 1}", offset, cells


def _reader(lines: Lines, separator: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _named(header: list[str], cells: list[str]) -> dict[str, str]:
    fields = dict(zip(header, cells))
    fields.pop("", None)  # a column without a name, such as the row numbers that pandas writes
    return fields


def _cells_at(path: str, offset: int, header: list[str], separator: str) -> dict[str, str]:
    _, _, cells = next(_rows(Lines(path, offset), separator))
    if isinstance(cells, csv.Error):
        raise cells
    return _named(header, cells)
