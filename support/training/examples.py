"""The examples to train on, and those that are held out."""

import heapq
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from data import Example, keep_usable, load_and_report
from support import ranks
from support.batching import derive_seed
from support.errors import UserError
from support.runs import validity
from support.training.checks import begun_with

if TYPE_CHECKING:
    from train_grpo import Settings


def load_data(settings: "Settings") -> tuple[list[Example], list[Example]]:
    load = partial(load_and_report, image_root=settings.image_root, fields=settings.fields)
    needs_captions = settings.needs_references or settings.forced_tokens > 0
    train = load(settings.train_data, split="train")
    train = keep_usable(train, settings.train_data, questions=settings.needs_questions, captions=needs_captions)
    if settings.hold_out:
        train, held_out = split_off(train, settings.hold_out)
    elif settings.eval_data:
        held_out = load(settings.eval_data, split=settings.eval_split)
    else:
        held_out = []
    if settings.eval_scorer and not any(example.questions for example in held_out):
        raise UserError("setting eval_scorer is given, but there are no held-out questions: see hold_out and eval_data")

    shared = ranks.on_first(lambda: ids_of_copies(train, held_out)) if held_out else set()
    if not shared:
        return train, held_out
    overlap = f"{len(shared):,} images of train_data are also held out, such as {min(shared)}"
    if begun_with(settings).get("the content of train_data") == train_digest(settings, train):
        ranks.say(f"Warning: {overlap}. This run has trained on them, so its held-out figures are too high.")
        return train, held_out
    if len(shared) == len(train):
        raise UserError("every image of train_data is also in eval_data, so none is held out")
    ranks.say(f"{overlap}. They are left out of training.")
    return [example for example in train if example.id not in shared], held_out


def split_off(examples: list[Example], count: int) -> tuple[list[Example], list[Example]]:
    """The choice depends on the ids alone, so runs with other seeds or ranks hold the same images out."""
    if count >= len(examples):
        raise UserError(f"setting hold_out is {count:,}, but train_data has only {len(examples):,} images")
    held_out = heapq.nsmallest(count, examples, key=lambda example: derive_seed("hold_out", example.id))
    ids = {example.id for example in held_out}
    ranks.say(f"{count:,} of them are held out for evaluation.")
    return [example for example in examples if example.id not in ids], held_out


def train_digest(settings: "Settings", train: Sequence[Example]) -> str:
    if settings.needs_questions:  # as format version 1 takes it
        train = [replace(example, questions=example.multiple_choice) for example in train]
    return validity.data_digest(train)


def ids_of_copies(examples: Sequence[Example], originals: Sequence[Example]) -> set[str]:
    """The examples whose image has the bytes of an original's. Only files of an original's size are read."""
    digests = {validity.stamp(example.image).digest for example in originals} - {""}
    sizes = {file_size(example) for example in originals}
    found = set()
    for example in examples:
        size = file_size(example)
        may_be_copy = None in sizes or size is None or size in sizes
        if may_be_copy and validity.stamp(example.image).digest in digests:
            found.add(example.id)
    return found


def file_size(example: Example) -> int | None:
    """None for an image that is not a file of its own."""
    return os.path.getsize(example.image) if isinstance(example.image, str) and os.path.isfile(example.image) else None
