"""The steps that the speed benchmarks time, as flags of train_grpo.py."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from rollout import FREE, Sampler
from tests.random_models import save_random_model

PIXELS_PER_TOKEN = 28  # a side, in Qwen2.5-VL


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
        texts = [[" ".join(f"w{word}" for word in rng.integers(0, 999, n)) for n in (12, 3, 3, 3, 3)] for _ in range(5)]
        questions = [{"question": text, "options": options, "answer": "A"} for text, *options in texts]
        lines.append(json.dumps({"image": f"{index}.jpg", "questions": questions}) + "\n")
    (folder / "data.jsonl").write_text("".join(lines))
    settings = {
        "policy": folder / "qwen2_5_vl",
        "scorer": folder / "qwen2",
        "train_data": folder / "data.jsonl",
        "images_per_step": images,
        "max_image_tokens": image_tokens,
        "max_new_tokens": caption_tokens * 3 // 2,
        "questions_per_caption": 0,
        "check_scorer": False,
    }
    return ["--config=caprl", *(f"--{name}={value}" for name, value in settings.items())]


def caption_lengths(images: int, group_size: int, max_new_tokens: int) -> torch.Tensor:
    """[B, G], spread evenly from a third of the limit up to it."""
    lengths = torch.linspace(max_new_tokens // 3, max_new_tokens, images * group_size).long()
    return lengths[torch.randperm(len(lengths), generator=torch.Generator().manual_seed(0))].view(images, group_size)


def forced_to_end_at(sampler: Sampler, lengths: torch.Tensor) -> torch.Tensor:
    """All but the first token are given, which saves the sampler no work. A tiny model would stop too early."""
    forced = torch.randint(256, (*lengths.shape, sampler.max_new_tokens), generator=torch.Generator().manual_seed(0))
    forced[..., 0] = FREE
    forced.scatter_(2, lengths[..., None] - 1, sampler.policy.stop_tokens[0])
    return forced
