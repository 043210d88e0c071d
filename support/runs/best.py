"""OUT/best/: the policy at the step with the best score in eval.jsonl.

A resume forgets the steps after its checkpoint, and a best among them. So the one before that waits in a hidden folder
until the next checkpoint.
"""

from collections.abc import Sequence
from pathlib import Path

from support import files
from support.runs.checkpoints import MANIFEST, read_manifest
from support.scoring.results import Row, headline_score

FOLDER, BEFORE, NEXT = "best", ".best-before", ".best-next"


def step_in(evaluations: Sequence[Row]) -> int | None:
    """The earliest of equals."""
    scored = [row for row in evaluations if headline_score(row) is not None]
    return max(scored, key=lambda row: headline_score(row) or 0)["step"] if scored else None


def step_of(folder: Path) -> int | None:
    manifest = read_manifest(folder / MANIFEST)
    return manifest["step"] if manifest.get("is_best") else None


def promote(out: Path, checkpoint_step: int) -> None:
    step = step_of(out / FOLDER)
    if step is not None and step <= checkpoint_step:
        files.publish_folder(out / FOLDER, out / BEFORE)
    files.publish_folder(out / NEXT, out / FOLDER)


def roll_back(out: Path, evaluations: Sequence[Row]) -> None:
    """At the start of a run, once its logs have been cut back to its checkpoint."""
    if (out / FOLDER).exists() and step_of(out / FOLDER) is None:  # the user's own, in a run of format version 1
        set_aside = (out / FOLDER).rename(out / "best.before")
        print(f"{out / FOLDER} was not written by this run, and is now {set_aside}")
    wanted = step_in(evaluations)
    if step_of(out / FOLDER) != wanted:
        files.remove_folder(out / FOLDER)
        if wanted is not None and step_of(out / BEFORE) == wanted:
            files.publish_folder(out / BEFORE, out / FOLDER)
