"""Where a GPU's time goes in the paper's step: the kernels of each phase, and the launches of one decode layer.

python -m bench.kernels [--setting value ...]
"""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from bench import workloads
from engine.kv_cache import KVCache
from support import hardware
from support.runs.step_log import StepLog
from support.settings import parse_settings
from train_grpo import Settings, Trainer

TOKENS = 32  # of decoding, profiled at a time
STARTS = (192, 1600)  # while all the rows are there, and in the tail


@contextmanager
def profiled(title: str, repeats: int = 1, most: int = 22) -> Iterator[None]:
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        start = hardware.clock()
        yield
        seconds = hardware.clock() - start
    kernels = [event for event in recording.key_averages() if event.self_device_time_total > 0]
    kernels.sort(key=lambda event: -event.self_device_time_total)
    busy, launches = sum(event.self_device_time_total for event in kernels), sum(event.count for event in kernels)
    print(
        f"\n{title}: {1e3 * seconds / repeats:.2f} ms, {busy / 1e3 / repeats:.2f} in {launches / repeats:.0f} kernels"
    )
    for event in kernels[:most]:
        print(f"{event.self_device_time_total / 1e3 / repeats:9.3f} ms {event.count / repeats:7.1f}x {event.key[:90]}")


def profile_step(trainer: Trainer) -> None:
    window, append = ExitStack(), KVCache.append

    def append_and_watch(cache: KVCache, tokens: Tensor) -> None:
        if cache.written - TOKENS in STARTS:
            window.close()
        if cache.written in STARTS:
            window.enter_context(profiled(f"A token after {cache.written}, with {len(cache.rows)} rows", TOKENS))
        append(cache, tokens)

    class ProfiledLog(StepLog):
        @contextmanager
        def phase(self, name: str) -> Iterator[None]:
            with ExitStack() as stack:
                if name in ("reward", "update"):
                    stack.enter_context(profiled(name.capitalize()))
                yield

    with patch.object(KVCache, "append", append_and_watch), window:
        trainer.step(workloads.batch_with_set_lengths(trainer, 1), ProfiledLog())


@torch.no_grad()
def profile_prefill_and_layer(trainer: Trainer) -> None:
    engine, settings = trainer.policy.engine, trainer.settings
    assert engine
    prompts = trainer.batch(0).prompts
    with ExitStack() as stack:
        with profiled("Prefill"):
            cache = stack.enter_context(engine.prefill(prompts, settings.group_size, settings.max_new_tokens))
        tokens, positions, layers = cache.inputs(len(cache.rows), settings.max_new_tokens)
        counts = []
        for depth in (1, 2):
            with profile(activities=[ProfilerActivity.CUDA]) as recording:
                engine.decode_step(tokens, positions, layers[:depth])
                torch.cuda.synchronize()
            counts.append(sum(event.count for event in recording.key_averages() if event.self_device_time_total > 0))
    print(f"\nA decode layer is {counts[1] - counts[0]} launches")


def main() -> None:
    hardware.set_up()
    with tempfile.TemporaryDirectory() as folder:
        flags = workloads.random_workload(Path(folder), True, *workloads.PAPER)
        trainer = workloads.one_of_eight(parse_settings(Settings, None, [*flags, f"--out={folder}", *sys.argv[1:]]))
        trainer.step(workloads.batch_with_set_lengths(trainer, 0), StepLog())  # compiles and captures
        profile_prefill_and_layer(trainer)
        profile_step(trainer)


if __name__ == "__main__":
    main()
