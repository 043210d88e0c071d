"""The installed `caprl` command. It runs a script as a clone would, so that bare imports resolve."""

import os
import sys
from pathlib import Path

SCRIPTS = ("train_grpo", "evaluate", "curate", "report", "data")


def main() -> None:
    script = sys.argv[1].removesuffix(".py") if len(sys.argv) > 1 else ""
    if script not in SCRIPTS:
        print(f"usage: caprl {{{','.join(SCRIPTS)}}} [--help] [--setting value ...]")
        sys.exit(0 if script in ("-h", "--help") else 2)
    path = Path(__file__).resolve().parent.parent / f"{script}.py"
    os.execv(sys.executable, [sys.executable, str(path), *sys.argv[2:]])
