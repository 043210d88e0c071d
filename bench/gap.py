"""The mean gap between the sampler's and the trainer's log-probabilities: healthy, and with faults planted.

python -m bench.gap
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch

from data import load_examples
from engine.cache import Cache
from evaluate import INSTRUCTION, prepare_prompts
from model import Model, Prefix
from rollout import Sampler
from support import hardware
from support.settings import ModelSettings


@contextmanager
def other_images(prompts: list[Prefix]) -> Iterator[None]:
    prompts.reverse()
    yield
    prompts.reverse()


def main() -> None:
    hardware.set_up()
    policy = Model("HuggingFaceTB/SmolVLM-256M-Instruct", "policy", ModelSettings(max_image_tokens=64))
    prompts = [prompt for _, prompt in prepare_prompts(policy, load_examples("scenes:val")[0][:2], INSTRUCTION)[0]]
    start = Cache.start

    def starting(shift: int, hidden: int = 0) -> Any:
        def faulty(cache: Cache, lengths: list[int], positions: list[int]) -> None:
            start(cache, [length - hidden for length in lengths], [position + shift for position in positions])

        return patch.object(Cache, "start", faulty)

    cases: dict[str, tuple[AbstractContextManager, float]] = {
        "healthy": (nullcontext(), 1.0),
        "positions off by one": (starting(1), 1.0),
        "positions off by twenty": (starting(20), 1.0),
        "the prompt's last token unseen": (starting(0, hidden=1), 1.0),
        "temperature 0.7 in the sampler alone": (nullcontext(), 0.7),
        "another image's prompt": (other_images(prompts), 1.0),
    }
    for name, (fault, temperature) in cases.items():
        with fault:
            rollout = Sampler(policy, 48, temperature).sample(prompts, 8, [0, 1])
        with torch.no_grad():
            gap = (policy.logprobs(prompts, rollout.tokens, rollout.mask, 1.0) - rollout.logprobs[rollout.mask]).abs()
        print(f"| {name} | {gap.mean():.3f} |")


if __name__ == "__main__":
    main()
