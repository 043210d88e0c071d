"""Seconds per step and peak memory, ours and TRL's, in alternating processes.

    python -m bench.versus_trl demo     the demo's step with CapRL's reward, on the real models
    python -m bench.versus_trl paper    one GPU's share of the paper's step, on random weights of the true shapes
    python -m bench.versus_trl tiny     the same code path in a minute, to check the benchmark itself

Further flags are settings of train_grpo.py, and apply to both. On a CPU, TRL runs both as it comes and with our
allocator settings ("trl+malloc").
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import torch

from bench import floor, workloads
from engine.kv_cache import KVCache
from support import hardware
from support.batching import prefetched
from support.runs.step_log import StepLog
from support.settings import parse_settings
from support.training.examples import load_data
from train_grpo import Settings, Trainer

Arm = tuple[str, int]  # a trainer, and the captions in its micro-batch if it is TRL
TRL_ROWS = {"demo": [2, 16], "paper": [8], "tiny": [4]}  # the demo's are the best that we found for either allocator


def peak_gb() -> float:
    return hardware.peak_memory_bytes() / 1e9


def time_ours(settings: Settings, workload: str) -> list[dict[str, Any]]:
    trainer = workloads.one_of_eight(settings) if workload == "paper" else Trainer(settings, *load_data(settings))
    prefills: list[float] = []
    if trainer.policy.engine:
        prefill = trainer.policy.engine.prefill

        @contextmanager
        def timed_prefill(*args: Any) -> Iterator[KVCache]:
            start = hardware.clock()
            with prefill(*args) as cache:
                prefills.append(hardware.clock() - start)
                yield cache

        trainer.policy.engine.prefill = timed_prefill  # type: ignore[method-assign, assignment]

    prepare = trainer.batch if workload == "demo" else partial(workloads.batch_with_set_lengths, trainer)
    batches = prefetched(prepare, range(settings.steps))
    steps = []
    for _ in range(settings.steps):
        prefills.clear()
        log = StepLog()
        with log.phase("data"):
            batch = next(batches)
        trainer.step(batch, log)
        decode = log.metrics["seconds_sample"] - sum(prefills)
        steps.append(log.metrics | {"seconds_prefill": sum(prefills), "seconds_decode": decode})
    return steps


def time_trl(settings: Settings, workload: str, rows: int, options: str) -> list[dict[str, Any]]:
    import transformers

    from bench import trl_peer

    examples, _ = load_data(settings)
    trainer = trl_peer.trl_trainer(
        settings, examples, trl_peer.mcq_reward(settings, examples), rows, **json.loads(options)
    )
    if workload != "demo":
        lengths = workloads.caption_lengths(settings.images_per_step, settings.group_size, settings.max_new_tokens)
        trl_peer.end_captions_at(trainer, lengths)
    steps: list[dict[str, Any]] = []
    generate = trainer._generate

    def timed_generate(*args: Any) -> Any:
        """The part that vLLM would speed up."""
        start = hardware.clock()
        generated = generate(*args)
        steps.append({"seconds_sample": hardware.clock() - start})
        return generated

    trainer._generate = timed_generate  # type: ignore[method-assign, assignment]

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = hardware.clock()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            steps[-1]["seconds"] = hardware.clock() - self.start
            steps[-1]["length"] = trainer._metrics["train"]["completions/mean_length"][-1]

    trainer.add_callback(Timer())
    trainer.train()
    return steps


def worker(args: argparse.Namespace, flags: list[str]) -> None:
    settings = parse_settings(Settings, None, flags)
    if args.worker != "trl":
        hardware.set_up()
    if args.worker == "ours":
        steps = time_ours(settings, args.workload)
    else:
        steps = time_trl(settings, args.workload, args.trl_rows[0], args.trl_options)
    print("\n" + json.dumps({"steps": steps[1:], "peak_gb": peak_gb()}))  # the first step warms up


def measure(workload: str, trainer: str, flags: list[str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "bench.versus_trl", workload, f"--worker={trainer}", *flags]
    finished = subprocess.run(command, capture_output=True, text=True)
    if trainer != "ours" and "OutOfMemoryError" in finished.stderr:
        raise MemoryError
    if finished.returncode:
        sys.exit(f"{trainer} failed:\n{finished.stderr[-3000:]}")
    return json.loads(finished.stdout.splitlines()[-1])


def medians(runs: list[dict[str, Any]]) -> dict[str, float]:
    steps = [step for run in runs for step in run["steps"]]
    names = [name for name in steps[0] if name.startswith("seconds") or name == "length"]
    return {name: median(step[name] for step in steps) for name in names} | {"peak_gb": max(r["peak_gb"] for r in runs)}


def alternate(workload: str, arms: list[Arm], rounds: int, flags: list[str]) -> dict[Arm, dict[str, float]]:
    """The medians of each arm that fits in memory."""
    runs: dict[Arm, list[dict[str, Any]]] = {arm: [] for arm in arms}
    for _ in range(rounds):
        for name, rows in list(runs):
            label = f"{name} at {rows} rows" if rows else name
            try:
                run = measure(workload, name, [*flags, f"--trl_rows={rows}"])
            except MemoryError:
                del runs[name, rows]
                print(f"{label}: out of memory", flush=True)
                continue
            runs[name, rows].append(run)
            seconds = ", ".join(f"{step['seconds']:.2f}" for step in run["steps"])
            print(f"{label}: steps of {seconds} s in {run['peak_gb']:.1f} GB", flush=True)
    return {arm: medians(measured) for arm, measured in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("workload", choices=["demo", "paper", "tiny"])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--timed_steps", type=int, default=3, help="per round, after one that warms up")
    parser.add_argument(
        "--trl_rows", type=int, nargs="+", help="sizes of TRL's micro-batch to try; the fastest that fits counts"
    )
    parser.add_argument("--trl_options", default="{}", help="further GRPOConfig entries, as JSON")
    parser.add_argument("--worker", choices=["ours", "trl", "trl+malloc"], help=argparse.SUPPRESS)
    args, extra = parser.parse_known_args()
    if args.worker:
        return worker(args, extra)

    with tempfile.TemporaryDirectory() as folder:
        # At a real rate, one trainer's captions can halve in length within the timed steps, and so can its work.
        flags = ["--config=demo", "--reward=mcq", "--lr=1e-9", "--check_scorer=false"]
        if args.workload != "demo":
            sizes = workloads.PAPER if args.workload == "paper" else (2, 64, 12)
            flags = workloads.random_workload(Path(folder), args.workload == "paper", *sizes)
            torch.cuda.empty_cache()
        flags += [f"--out={folder}/out", "--eval_data=", f"--steps={args.timed_steps + 1}"]
        peers = ["trl"] if torch.cuda.is_available() else ["trl", "trl+malloc"]
        arms = [("ours", 0), *product(peers, args.trl_rows or TRL_ROWS[args.workload])]
        found = alternate(args.workload, arms, args.rounds, flags + sys.argv[2:])
        ours = found["ours", 0]
        print("ours:", "  ".join(f"{key} {value:.2f}" for key, value in ours.items()))
        for peer in peers:
            fitted = [(figures["seconds"], rows) for (name, rows), figures in found.items() if name == peer]
            if not fitted:
                sys.exit(f"{peer} ran out of memory at every size: lower --trl_rows, or set --freeze_vision")
            _, rows = min(fitted)
            theirs = found[peer, rows]
            speed, memory = theirs["seconds"] / ours["seconds"], ours["peak_gb"] / theirs["peak_gb"]
            print(f"{peer} at {rows} rows:", "  ".join(f"{key} {value:.2f}" for key, value in theirs.items()))
            print(f"  we have {speed:.1f}x its speed, in {memory:.2f}x its memory")
            without_sampling = theirs["seconds"] - theirs["seconds_sample"]
            print(f"  and {without_sampling / ours['seconds']:.1f}x, were its sampling to take no time")
        if args.workload != "demo":
            floor.report(parse_settings(Settings, None, flags + extra), ours)


if __name__ == "__main__":
    main()
