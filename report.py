"""Training runs on one page, and as a table. Runs that differ only in their seed are taken together.

python report.py runs/a-0 runs/a-1 runs/b-0 runs/b-1 --out ablation.html
"""

import argparse
from pathlib import Path

from support.errors import UserError, run_main
from support.runs import arms, report, run_logs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="the --out of a training run, finished or not"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.html", help="the page to write")
    parser.add_argument("--against", choices=["steps", "time"], default="steps", help="the curves' horizontal axis")
    args = parser.parse_args()
    if args.out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out is {args.out}, but must name an .html file")

    folders = {folder.resolve(): folder for folder in args.runs}  # each once
    runs = [run_logs.read(folder) for folder in folders.values() if not is_page(folder)]
    if not runs:
        raise UserError("give the folder of at least one run")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    report.write(runs, args.out, args.against)
    print(arms.table_as_text(arms.arms_of(runs)))
    print(f"The page is {args.out}.")


def is_page(path: Path) -> bool:
    """`runs/*` also matches a page that was written there."""
    return path.is_file() and path.suffix.lower() in (".html", ".htm")


if __name__ == "__main__":
    run_main(main)
