"""Examples (an image with its questions and reference captions) and the batch for step n.

`python data.py FILE` prints any supported source as it is read, in our layout. See docs/data.md.
"""

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from support.errors import UserError, run_main
from support.images import ImageSource, image_as_text, locate_image
from support.readers.formats import RawQuestion, Row, read_rows
from support.readers.options import LETTERS, answer_index, protect_labels, refers_to_others
from support.readers.records import paused_garbage_collection
from support.readers.scenes import scene_file
from support.readers.splits import in_split

MAX_OPTIONS = 25  # the last letter is for the reward's own "Can not answer", which replaces any stored one
STORED_ABSTENTIONS = ("can not answer based on the caption", "cannot answer based on the caption", "can not answer")


@dataclass(frozen=True, slots=True)
class Question:
    """Multiple-choice (`options` and `answer`) or open (`accepted`)."""

    text: str
    options: tuple[str, ...] = ()
    answer: int = -1  # an index into options
    accepted: tuple[str, ...] = ()
    category: str = ""

    @property
    def keeps_order(self) -> bool:
        """Whether shuffling would change what an option means, as with "Both A and B"."""
        return refers_to_others(self.options)


@dataclass(frozen=True, slots=True)
class Example:
    id: str
    image: ImageSource
    questions: tuple[Question, ...] = ()
    captions: tuple[str, ...] = ()
    labelled_by: str = ""  # the model that wrote the questions, if a model did
    split: str = ""
    extra: dict[str, Any] = field(default_factory=dict, hash=False)  # the row's other fields


@paused_garbage_collection()
def load_examples(
    source: str, image_root: str = "", split: str = "", check_images: bool = True, fields: Sequence[str] = ()
) -> tuple[list[Example], Counter[str]]:
    """One example per image, in the source's order, and what was left out, by reason."""
    if source.startswith("scenes:"):
        source, image_root, split = str(scene_file(source.removeprefix("scenes:"))), "", ""
    root = os.path.abspath(image_root or (source if os.path.isdir(source) else os.path.dirname(source)))
    examples: dict[ImageSource, Example] = {}
    first_seen: dict[str, str] = {}  # id -> row
    left_out: Counter[str] = Counter()
    for row in read_rows(source, split):
        if not in_split(row.split, split):
            left_out[f"rows of the split {row.split!r}"] += 1
            continue
        if len(row.images) > 1:
            left_out["rows with several images"] += 1
            continue
        try:
            example = _example(row, root, check_images, left_out)
        except UserError as error:
            raise UserError(f"{row.where}: {error}") from None
        if earlier := examples.get(example.image):
            example = _merge(earlier, example)
        elif example.id in first_seen:
            raise UserError(f"{row.where}: the id {example.id!r} names another image in {first_seen[example.id]}")
        else:
            first_seen[example.id] = row.where
        examples[example.image] = example
    if not examples:
        raise UserError(f"{source} has no images" + (f" to use: left out {describe(left_out)}" if left_out else ""))
    return list(examples.values()), left_out


def load_and_report(
    source: str, image_root: str = "", split: str = "", check_images: bool = True, fields: Sequence[str] = ()
) -> list[Example]:
    examples, left_out = load_examples(source, image_root, split, check_images, fields)
    _say(f"{source}: {len(examples):,} images" + (f"; left out {describe(left_out)}" if left_out else ""), sys.stdout)
    return examples


def _say(message: str, stream: TextIO) -> None:
    """On the first rank only. ranks.say would make this file import torch."""
    if os.environ.get("RANK", "0") == "0":
        print(message, file=stream, flush=True)


def _example(row: Row, root: str, check_images: bool, left_out: Counter[str]) -> Example:
    image = row.images[0]
    default_id = image if isinstance(image, str) else image.digest[:16]
    if isinstance(image, str):
        image = locate_image(image, root, must_exist=check_images)
    questions = []
    for number, raw in enumerate(row.questions, 1):
        try:
            question = _question(raw)
        except UserError as error:
            raise UserError(f"question {number} ({raw.text[:60]!r}): {error}") from None
        if question:
            questions.append(question)
        else:
            left_out["questions without an answer"] += 1
    return Example(row.id or default_id, image, tuple(questions), tuple(row.captions), row.labelled_by, row.split)


