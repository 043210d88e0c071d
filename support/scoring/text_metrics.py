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
    module = import_extra(f"pycocoevalcap.{kind}.{kind}", name)
    scorer_class = getattr(module, kind.capitalize())
    if kind == "bleu":
        return scorer_class(int(name[-1]))
    return scorer_class()


def coco_metric(name: str, captions: Sequence[str], references: Sequence[Sequence[str]]) -> tuple[float, list[float]]:
    """pycocoevalcap's score for the whole set, and for each caption."""
    if not captions:
        return 0.0, []
    ours = {}
    theirs = {}
    for index, caption in enumerate(captions):
        ours[index] = [_tokenized(caption)]
        theirs[index] = [_tokenized(text) for text in references[index]]
    if name.startswith("bleu"):
        whole, each = coco_scorer(name).compute_score(theirs, ours, verbose=0)
        return whole[-1], each[-1]  # it gives BLEU-1 up to the one that was asked for
    whole, each = coco_scorer(name).compute_score(theirs, ours)
    return float(whole), list(each)


def _tokenized(text: str) -> str:
    return " ".join(words(text))


def has_bad_ending(caption: str) -> bool:
    """As in "a man riding a horse with a"."""
    tokens = words(caption)
    return bool(tokens) and tokens[-1] in DANGLING


def repetition(caption: str) -> float:
    """The share of a caption's four-word runs that it has used before."""
    tokens = words(caption)
    runs = list(zip(tokens, tokens[1:], tokens[2:], tokens[3:]))
    if not runs:
        return 0.0
    return 1 - len(set(runs)) / len(runs)


def _comparable(answer: str) -> str:
    """A reply may end as a sentence does. Its full stop goes, and so an accepted answer's must too, as in "U.K."."""
    answer = " ".join(answer.lower().split())
    return answer.rstrip(".") or answer


def relaxed_accuracy(answer: str, accepted: Sequence[str]) -> float:
    """ChartQA's rule: a number within 5%, or else the same text in any case."""
    given = _comparable(answer)
    guess = _number(given)
    for right in map(_comparable, accepted):
        if given == right:
            return 1.0
        truth = _number(right)
        if guess is not None and truth and abs(guess - truth) / abs(truth) <= 0.05:
            return 1.0
    return 0.0


def _number(text: str) -> float | None:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        return None
    if text.endswith("%"):
        value /= 100
    return value if math.isfinite(value) else None


def anls(answer: str, accepted: Sequence[str]) -> float:
    """InfoVQA's rule, average normalised Levenshtein similarity: one minus the edit distance, and 0 below one half."""
    given = _comparable(answer)
    best = 0.0
    for right in map(_comparable, accepted):
        longer = max(len(given), len(right), 1)
        best = max(best, 1 - edit_distance(given, right) / longer)
    return best if best >= 0.5 else 0.0


def edit_distance(first: str, second: str) -> int:
    """row[j] is the distance from the start of `first` that has been read to second[:j]."""
    row = list(range(len(second) + 1))
    for i, left in enumerate(first, 1):
        above = row
        row = [i]
        for j, right in enumerate(second, 1):
            delete = above[j] + 1
            insert = row[j - 1] + 1
            replace = above[j - 1] + (left != right)
            row.append(min(delete, insert, replace))
    return row[-1]
