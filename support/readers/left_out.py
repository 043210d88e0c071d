"""Counting what a load leaves out, and telling the user."""

import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TextIO

from support.errors import UserError

if TYPE_CHECKING:
    from data import Example

MAX_NAMED = 20  # bad rows beyond these are only counted
MAX_BAD_SHARE = 0.1


class Tally:
    """A few bad rows or questions are left out and named. Many mean that the source is being misread."""

    def __init__(self, left_out: Counter[str]) -> None:
        self.left_out = left_out
        self.good: Counter[str] = Counter()  # by kind: "row" or "question"
        self.bad: Counter[str] = Counter()
        self.first_fault: dict[str, str] = {}

    def add_bad(self, kind: str, fault: str) -> None:
        self.bad[kind] += 1
        self.first_fault.setdefault(kind, fault)
        if self.bad[kind] <= MAX_NAMED:
            self.left_out[f"bad {kind} ({fault})"] += 1
        else:
            self.left_out[f"more bad {kind}s"] += 1

    def check_mostly_good(self, source: str) -> None:
        for kind, bad in self.bad.items():
            total = bad + self.good[kind]
            few_in_a_small_file = bad <= min(MAX_NAMED, total / 2)
            if bad > MAX_BAD_SHARE * total and not few_in_a_small_file:
                first = self.first_fault[kind]
                raise UserError(f"{source}: {bad:,} of {total:,} {kind}s cannot be read. The first is {first}")


def describe(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {what}" for what, count in counts.items())


def unused_fields(examples: Sequence["Example"]) -> str:
    """The end of a message, which names the fields that were not read. Empty if there are none."""
    names: dict[str, object] = {}
    for example in examples:
        names.update(example.extra)
    if not names:
        return ""
    return f"; unused fields: {', '.join(names):.500} (to read one, pass it as in --fields captions=NAME question=NAME)"


def summary(source: str, examples: Sequence["Example"], left_out: Counter[str]) -> str:
    counts = Counter({"images": len(examples), "captions": 0})
    for example in examples:
        counts["captions"] += len(example.captions)
        for question in example.questions:
            counts["multiple-choice questions" if question.options else "open questions"] += 1
    line = f"{source}: {describe(counts)}"
    if left_out:
        line += f"; left out {describe(left_out)}"
    return line + unused_fields(examples)


def say(message: str, stream: TextIO | None = None) -> None:
    """On the first rank only, and by default on stderr. ranks.say would make reading data import torch."""
    if os.environ.get("RANK", "0") == "0":
        printable = message.encode(errors="backslashreplace").decode()  # a file name need not be valid Unicode
        print(printable, file=stream or sys.stderr, flush=True)
