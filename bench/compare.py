"""Small reruns of the papers' comparisons. Finished runs are reused, and interrupted ones continued.

    python -m bench.compare rewards       the MCQ reward against judges that favour detail and brevity
    python -m bench.compare estimators    every estimator under the CIDEr-D reward, for the same steps and samples

Further flags are settings of train_grpo.py.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import get_args

from advantage import Kind

ASK = "Caption: {caption}\nHow %s is this caption of the image? Give a score from 1 to 5, where 5 is the most %s."
SHORT_RUN = ["--config=scst", "--steps=15", "--group_size=4", "--stride=8", "--completions=2", "--baseline_warmup=2"]
ARMS = {
    "rewards": {
        "mcq": [
            "--config=demo",
            "--reward=mcq",
            "--lr=2e-5",
            "--steps=40",
            "--eval_every=20",
            "--eval_data=scenes:val",
        ],
        "judge_detail": ["--config=judge", "--judge_prompt=" + ASK % ("long and detailed", "detailed")],
        "judge_brevity": ["--config=judge", "--judge_prompt=" + ASK % ("short and concise", "concise")],
    },
    "estimators": {kind: [*SHORT_RUN, f"--advantage={kind}"] for kind in get_args(Kind)},
}


def main() -> None:
    layout = argparse.RawTextHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout, allow_abbrev=False)
    parser.add_argument("comparison", choices=ARMS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--arms", nargs="+", help="only these")
    parser.add_argument("--out", type=Path, default=Path("runs/compare"))
    args, extra = parser.parse_known_args()

    folders = []
    for arm in args.arms or ARMS[args.comparison]:
        for seed in args.seeds:
            folders.append(args.out / f"{arm}-{seed}")
            flags = [*ARMS[args.comparison][arm], f"--seed={seed}", f"--out={folders[-1]}", *extra]
            subprocess.run([sys.executable, "train_grpo.py", *flags], check=True)
    subprocess.run([sys.executable, "report.py", *folders, f"--out={args.out / args.comparison}.html"], check=True)


if __name__ == "__main__":
    main()
