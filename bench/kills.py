"""Kills a run with SIGKILL at random moments, and checks that it ends exactly as an uninterrupted one.

python -m bench.kills --kills 20 --ranks 2
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from support import files
from support.readers import scenes
from tests.random_models import save_random_model

ROOT = Path(__file__).resolve().parent.parent


def wait_until(condition: Callable[[], object], process: subprocess.Popen, seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while process.poll() is None and not condition():
        if time.monotonic() > deadline:
            process.kill()
            raise TimeoutError(process.args)
        time.sleep(0.001)


def children(process: subprocess.Popen) -> list[int]:
    return [int(pid) for pid in subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True).stdout.split()]


def run_with_kills(flags: list[str], out: Path, kills: int) -> int:
    """Every other kill is aimed at a save. Returns how many left one half-written."""
    command, rng, torn = [sys.executable, str(ROOT / "train_grpo.py"), *flags, f"--out={out}"], random.Random(0), 0
    draft = out / "checkpoints/.draft"
    for kill in range(kills):
        started = time.time()
        process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

        def is_new(path: Path, since: float = started) -> bool:
            try:
                return path.stat().st_mtime > since
            except FileNotFoundError:
                return False

        wait_until(lambda: is_new(out / "config.yaml"), process)
        ranks = children(process)
        logged = len(files.read_lines(out / "metrics.jsonl")) + rng.randint(1, 3)
        wait_until(lambda logged=logged: len(files.read_lines(out / "metrics.jsonl")) >= logged, process)  # type: ignore[misc]
        if kill % 2:
            wait_until(lambda: is_new(draft), process)
        time.sleep(rng.uniform(0, 0.01 if kill % 2 else 0.15))
        if process.poll() is not None:
            raise RuntimeError(f"the run ended, with code {process.returncode}, before kill {kill + 1}")
        for pid in [*ranks, process.pid]:
            os.kill(pid, 9)
        process.wait()
        torn += draft.exists()
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    return torn


def outcome(out: Path) -> tuple[list[bytes], str]:
    """The final and the best weights, and the logs without their timings and memory."""
    rows = [row for name in ("metrics", "eval", "samples") for row in files.read_lines(out / f"{name}.jsonl")]
    logs = [{name: value for name, value in row.items() if not name.startswith(("seconds", "peak"))} for row in rows]
    return [path.read_bytes() for path in sorted(out.glob("[bf]*/model.safetensors"))], json.dumps(logs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = {"policy": save_random_model("qwen2_5_vl", folder / "policy"), "ranks": args.ranks}
        settings |= {"scorer": save_random_model("qwen2", folder / "scorer"), "check_scorer": False, "kl_coef": 0.1}
        settings |= {"train_data": scenes.write_scenes(folder / "data", 7, "kills"), "advantage": "learned"}
        settings |= {"steps": 5 * args.kills, "images_per_step": 3, "group_size": 3, "max_new_tokens": 8}
        settings |= {"max_image_tokens": 16, "lr": 1e-3, "save_every": 2, "hold_out": 2, "eval_every": 3}
        flags = [f"--{name}={value}" for name, value in settings.items()]
        run_with_kills(flags, folder / "whole", 0)
        torn = run_with_kills(flags, folder / "killed", args.kills)
        same = outcome(folder / "whole") == outcome(folder / "killed")
        print(f"{args.kills} kills, {torn} of them during a save. Weights and logs are identical: {same}")
        sys.exit(not same)


if __name__ == "__main__":
    main()