def _question(raw: RawQuestion) -> Question | None:
    """The checked question, or None if it has no answer."""
    answers = raw.answer if isinstance(raw.answer, list) else [raw.answer]
    if answers in ([], [""]):
        return None
    if not raw.options:
        return Question(raw.text, accepted=tuple(map(str, answers)), category=raw.category)
    if len(answers) > 1:
        raise UserError(f"a question with options takes one answer, not {answers}")
    kept = [i for i, option in enumerate(raw.options) if option and option.lower() not in STORED_ABSTENTIONS]
    if not 2 <= len(kept) <= MAX_OPTIONS:
        raise UserError(f"needs 2 to {MAX_OPTIONS} options, and has {len(kept)}")
    answer = answer_index(answers[0], raw.options)
    if not raw.options[answer]:
        raise UserError(f"the answer {answers[0]!r} names an empty option")
    if answer not in kept:  # the stored answer is "Can not answer"
        return None
    return Question(raw.text, tuple([raw.options[i] for i in kept]), kept.index(answer), category=raw.category)


def _merge(first: Example, second: Example) -> Example:
    questions, captions = first.questions + second.questions, first.captions + second.captions
    return Example(first.id, first.image, questions, captions, first.labelled_by or second.labelled_by, first.split)


def keep_usable(
    examples: list[Example], source: str, *, questions: bool = False, captions: bool = False
) -> list[Example]:
    """The examples that have all that is asked for: multiple-choice questions, reference captions, or both."""
    usable = []
    left_out: Counter[str] = Counter()
    for example in examples:
        if questions and (open_count := sum(not question.options for question in example.questions)):
            left_out["open questions"] += open_count
            example = replace(example, questions=tuple(question for question in example.questions if question.options))
        if questions and not example.questions:
            left_out["images without a multiple-choice question"] += 1
        elif captions and not example.captions:
            left_out["images without a reference caption"] += 1
        else:
            usable.append(example)
    if not usable:
        raise UserError(f"{source} has nothing to use: left out {describe(left_out)}")
    if left_out:
        _say(f"{source}: left out {describe(left_out)}", sys.stderr)
    return usable


def describe(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {what}" for what, count in counts.items())


def batch_indices(count: int, step: int, size: int, seed: int) -> list[int]:
    """The examples of a 0-based step: its slice of one shuffled epoch after another."""
    places = range(step * size, (step + 1) * size)
    return [int(_epoch_order(count, place // count, seed)[place % count]) for place in places]


@lru_cache(maxsize=4)
def _epoch_order(count: int, epoch: int, seed: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def to_row(example: Example, folder: Path) -> dict:
    """The example in our layout, for a file in `folder`. Empty fields are omitted."""
    row = {
        "id": example.id,
        "image": image_as_text(example.image, folder),
        "questions": [_question_row(question) for question in example.questions],
        "captions": list(example.captions),
        "labelled_by": example.labelled_by,
        "split": example.split,
    }
    return {name: value for name, value in row.items() if value} | example.extra


def _question_row(question: Question) -> dict:
    answer = LETTERS[question.answer] if question.options else list(question.accepted)
    options = protect_labels(list(question.options))
    row = {"question": question.text, "options": options, "answer": answer, "category": question.category}
    return {name: value for name, value in row.items() if value}


def main() -> None:
    parser = argparse.ArgumentParser(description="Print data as it is read, in the project's JSONL layout.")
    parser.add_argument("source", help="a data file, a folder of images or a hub data set id")
    parser.add_argument("--image_root", default="", help="where image paths start (default: the file's folder)")
    parser.add_argument("--split", default="", help="keep only this split")
    args = parser.parse_args()
    examples, left_out = load_examples(args.source, args.image_root, args.split)
    folder = Path(args.source) if os.path.isdir(args.source) else Path(args.source).parent
    for example in examples:
        line = json.dumps(to_row(example, folder), ensure_ascii=False) + "\n"
        sys.stdout.buffer.write(line.encode(errors="backslashreplace"))
    questions = [question for example in examples for question in example.questions]
    counts = Counter({"images": len(examples), "captions": sum(len(example.captions) for example in examples)})
    counts.update("multiple-choice questions" if question.options else "open questions" for question in questions)
    print(
        f"{args.source}: {describe(counts)}" + (f"; left out {describe(left_out)}" if left_out else ""), file=sys.stderr
    )


if __name__ == "__main__":
    run_main(main)
