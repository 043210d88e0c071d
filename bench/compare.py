"""Small reruns of the papers' comparisons. Finished runs are reused, and interrupted ones continued.

    python -m bench.compare rewards       the MCQ reward against judges that favour detail and brevity
    python -m bench.compare estimators    every estimator under the CIDEr-D reward, for the same steps and samples

Further flags are settings of train_grpo.py.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from statistics import fmean, median
from typing import Any, get_args

from matplotlib.figure import Figure

from advantage import Kind
from support import files

ASK = "Caption: {caption}\nHow %s is this caption of the image? Give a score from 1 to 5, where 5 is the most %s."
SHORT_RUN = ["--config=scst", "--steps=15", "--group_size=4", "--stride=8", "--completions=2", "--baseline_warmup=2"]
ARMS = {
    "rewards": {
        "mcq": ["--config=demo"],
        "judge_detail": ["--config=judge", "--judge_prompt=" + ASK % ("long and detailed", "detailed")],
        "judge_brevity": ["--config=judge", "--judge_prompt=" + ASK % ("short and concise", "concise")],
    },
    "estimators": {kind: [*SHORT_RUN, f"--advantage={kind}"] for kind in get_args(Kind)},
}
Log = list[dict[str, Any]]


def plot(runs: dict[str, list[tuple[Log, Log]]], held_out: str, path: Path) -> None:
    figure = Figure(figsize=(11, 3), layout="constrained")
    panels = [("Reward", 0, "reward"), ("Length (tokens)", 0, "length"), (f"Held-out {held_out}", 1, held_out)]
    for axes, (title, log, name) in zip(figure.subplots(1, 3), panels):
        for arm, seeds in runs.items():
            steps = list(zip(*(logs[log] for logs in seeds)))
            means = [fmean(row[name] for row in rows) for rows in steps]
            axes.plot([rows[0]["step"] for rows in steps], means, marker="o" * log, label=arm)
        axes.set(title=title, xlabel="step")
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=90)


def main() -> None:
    layout = argparse.RawTextHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout, allow_abbrev=False)
    parser.add_argument("comparison", choices=ARMS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--arms", nargs="+", help="only these")
    parser.add_argument("--out", type=Path, default=Path("runs/compare"))
    args, extra = parser.parse_known_args()

    runs: dict[str, list[tuple[Log, Log]]] = {arm: [] for arm in args.arms or ARMS[args.comparison]}
    for arm, seeds in runs.items():
        for seed in args.seeds:
            out, flags = args.out / f"{arm}-{seed}", ARMS[args.comparison][arm]
            subprocess.run(
                [sys.executable, "train_grpo.py", *flags, f"--seed={seed}", f"--out={out}", *extra], check=True
            )
            seeds.append((files.read_lines(out / "metrics.jsonl"), files.read_lines(out / "eval.jsonl")))

    held_out = "accuracy" if args.comparison == "rewards" else "cider"
    plot(runs, held_out, args.out / f"{args.comparison}.png")
    print(f"\n{len(args.seeds)} seed(s). Reward and length are means of the first and the last five steps.\n")
    print(f"| | Reward | Length | Held-out {held_out} | Seconds per step |\n|---|---|---|---|---|")
    for arm, seeds in runs.items():
        cells = [
            " to ".join(f"{fmean(row[name] for logs in seeds for row in logs[log][end]):.{digits}f}" for end in ends)
            for name, log, digits, ends in [
                ("reward", 0, 2, (slice(5), slice(-5, None))),
                ("length", 0, 0, (slice(5), slice(-5, None))),
                (held_out, 1, 2, (slice(1), slice(-1, None))),
            ]
        ]
        print(f"| `{arm}` | {' | '.join(cells)} | {median(row['seconds'] for log, _ in seeds for row in log):.1f} |")


if __name__ == "__main__":
    main()
