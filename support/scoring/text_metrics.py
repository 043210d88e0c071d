"""Scores of a caption or an answer against accepted ones, other than CIDEr-D."""

import functools
import math
import shutil
from collections.abc import Sequence
from typing import Any

from support.errors import UserError, import_extra
from support.scoring.cider import words

COCO_METRICS = ("bleu1", "bleu2", "bleu3", "bleu4", "rouge", "meteor")
DANGLING = {"a", "an", "the", "and", "of", "in", "on", "at", "to", "for", "with", "his", "her", "its", "their", "is"}


@functools.cache
def coco_scorer(name: str) -> Any:
    if name == "meteor" and not shutil.which("java"):
        raise UserError("meteor needs Java, and there is no `java` on the PATH")
    kind = name.rstrip("1234")
    scorer = getattr(import_extra(f"pycocoevalcap.{kind}.{kind}", name), kind.capitalize())
    return scorer(int(name[-1])) if kind == "bleu" else scorer()


def coco_metric(name: str, captions: Sequence[str], references: Sequence[Sequence[str]]) -> tuple[float, list[float]]:
    """pycocoevalcap's score for the whole set, and for each caption."""
    ours = {index: [" ".join(words(caption))] for index, caption in enumerate(captions)}
    theirs = {index: [" ".join(words(text)) for text in group] for index, group in enumerate(references)}
    if not ours:
        return 0.0, []
    if name.startswith("bleu"):
        whole, each = coco_scorer(name).compute_score(theirs, ours, verbose=0)
        return whole[-1], each[-1]
    whole, each = coco_scorer(name).compute_score(theirs, ours)
    return float(whole), list(each)


def has_bad_ending(caption: str) -> bool:
    """As in "a man riding a horse with a"."""
    return bool(DANGLING.intersection(words(caption)[-1:]))


def repetition(caption: str) -> float:
    """The share of a caption's four-word runs that it has used before."""
    tokens = words(caption)
    runs = list(zip(tokens, tokens[1:], tokens[2:], tokens[3:]))
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def relaxed_accuracy(answer: str, accepted: Sequence[str]) -> float:
    """ChartQA's rule: a number within 5%, or else the same text in any case."""

    def number(text: str) -> float | None:
        try:
            value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            return None
        return value if math.isfinite(value) else None

    def matches(given: str, right: str) -> bool:
        guess, truth = number(given), number(right)
        return abs(guess - truth) / abs(truth) <= 0.05 if guess is not None and truth else given == right

    return float(any(matches(answer.strip().lower(), right.strip().lower()) for right in accepted))


def anls(answer: str, accepted: Sequence[str]) -> float:
    """InfoVQA's rule: one minus the normalised edit distance, and 0 below one half."""
    given, *rights = (" ".join(text.lower().split()) for text in (answer, *accepted))
    best = max(1 - edit_distance(given, right) / max(len(given), len(right), 1) for right in rights)
    return best if best >= 0.5 else 0.0


def edit_distance(first: str, second: str) -> int:
    row = list(range(len(second) + 1))
    for i, left in enumerate(first, 1):
        above, row = row, [i]
        for j, right in enumerate(second, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (left != right)))
    return row[-1]
