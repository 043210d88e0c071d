"""Examples (an image with its questions and reference captions) and the batch for step n.

`python data.py SOURCE` prints any supported source as it is read, in our layout. See docs/data.md.
"""

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from support.errors import UserError, run_main
from support.images import ImageSource
from support.readers.left_out import describe, say, summary, unused_fields
from support.readers.order import refers_to_others
from support.readers.rows import read_rows
from support.readers.splits import in_split
from support.readers.writing import to_row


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
    split: str = ""  # "" if the row names none
    extra: dict[str, Any] = field(default_factory=dict, hash=False)  # the row's other fields

    @property
    def multiple_choice(self) -> tuple[Question, ...]:
        return tuple(question for question in self.questions if question.options)

    @property
    def open_questions(self) -> tuple[Question, ...]:
        return tuple(question for question in self.questions if not question.options)


def load_examples(
    source: str, image_root: str = "", split: str = "", check_images: bool = True, fields: Sequence[str] = ()
) -> tuple[list[Example], Counter[str]]:
    """One example per image, in the source's order, and what was left out, by reason. `fields` are "ours=theirs"."""
    examples: dict[ImageSource, Example] = {}
    left_out: Counter[str] = Counter()
    for row in read_rows(source, image_root, split, check_images, fields, left_out):
        questions = tuple([Question(*question) for question in row.questions])
        example = Example(row.id, row.image, questions, tuple(row.captions), row.labelled_by, row.split, row.extra)
        if row.image in examples:
            example = _merge(examples[row.image], example)
        examples[row.image] = example
    return list(examples.values()), left_out


def _merge(first: Example, second: Example) -> Example:
    """Two rows of one image. If either is held out, so is the image."""
    split = first.split
    if second.split and in_split(first.split, "train"):
        split = second.split
    questions = first.questions + second.questions
    captions = first.captions + second.captions
    labelled_by = first.labelled_by or second.labelled_by
    return Example(first.id, first.image, questions, captions, labelled_by, split, second.extra | first.extra)


def load_and_report(
    source: str, image_root: str = "", split: str = "", check_images: bool = True, fields: Sequence[str] = ()
) -> list[Example]:
    examples, left_out = load_examples(source, image_root, split, check_images, fields)
    say(summary(source, examples, left_out), sys.stdout)
    return examples


def keep_usable(
    examples: list[Example], source: str, *, questions: bool = False, captions: bool = False
) -> list[Example]:
    """The examples that have all that is asked for: multiple-choice questions, reference captions, or both."""
    usable = []
    left_out: Counter[str] = Counter()
    for example in examples:
        if questions and example.open_questions:  # they stay in the example, for a user's own reward
            left_out["open questions"] += len(example.open_questions)
        if questions and not example.multiple_choice:
            left_out["images without a multiple-choice question"] += 1
        elif captions and not example.captions:
            left_out["images without a reference caption"] += 1
        else:
            usable.append(example)
    if not usable:
        raise UserError(f"{source} has nothing to use: left out {describe(left_out)}{unused_fields(examples)}")
    if left_out:
        say(f"{source}: left out {describe(left_out)}")
    return usable


def batch_indices(count: int, step: int, size: int, seed: int) -> list[int]:
    """The examples of a 0-based step: its slice of one shuffled epoch after another."""
    indices = []
    for place in range(step * size, (step + 1) * size):
        epoch, place_in_epoch = divmod(place, count)
        order = _epoch_order(count, epoch, seed)
        indices.append(int(order[place_in_epoch]))
    return indices


@lru_cache(maxsize=4)
def _epoch_order(count: int, epoch: int, seed: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def main() -> None:
    parser = argparse.ArgumentParser(description="Print data as it is read, in the project's JSONL layout.")
    parser.add_argument("source", help="a data file, a folder of images or a hub data set id")
    parser.add_argument("--image_root", default="", help="where image paths start (default: the file's folder)")
    parser.add_argument("--split", default="", help="keep only this split")
    parser.add_argument("--fields", nargs="+", default=[], metavar="OURS=THEIRS", help="for example captions=text")
    args = parser.parse_args()

    examples, left_out = load_examples(args.source, args.image_root, args.split, fields=args.fields)
    folder = Path(args.source) if os.path.isdir(args.source) else Path(args.source).parent
    for example in examples:
        line = json.dumps(to_row(example, folder), ensure_ascii=False) + "\n"
        sys.stdout.buffer.write(line.encode(errors="backslashreplace"))
    say(summary(args.source, examples, left_out))


if __name__ == "__main__":
    run_main(main)
