"""How many CUDA graphs one rank captures over a whole `caprl` run, acted out on a CPU.

    python -m bench.captures

The workspace, the KV cache and the GPU's buckets are the real ones. The model and the graphs do nothing.
"""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from engine import kv_cache
from engine.graphs import WORKSPACE
from engine.switches import CUDA_GRAPHS, DECODE_KERNEL, ON
from support.batching import blocks, chunks
from support.settings import parse_settings
from train_grpo import Settings

RANKS, HELD_OUT, TEXT_TOKENS = 8, 500, 30
ENGINE: Any = SimpleNamespace(device=torch.device("cpu"), decode_step=lambda *_: None)


def decode(images: int, group_size: int, settings: Settings, rng: np.random.Generator) -> None:
    """Image sizes are even from 64 tokens to the cap. Lengths are lognormal about 512, and 0.2% run to the limit."""
    prompts = (TEXT_TOKENS + rng.integers(64, settings.max_image_tokens + 1, images)).tolist()
    limit = settings.max_new_tokens
    for part, _ in blocks(images, group_size, max(prompts), limit, settings.sampling_tokens):
        count = len(prompts[part])
        lengths = rng.lognormal(np.log(512) - 0.45**2 / 2, 0.45, count * group_size).clip(1, limit)
        lengths[rng.random(len(lengths)) < 0.002] = limit
        sizes = kv_cache.Sizes(1, 1, 1, 1, count, group_size, max(prompts[part]), limit)
        cache = WORKSPACE.cache_for(ENGINE, sizes)
        cache.start(torch.zeros(count, 1), prompts[part], prompts[part])
        for t in range(limit - 1):
            cache.drop(torch.tensor(lengths <= t + 1))
            if len(cache.rows) == 0:
                break
            cache.append(cache.rows)


def main() -> None:
    settings = parse_settings(Settings, None, ["--config=caprl", "--train_data=unused"])
    rng = np.random.default_rng(0)
    ON[CUDA_GRAPHS] = ON[DECODE_KERNEL] = True
    graph = SimpleNamespace(replay=lambda: None)
    with (
        patch.multiple(kv_cache, ROW_BUCKET=16, TOKEN_BUCKET=256, DROP_EVERY=16),
        patch.multiple(
            torch.cuda, graph_pool_handle=object, CUDAGraph=lambda: graph, graph=lambda *_, **__: nullcontext()
        ),
    ):
        for step in range(settings.steps):
            if step % settings.eval_every == 0:
                for batch in chunks(range(HELD_OUT // RANKS), 64):
                    decode(len(batch), 1, settings, rng)
            decode(settings.images_per_step // RANKS, settings.group_size, settings, rng)
    print(f"{settings.steps} steps: {WORKSPACE.captures} captures, of which {len(WORKSPACE.graphs)} are alive")


if __name__ == "__main__":
    main()
