"""One page, in one file, for a run or for several: a table, curves, and captions of the same images side by side."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from support import files
from support.runs import arms, collapse, curves
from support.runs.arms import Arm
from support.runs.run_logs import Row, RunLogs

PAGES = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)


class Comparison(NamedTuple):
    id: str
    thumbnail: str
    columns: list[tuple[str, Row]]  # a heading and a sample


def headline(figures: Row) -> str:
    parts = []
    if "accuracy" in figures:
        low, high = figures["interval"]
        parts.append(f"accuracy {figures['accuracy']:.3f} (95% interval {low:.3f} to {high:.3f})")
    if "supported" in figures:
        parts.append(f"supported {figures['supported']:.3f}")
    if "cider" in figures:
        parts.append(f"CIDEr-D {figures['cider']:.3f}")
    return ", ".join([*parts, f"{figures['words']:.0f} words"])


def write(runs: Sequence[RunLogs], path: Path, against: str = "steps") -> None:
    grouped = arms.arms_of(runs)
    training_groups = [sample for sample in runs[0].samples if sample["split"] == "train"]
    page = PAGES.get_template("report.jinja").render(
        title=runs[0].folder.resolve().name if len(runs) == 1 else f"{len(runs)} runs",
        runs=runs,
        held_out=headline(runs[0].evaluations[-1]) if len(runs) == 1 and runs[0].evaluations else "",
        flags=[collapse.flags(run.metrics, run.evaluations) for run in runs],
        table=arms.table(grouped),
        colours=curves.COLOURS,
        curves=curves.as_svg(grouped, against),
        comparisons=side_by_side(grouped),
        group=training_groups[-1] if training_groups and len(runs) == 1 else None,
    )
    files.write_text(path, [page])


def side_by_side(grouped: Sequence[Arm]) -> list[Comparison]:
    """For each held-out sample: the first caption, and the latest of each arm's first run."""
    by_image: dict[tuple[str, str], Comparison] = {}
    for arm in grouped:
        run = arm.runs[0]
        source = run.settings["eval_data"] or run.settings["train_data"]  # an id names an image only within its source
        for image_id, (before, after) in run.before_and_after().items():
            thumbnail = run.thumbnails.get(("held_out", image_id), "")
            start = Comparison(image_id, thumbnail, [(f"Step {before['step']}", before)])
            comparison = by_image.setdefault((source, image_id), start)
            if after is not before:
                heading = f"Step {after['step']}" + (f", {arm.name}" if len(grouped) > 1 else "")
                comparison.columns.append((heading, after))
    return list(by_image.values())
