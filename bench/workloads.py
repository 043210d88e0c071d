"""The steps that the speed benchmarks time, as flags of train_grpo.py."""

import json
from pathlib import Path
from string import ascii_lowercase
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from rollout import FREE
from support.forks import Batch
from support.optimizer import Optimizer
from support.training.examples import load_data
from tests.random_models import save_random_model
from train_grpo import Settings, Trainer

PAPER = 16, 1000, 512  # one GPU's images, their tokens, and a caption's mean length
PIXELS_PER_TOKEN = 28  # a side, in Qwen2.5-VL
SPREAD = 0.45  # the standard deviation of a caption's log length


def random_workload(folder: Path, true_size: bool, images: int, image_tokens: int, caption_tokens: int) -> list[str]:
    """The paper's recipe on Qwen2.5 models with random weights: 5 questions a caption, KL on, the tower training."""
    for family in ("qwen2_5_vl", "qwen2"):
        if not (folder / family).exists():
            save_random_model(family, folder / family, true_size)
    rng, lines = np.random.default_rng(0), []
    side = int(image_tokens**0.5)
    for index in range(images):
        size = (side * PIXELS_PER_TOKEN, image_tokens // side * PIXELS_PER_TOKEN, 3)
        Image.fromarray(rng.integers(0, 256, size, dtype=np.uint8)).save(folder / f"{index}.jpg")
        texts = [[random_words(count, rng) for count in (12, 3, 3, 3, 3)] for _ in range(5)]
        questions = [{"question": text, "options": options, "answer": "A"} for text, *options in texts]
        lines.append(json.dumps({"image": f"{index}.jpg", "questions": questions}) + "\n")
    (folder / "data.jsonl").write_text("".join(lines))
    settings = {
        "policy": folder / "qwen2_5_vl",
        "scorer": folder / "qwen2",
        "train_data": folder / "data.jsonl",
        "images_per_step": images,
        "max_image_tokens": image_tokens,
        "max_new_tokens": 4 * caption_tokens,
        "questions_per_caption": 0,
        "check_scorer": False,
    }
    return ["--config=caprl", *(f"--{name}={value}" for name, value in settings.items())]


def random_words(count: int, rng: np.random.Generator) -> str:
    return " ".join(map("".join, rng.choice(list(ascii_lowercase), (count, 3))))


def caption_lengths(images: int, group_size: int, max_new_tokens: int) -> torch.Tensor:
    """[B, G]: lognormal, with a mean of a quarter of the limit, and one that runs to it, as on the slowest rank."""
    count = images * group_size
    normal = torch.special.ndtri((torch.arange(count) + 0.5) / count)
    lengths = (max_new_tokens / 4 * torch.exp(SPREAD * normal - SPREAD**2 / 2)).long().clamp(2, max_new_tokens)
    lengths[-1] = max_new_tokens
    return lengths[torch.randperm(len(lengths), generator=torch.Generator().manual_seed(0))].view(images, group_size)


def batch_with_set_lengths(trainer: Trainer, step: int) -> Batch:
    """All but a caption's first token are given, which saves the sampler no work. A random model would never stop."""
    settings, batch = trainer.settings, trainer.batch(step)
    lengths = caption_lengths(settings.images_per_step, settings.group_size, settings.max_new_tokens)
    forced = torch.randint(256, (*lengths.shape, settings.max_new_tokens), generator=torch.Generator().manual_seed(0))
    forced[..., 0] = FREE
    batch.forced_ids = forced.scatter_(2, lengths[..., None] - 1, trainer.policy.stop_tokens[0])
    return batch


def one_of_eight(settings: Settings) -> Trainer:
    """The first of a node's eight ranks, alone: it has an eighth of the optimizer's state, and talks to no other."""

    def optimizer(*args: Any) -> Optimizer:
        with patch("support.ranks.count", return_value=8):
            return Optimizer(*args)

    with patch("train_grpo.Optimizer", optimizer):
        return Trainer(settings, *load_data(settings))
