"""Seconds per step and peak memory, ours and TRL's, in alternating processes.

    python -m bench.versus_trl demo     the demo's step, on the real models
    python -m bench.versus_trl paper    one GPU's share of the paper's step, on random weights of the true shapes
    python -m bench.versus_trl tiny     the same code path in a minute, to check the benchmark itself

Further flags are settings of train_grpo.py, and apply to both. On a CPU, TRL runs both as it comes and with our
allocator settings ("trl+malloc").
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch

from bench import floor, workloads
from support import hardware
from support.batching import prefetched
from support.settings import parse_settings
from train_grpo import Settings, Trainer, load_data


def peak_gb() -> float:
    return (torch.cuda.max_memory_allocated() or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024) / 1e9


def time_ours(settings: Settings, lengths: torch.Tensor | None) -> list[dict[str, Any]]:
    trainer = Trainer(settings, *load_data(settings))
    if lengths is not None:
        workloads.end_captions_at(trainer.sampler, lengths)
    batches = prefetched(trainer.batch, range(settings.steps))
    return [trainer.step(step, batches).metrics | {"peak_gb": peak_gb()} for step in range(settings.steps)]


def time_trl(settings: Settings, lengths: torch.Tensor | None, rows: int, options: str) -> list[dict[str, Any]]:
    import transformers

    from bench import trl_peer

    examples, _ = load_data(settings)
    trainer = trl_peer.trl_trainer(
        settings, examples, trl_peer.mcq_reward(settings, examples), rows, **json.loads(options)
    )
    if lengths is not None:
        trl_peer.end_captions_at(trainer, lengths)
    steps = []

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.watch = hardware.Stopwatch()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            self.watch.lap("step")
            steps.append({"seconds": self.watch.seconds()["seconds"]})
            steps[-1]["length"] = trainer._metrics["train"]["completions/mean_length"][-1]

    trainer.add_callback(Timer())
    trainer.train()
    return steps


def worker(args: argparse.Namespace, flags: list[str]) -> None:
    settings = parse_settings(Settings, None, flags)
    lengths = None
    if args.workload != "demo":
        lengths = workloads.caption_lengths(settings.images_per_step, settings.group_size, settings.max_new_tokens)
    if args.worker != "trl":
        hardware.set_up()
    if args.worker == "ours":
        steps = time_ours(settings, lengths)
    else:
        rows = {"trl": 16, "trl+malloc": 2}[args.worker] if args.workload == "demo" else 4  # 4 is an untried guess
        steps = time_trl(settings, lengths, args.trl_rows or rows, args.trl_options)
    print("\n" + json.dumps({"steps": steps[1:], "peak_gb": peak_gb()}))  # the first step warms up


def measure(workload: str, trainer: str, flags: list[str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "bench.versus_trl", workload, f"--worker={trainer}", *flags]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(f"{trainer} failed:\n{finished.stderr[-3000:]}")
    return json.loads(finished.stdout.splitlines()[-1])


def medians(runs: list[dict[str, Any]]) -> dict[str, float]:
    steps = [step for run in runs for step in run["steps"]]
    names = [name for name in steps[0] if name.startswith("seconds") or name == "length"]
    return {name: median(step[name] for step in steps) for name in names} | {"peak_gb": max(r["peak_gb"] for r in runs)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("workload", choices=["demo", "paper", "tiny"])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--timed_steps", type=int, default=3, help="per round, after one that warms up")
    parser.add_argument(
        "--trl_rows", type=int, help="captions in TRL's micro-batch; default: the fastest that we found"
    )
    parser.add_argument("--trl_options", default="{}", help="further GRPOConfig entries, as JSON")
    parser.add_argument("--worker", choices=["ours", "trl", "trl+malloc"], help=argparse.SUPPRESS)
    args, extra = parser.parse_known_args()
    if args.worker:
        return worker(args, extra)

    with tempfile.TemporaryDirectory() as folder:
        flags = ["--config=demo", "--check_scorer=false"]
        if args.workload != "demo":
            sizes = (16, 1000, 512) if args.workload == "paper" else (2, 64, 32)
            flags = workloads.random_workload(Path(folder), args.workload == "paper", *sizes)
            torch.cuda.empty_cache()
        flags += [f"--out={folder}/out", "--eval_data=", f"--steps={args.timed_steps + 1}"]
        runs: dict[str, list[dict[str, Any]]] = {"ours": [], "trl": []}
        if not torch.cuda.is_available():
            runs["trl+malloc"] = []
        for name in list(runs) * args.rounds:
            started = time.perf_counter()
            runs[name].append(measure(args.workload, name, flags + sys.argv[2:]))
            seconds = ", ".join(f"{step['seconds']:.2f}" for step in runs[name][-1]["steps"])
            print(f"{name}: steps of {seconds} s; {time.perf_counter() - started:.0f} s in all", flush=True)
        ours = medians(runs["ours"])
        for name, figures in ((name, medians(measured)) for name, measured in runs.items()):
            speed, memory = figures["seconds"] / ours["seconds"], ours["peak_gb"] / figures["peak_gb"]
            print(f"{name}:", "  ".join(f"{key} {value:.2f}" for key, value in figures.items()))
            if name != "ours":
                print(f"  we have {speed:.1f}x its speed, in {memory:.2f}x its memory")
        if args.workload != "demo":
            floor.report(parse_settings(Settings, None, flags + extra), ours)


if __name__ == "__main__":
    main()
