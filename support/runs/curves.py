"""The report's curves: for each arm, the mean over its seeds, with their range as a band."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from support.runs.arms import Arm

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS = ["#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"]
PANELS = {
    "Reward": ["reward"],
    "Held-out accuracy": ["accuracy"],
    "Held-out CIDEr-D": ["cider"],
    "Held-out supported": ["supported"],
    "Cross-entropy": ["cross_entropy"],
    "Answers": ["right", "not_covered", "wrong"],
    "Length (tokens)": ["length"],
    "KL": ["kl"],
    "Entropy": ["entropy"],
    "Gradient norm": ["grad_norm"],
    "Seconds per step": [
        "seconds",
        *(f"seconds_{phase}" for phase in ("data", "sample", "reward", "advantage", "update", "wait")),
    ],
}


class Point(NamedTuple):
    x: float
    mean: float
    low: float
    high: float


def points(arm: Arm, name: str, is_held_out: bool, against: str) -> list[Point]:
    """A lone run's accuracy has its 95% interval as the band."""
    xs, values = defaultdict(list), defaultdict(list)  # by step
    bounds: dict[int, list[float]] = defaultdict(list)
    for run in arm.runs:
        minutes = [0.0, *accumulate(row["seconds"] / 60 for row in run.metrics)]
        for row in run.evaluations if is_held_out else run.metrics:
            step = row["step"]
            if row.get(name) is not None and step < len(minutes):
                xs[step].append(minutes[step] if against == "time" else step)
                values[step].append(row[name])
                bounds[step] += row["interval"] if name == "accuracy" and len(arm.runs) == 1 else [row[name]]
    return [Point(fmean(xs[step]), fmean(values[step]), min(bounds[step]), max(bounds[step])) for step in sorted(xs)]


def as_svg(arms: Sequence[Arm], against: str) -> str:
    """In base64. One arm gets a line for each figure of a panel; several get a line each, for its first figure."""
    from matplotlib.figure import Figure  # half a second, which --help should not wait for

    panels = {}
    for title, names in PANELS.items():
        is_held_out = title.startswith("Held-out")
        if len(arms) == 1:
            lines = [(name, points(arms[0], name, is_held_out, against)) for name in names]
        else:
            lines = [("", points(arm, names[0], is_held_out, against)) for arm in arms]
            title = title.replace("Answers", "Right answers")
        if any(line for _, line in lines):
            panels[title] = lines

    rows = max(1, math.ceil(len(panels) / 3))
    figure = Figure(figsize=(12, 2.8 * rows))
    figure.subplots_adjust(0.05, 0.18 / rows, 0.99, 1 - 0.12 / rows, wspace=0.2, hspace=0.5)
    for place, (title, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, 3, place)
        draw(axes, lines)
        axes.set_title(title, loc="left", fontsize=11, y=1)
        axes.set_xlabel("minutes of training" if against == "time" else "step", fontsize=9)
        axes.locator_params("x", nbins=6, integer=against == "steps")
    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    return base64.b64encode(svg.getvalue()).decode()


def draw(axes: "Axes", lines: Sequence[tuple[str, list[Point]]]) -> None:
    for index, (name, line) in enumerate(lines):
        if line:
            x, mean, low, high = zip(*line)
            colour = COLOURS[index % len(COLOURS)]
            label = name.removeprefix("seconds_").replace("seconds", "all")
            axes.plot(x, mean, color=colour, marker="o" if len(line) < 15 else "", markersize=4, label=label)
            if low != high:
                axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    if len(lines) > 1 and lines[0][0]:
        axes.legend(fontsize=8, frameon=False, ncols=3, loc="upper center")
        axes.margins(y=0.4)
    axes.spines[["top", "right"]].set_visible(False)
