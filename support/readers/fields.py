"""The names of a row's fields: ours, what other projects call the same things, and the user's own `--fields`."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from support.errors import UserError
from support.readers.left_out import say

Fields = dict[str, Any]

# Ours first. Where a row fills several of them, the first counts.
ID = ("id", "cocoid", "image_id", "imgid")
IMAGE = ("image", "images", "image_path", "image_name", "image_file", "file_name", "filename")
QUESTIONS = ("questions", "qas", "qa_list", "ground_truth")  # CapRL's filter adds `qas` beside `qa_list`
OPTIONS = ("options", "choices", "candidates")
ANSWER = ("answer", "answers", "correct_answer", "correct")
NUMBERED_IMAGE = re.compile(r"image_?\d+")
CAPTIONS = re.compile(r"captions?|caption_?\d+|sentences")

# What `--fields` can set, and the names under which a source may have it already.
ANY_ANSWER = "|".join([*ANSWER, "answer_index", "answer_text"])
KNOWN_AS = {
    "image": "|".join([*IMAGE, NUMBERED_IMAGE.pattern]),
    "id": "|".join(ID),
    "captions": CAPTIONS.pattern,
    "questions": "|".join([*QUESTIONS, "question"]),
    "question": "question",
    "options": "|".join(OPTIONS),
    "answer": ANY_ANSWER,
    "answer_index": ANY_ANSWER,
    "answer_text": ANY_ANSWER,
    "category": "category",
    "split": "split",
}


@lru_cache(maxsize=1024)
def field_name(written: str) -> str:
    """' Image Path', 'image-path' and 'imagePath' are all 'image_path'."""
    return re.sub(r"[\s_-]+|(?<=[a-z]{2})(?=[A-Z])", "_", str(written).strip()).lower()


def named_fields(value: Any, expected: str = "an object with named fields") -> Fields:
    """A copy with tidy names. Readers take their fields out of it, and what remains is unused."""
    if not isinstance(value, dict):
        raise UserError(f"expected {expected}, found {value!r:.60}")
    return dict(zip(map(field_name, value), value.values()))


def take(fields: Fields, names: Sequence[str]) -> Any:
    """Removes and returns the first of these fields that is filled. None if there is none."""
    for name in names:
        if name in fields:
            value = fields.pop(name)
            if value is not None and value != "":
                return value
    return None


@lru_cache(maxsize=1024)
def is_known_as(ours: str, name: str) -> bool:
    return re.fullmatch(KNOWN_AS[ours], name) is not None


class Renames:
    """`--fields ours=theirs ...`, where `theirs` may be several names with commas between them."""

    def __init__(self, pairs: Sequence[str]) -> None:
        self.theirs: dict[str, list[str]] = {}
        self.seen: set[str] = set()  # the names that the source has
        for pair in pairs:
            written, _, theirs = pair.partition("=")
            ours = field_name(written)
            names = [field_name(name) for name in theirs.split(",")]
            if ours not in KNOWN_AS or not all(names):
                raise UserError(f"setting fields: {pair!r} is not ours=theirs, with ours among {', '.join(KNOWN_AS)}")
            if ours in self.theirs:
                raise UserError(f"setting fields: {ours} is set twice. For several fields, write {ours}=first,second")
            self.theirs[ours] = names

    def names_image(self, name: str) -> bool:
        return name in self.theirs.get("image", ()) or is_known_as("image", name)

    def apply(self, fields: Fields) -> Fields:
        """The fields under our names. A named field replaces any that would have been read in its place."""
        if not self.theirs:
            return fields
        self.seen.update(fields)
        renamed = {}
        replaced = set()
        for ours, names in self.theirs.items():
            if fields.keys().isdisjoint(names):
                continue
            if ours == "image" and NUMBERED_IMAGE.fullmatch(names[0]):
                names = list(filter(NUMBERED_IMAGE.fullmatch, fields))  # a question about two images needs both
            values = [fields.get(name) for name in names]
            renamed[ours] = values if len(names) > 1 else values[0]
            replaced.update(names)
            replaced.update(name for name in fields if is_known_as(ours, name))
        kept = {name: value for name, value in fields.items() if name not in replaced}
        return kept | renamed

    def check_all_matched(self, source: str) -> None:
        """Training and evaluation data share one `--fields`, so a source may have our field in place of theirs."""
        for ours, names in self.theirs.items():
            missing = [name for name in names if name not in self.seen]
            if not missing or not self.seen:
                continue
            problem = f"{source} has no field {missing[0]!r}"
            has_ours = any(is_known_as(ours, name) for name in self.seen)
            if missing != names or not has_ours:
                raise UserError(f"setting fields: {problem} for {ours}. It has {', '.join(sorted(self.seen))}")
            say(f"{problem}, so it is read without --fields {ours}={','.join(names)}")
