"""The mean gap between the sampler's and the trainer's log-probabilities: healthy, and with faults planted.

python -m bench.gap
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch

from data import load_examples
from engine.kv_cache import KVCache
from evaluate import INSTRUCTION
from model import Model
from rollout import Sampler
from support import hardware
from support.forks import Prefix, prompt_batches
from support.settings import ModelSettings


@contextmanager
def other_images(prompts: list[Prefix]) -> Iterator[None]:
    prompts.reverse()
    yield
    prompts.reverse()


def main() -> None:
    hardware.set_up()
    policy = Model("HuggingFaceTB/SmolVLM-256M-Instruct", "policy", ModelSettings(max_image_tokens=64))
    prompts = next(prompt_batches(load_examples("scenes:val")[0], 2, policy.prompter, INSTRUCTION)).prompts
    start = KVCache.start

    def starting(shift: int, hidden: int = 0) -> Any:
        def faulty(cache: KVCache, ends: torch.Tensor, lengths: list[int], positions: list[int]) -> None:
            start(cache, ends, [length - hidden for length in lengths], [position + shift for position in positions])

        return patch.object(KVCache, "start", faulty)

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
            trainers = policy.predict(prompts, rollout.tokens, rollout.mask, 1.0).logprobs.view_as(rollout.logprobs)
        gap = (trainers - rollout.logprobs)[rollout.mask].abs()
        print(f"| {name} | {gap.mean():.3f} |")


if __name__ == "__main__":
    main()
