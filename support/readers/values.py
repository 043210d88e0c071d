"""A field's value as text, as an id or as a list, however the source's format had to store it."""

import ast
import json
from contextlib import suppress
from typing import Any

from support.errors import UserError

MISSING = "nan"  # what pandas makes of an empty cell when it turns a column into text


def as_text(value: Any) -> str:
    if isinstance(value, str):
        if not value.isascii():
            check_characters(value)
        return value.strip()
    if value is None or value != value:  # only NaN differs from itself
        return ""
    if isinstance(value, int | float):
        return str(value)
    raise UserError(f"expected text, found {value!r:.60}")


def check_characters(text: str) -> None:
    """JSON spells an emoji as two escapes. One of them alone is no character, and tokenizers refuse it."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = text[error.start]
        raise UserError(f"the text holds half of a character ({half!a}), as when an emoji is cut: remove it") from None


def as_optional_text(value: Any) -> str:
    """For a field that is often empty."""
    if value is None or value == MISSING:
        return ""
    return as_text(value)


def as_id(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()  # not as_text: like the file name that it often is, an id need not be valid Unicode
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return as_text(value)


def as_list(value: Any) -> list[Any]:
    value = parse_literal(value)
    if isinstance(value, list | tuple):
        return list(value)
    if value is None or value == "":
        return []
    return [value]


def parse_literal(value: Any) -> Any:
    """The list or object that a string spells in JSON or in Python. Any other value, as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value
