"""The `reward` setting: a weighted sum of built-in rewards and users' own functions."""

import functools
import re
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from support.errors import UserError
from support.scoring.text_metrics import COCO_METRICS, coco_scorer

BUILT_IN = ("mcq", "wrong", "length", "judge", "cider", *COCO_METRICS, "bcmr", "none")
BCMR = {"bleu1": 0.5, "bleu2": 0.5, "bleu3": 1, "bleu4": 1, "cider": 1, "meteor": 5, "rouge": 2}
TERM = re.compile(
    r"\s*(?P<sign>[+-]|^)\s*(?:(?P<weight>\d*\.?\d+(?:e-?\d+)?)\s*\*\s*)?"
    r"(?P<name>\w+(?=\s*(?:\+|$|-\s*[\d.e-]+\s*\*)|\s+-)|.+?\.py:\w+)"
)


def parse_reward(spec: str) -> dict[str, float]:
    """`mcq + 0.2*length - 0.5*my_file.py:my_function` as weights by name. It finds faults before any model loads."""
    weights: dict[str, float] = {}
    spec, position = spec.strip(), 0
    while position < len(spec) or not position:
        term = TERM.match(spec, position)
        if not term or not (term["name"] in BUILT_IN or ".py:" in term["name"]):
            raise UserError(
                f"setting reward: cannot read '{spec[position:].strip()}'. Write a sum such as 'mcq + 0.2*length', "
                f"of {', '.join(BUILT_IN)} or my_file.py:my_function"
            )
        position, scale = term.end(), float(term["weight"] or 1) * (-1 if term["sign"] == "-" else 1)
        for name, weight in {"bcmr": BCMR, "none": {}}.get(term["name"], {term["name"]: 1}).items():
            weights[name] = weights.get(name, 0) + scale * weight
    for name in weights:
        if name in COCO_METRICS:
            coco_scorer(name)
        elif name not in BUILT_IN:
            user_function(name)
    return weights


def needs_questions(weights: dict[str, float]) -> bool:
    return bool(weights.keys() & {"mcq", "wrong"})


def needs_references(weights: dict[str, float]) -> bool:
    return bool(weights.keys() & {"cider", *COCO_METRICS})


@functools.cache
def user_function(name: str) -> Callable[..., Any]:
    file, _, function = name.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"setting reward: there is no file {file}")
    sys.path.append(str(path.parent))  # it may import its neighbours
    try:
        found = runpy.run_path(str(path)).get(function)
    except Exception as error:
        raise UserError(f"setting reward: {file} failed to load: {where_raised(error)}") from error
    if not callable(found):
        raise UserError(f"setting reward: {file} has no function {function}")
    return found


def call_user_reward(name: str, examples: Any, captions: list[list[Any]]) -> Tensor:
    """[B, G]. A failure stops the run: a reward of 0 in its place would be trained on."""
    try:
        values = torch.as_tensor(user_function(name)(examples, captions), dtype=torch.float64).detach().cpu()
    except Exception as error:
        raise UserError(f"the reward {name} failed: {where_raised(error)}") from error
    if values.shape != (shape := (len(captions), len(captions[0]))):
        raise UserError(f"the reward {name} gave shape {tuple(values.shape)}, not (images, captions) = {shape}")
    return values


def where_raised(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
