"""The fields of a row that no reader took, which become `Example.extra`."""

import json
from collections import Counter
from typing import Any

from support.readers.fields import Fields, field_name
from support.readers.image_fields import BASE64_START

MAX_CHARACTERS = 20_000  # of one value, since every example stays in memory


class NotKept(Exception):
    pass


def extra_fields(names: list[str], unused: Fields, left_out: Counter[str]) -> Fields:
    """Under their names as written, and as values that JSON can hold."""
    extra = {}
    for name in names:
        if field_name(name) not in unused:
            continue
        try:
            extra[name] = _small_json_value(unused[field_name(name)])
        except NotKept:
            left_out[f"binary or very long values of the unused field {name!r}"] += 1
    return extra


def _small_json_value(value: Any) -> Any:
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, str):
        is_image = len(value) > 64 and BASE64_START.match(value)
        if is_image or len(value) > MAX_CHARACTERS:
            raise NotKept
        return value
    text = ENCODER.encode(value)
    if len(text) > MAX_CHARACTERS:
        raise NotKept
    return DECODER.decode(text)


def _spell(value: Any) -> str:
    """Parquet has types that JSON lacks, such as dates."""
    if isinstance(value, bytes):
        raise NotKept
    return str(value)


ENCODER = json.JSONEncoder(default=_spell, ensure_ascii=False)
DECODER = json.JSONDecoder(parse_constant=lambda name: None)  # NaN and Infinity are not JSON
