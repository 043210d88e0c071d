"""The host's share of one GPU's step of the paper, with no GPU: the true shapes on the meta device, which has no data.

    python -m bench.host_time

Decoding is left out, since graphs replay it. Nothing is compiled, and every layer is recomputed. Much of the meta
device is written in Python, so compare these times only with each other.
"""

import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from PIL import Image

import model
from bench import workloads
from data import Question
from engine import patches
from engine.shared import Engine
from engine.switches import FLASH_ATTENTION, ON
from reward import Scorer
from support import loading
from support.forks import Fork, Prefix
from support.settings import parse_settings
from support.training.checkpointing import checkpoint_layers
from support.training.models import frozen_copy
from tests.random_models import qwen
from train_grpo import Settings

SETTINGS = parse_settings(Settings, None, ["--config=caprl", "--train_data=unused"])
SIZE = 31 * workloads.PIXELS_PER_TOKEN, 32 * workloads.PIXELS_PER_TOKEN
GRID = torch.tensor([[1, 64, 62]])  # of patches
LENGTHS = workloads.caption_lengths(workloads.PAPER[0], SETTINGS.group_size, SETTINGS.max_new_tokens).tolist()


def on_meta(family: str, role: str) -> model.Model:
    config, processor = qwen(family, true_size=True)
    with torch.device("meta"):
        hf = loading.model_class(config).from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    patches.install(hf)
    with (
        patch.object(loading, "load_pretrained", return_value=(hf, processor)),
        patch.object(loading, "banned_tokens", return_value=hf.lm_head.weight[:, 0].bool()),
        patch.object(model, "start_engine", return_value=Engine(hf, SETTINGS.micro_batch_tokens)),
    ):
        return model.Model(family, role, SETTINGS)


def read_grids_on_the_host(tower: Any) -> None:
    """The tower cuts its windows by the grid's values."""
    tower.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {"grid_thw": GRID.expand(len(kwargs["grid_thw"]), -1)}), with_kwargs=True
    )
    [rotary] = (module for name, module in tower.named_children() if "rotary" in name)
    rotary.register_forward_pre_hook(lambda _, args: tuple(arg.to("meta") for arg in args))


def prefill(policy: Any, prompts: list[Prefix]) -> None:
    with torch.no_grad(), policy.engine.prefill(prompts, SETTINGS.group_size, SETTINGS.max_new_tokens):
        pass


@torch.no_grad()
def reward(scorer: Scorer) -> None:
    questions = tuple(Question(f"w{index} " * 12, ("w1 w2 w3",) * 4, 0) for index in range(5))
    readings = [(f"w{length} " * length, questions) for group in LENGTHS for length in group]
    scorer.model.path.next_token_logits(scorer.forks(readings), torch.arange(4))


def update(policy: model.Model, reference: model.Model, prompts: list[Prefix]) -> None:
    for captions in policy.path.split_into_passes([len(prompt) for prompt in prompts], LENGTHS):
        forks = {image: Fork(prompts[image], []) for image, _ in captions}
        for image, member in captions:
            forks[image].branches.append([1] * (LENGTHS[image][member] - 1))
        for one in (reference, policy):
            states = one.path.forward(list(forks.values()))
            logprobs = one.path.on_logits(model.token_logprobs, states, one.banned, 1.0, states[:, 0].long())
        logprobs.sum().backward()
        policy.hf.zero_grad()


def least_seconds(work: Callable[[], None], prompts: list[Prefix]) -> float:
    seconds = []
    for _ in range(3):
        for prompt in prompts:
            prompt.computed.clear()
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def main() -> None:
    ON[FLASH_ATTENTION] = True
    policy, scorer = on_meta("qwen2_5_vl", "policy"), Scorer(on_meta("qwen2", "scorer"))
    read_grids_on_the_host(loading.vision_modules(policy.hf)[0])
    checkpoint_layers(policy.hf.requires_grad_(True), reserve=0)
    reference = frozen_copy(policy)
    prompts = [policy.prompter.prefix(Image.new("RGB", SIZE), SETTINGS.instruction) for _ in LENGTHS]
    phases = {
        "prefill": lambda: prefill(policy, prompts),
        "reward": lambda: reward(scorer),
        "update": lambda: update(policy, reference, prompts),
    }
    with patch("engine.towers.IMAGES_PER_CALL", 64), patch("engine.shared.LOGITS_PER_CHUNK", 2**27):  # as on a GPU
        seconds = {name: least_seconds(work, prompts) for name, work in phases.items()}
    print(*(f"{name} {value:.2f} s," for name, value in seconds.items()), f"in all {sum(seconds.values()):.2f} s")


if __name__ == "__main__":
    main()
