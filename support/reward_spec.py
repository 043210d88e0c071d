"""The `reward` setting: a weighted sum of products of built-in rewards and users' own functions."""

import functools
import re
import runpy
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from data import Example
from rollout import Caption
from support.errors import UserError
from support.scoring.text_metrics import COCO_METRICS, coco_scorer
from support.settings import CommonSettings, setting

JUDGE_PROMPT = "Caption: {caption}\nHow accurate and complete is this caption of the image? Give a score from 1 to 5."
BUILT_IN = ("mcq", "belief", "supported", "finished", "wrong", "length", "judge", "cider", *COCO_METRICS)
BCMR = {"bleu1": 0.5, "bleu2": 0.5, "bleu3": 1, "bleu4": 1, "cider": 1, "meteor": 5, "rouge": 2}
SHORTHANDS: dict[str, dict[str, float]] = {"bcmr": BCMR, "none": {}}
WEIGHT = re.compile(r"\s*(?P<sign>[+-]|^)\s*(?:(?P<weight>\d*\.?\d+(?:e-?\d+)?)\s*\*)?")
FACTOR = re.compile(
    r"\s*(?P<name>\w+(?=\s*(?:[+*^]|$|-\s*[\d.e-]+\s*\*)|\s+-)|.+?\.py:\w+)"
    r"(?:\s*(?:\^|\*\*)\s*(?P<power>[1-9]\d?))?(?P<times>\s*\*)?"
)

Product = tuple[str, ...]  # the terms that are multiplied


@dataclass(kw_only=True)
class RewardSettings(CommonSettings):
    reward: str = setting(
        "mcq", "a sum, such as 'mcq + 0.2*length - 0.5*wrong' or my_file.py:my_function", section="The reward"
    )
    scorer: str = setting("Qwen/Qwen2.5-3B-Instruct", "the text-only model that answers the questions; empty: none")
    questions_per_caption: int = setting(0, "questions drawn for each image in a step; 0: each of its questions once")
    cannot_answer: bool = setting(False, "offer a 'cannot answer' option; the `wrong` reward turns this on")
    check_scorer: bool = setting(True, "refuse a scorer that cannot read, or a judge that cannot see", may_change=True)
    length_free: int = setting(0, "the `length` reward is 1 up to this many tokens")
    length_limit: int = setting(0, "the `length` reward falls to 0 at this many tokens; if not given, max_new_tokens")
    judge: str = setting("", "the VLM of the `supported` and `judge` rewards; empty: the policy before training")
    judge_prompt: str = setting(JUDGE_PROMPT, "asks the judge for a score from 1 to 5; holds {caption}")

    @property
    def reward_terms(self) -> set[str]:
        return set(chain(*parse_reward(self.reward)))

    @property
    def needs_questions(self) -> bool:
        return bool(self.reward_terms & {"mcq", "belief", "wrong"})

    @property
    def needs_references(self) -> bool:
        return bool(self.reward_terms & {"cider", *COCO_METRICS})

    @property
    def reward_files(self) -> list[Path]:
        return [file_of(name) for name in terms_of(parse_reward(self.reward)) if name not in BUILT_IN]


def terms_of(products: Iterable[Product]) -> list[str]:
    """Each once, in the order in which they are written."""
    return list(dict.fromkeys(chain(*products)))


def parse_reward(spec: str) -> dict[Product, float]:
    """`mcq - 0.5*length*mcq^2` as {("mcq",): 1, ("length", "mcq", "mcq"): -0.5}. It finds faults before models load."""
    weights: dict[Product, float] = defaultdict(float)
    spec = spec.strip()
    position = 0
    while position < len(spec) or not position:
        scale, product, position = read_product(spec, position)
        if product[0] in SHORTHANDS:
            for name, weight in SHORTHANDS[product[0]].items():
                weights[(name,)] += scale * weight
        else:
            weights[product] += scale
    for name in terms_of(weights):
        if name in COCO_METRICS:
            coco_scorer(name)
        elif name not in BUILT_IN:
            user_function(name)
    return dict(weights)


def read_product(spec: str, start: int) -> tuple[float, Product, int]:
    """Its signed weight, its terms, and where it ends."""
    weight = WEIGHT.match(spec, start)
    factor = weight and FACTOR.match(spec, weight.end())
    names: list[str] = []
    while weight and factor:
        names += [factor["name"]] * int(factor["power"] or 1)
        if factor["times"]:
            factor = FACTOR.match(spec, factor.end())
        elif all(name in BUILT_IN or ".py:" in name for name in names) or (len(names) == 1 and names[0] in SHORTHANDS):
            return float(weight["sign"] + (weight["weight"] or "1")), tuple(names), factor.end()
        else:
            break
    raise UserError(
        f"setting reward: cannot read '{spec[start:].strip()}'. Write a sum such as 'mcq + 0.2*length*mcq^2', "
        f"of {', '.join([*BUILT_IN, *SHORTHANDS])} or my_file.py:my_function"
    )


def require_finite(name: str, values: Tensor, examples: Sequence[Example]) -> None:
    """`values` is [B, G]."""
    for example, group in zip(examples, values):
        if not group.isfinite().all():
            raise UserError(f"the reward {name} is NaN or infinite for a caption of image {example.id}")


def file_of(name: str) -> Path:
    return Path(name.rpartition(":")[0]).expanduser().resolve()


@functools.cache
def user_function(name: str) -> Callable[..., Any]:
    file, _, function = name.rpartition(":")
    path = file_of(name)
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


def call_user_reward(name: str, examples: Sequence[Example], captions: list[list[Caption]]) -> list[float]:
    """A number for each of the B * G captions. A failure stops the run: a 0 in its place would be trained on."""
    try:
        values = torch.as_tensor(user_function(name)(examples, captions), dtype=torch.float64).detach().cpu()
    except Exception as error:
        raise UserError(f"the reward {name} failed: {where_raised(error)}") from error
    shape = len(captions), len(captions[0])
    if values.shape != shape:
        raise UserError(f"the reward {name} gave shape {tuple(values.shape)}, not (images, captions) = {shape}")
    return values.flatten().tolist()


def where_raised(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
