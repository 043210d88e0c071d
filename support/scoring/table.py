"""Figures as a table for the terminal."""

from collections.abc import Iterator, Sequence
from typing import Any

from support.readers.left_out import describe
from support.scoring.results import Row, overall
from support.scoring.text_metrics import COCO_METRICS

HEADINGS = {
    "images": "images",
    "questions": "questions",
    "accuracy": "accuracy",
    "interval": "95% interval",
    "accuracy_without_caption": "no caption",
    "accuracy_with_other_caption": "other caption",
    "right": "right",
    "not_covered": "not covered",
    "wrong": "wrong",
    "wrong_without_caption": "wrong, no caption",
    "supported": "supported",
    "words": "words",
    "truncated": "cut off",
    "repetition": "repetition",
    "bad_endings": "bad endings",
    **{name: name for name in ("cider", *COCO_METRICS)},
}


def as_text(benchmarks: dict[str, Row]) -> str:
    rows = []
    for name, figures in benchmarks.items():
        rows.append((name, figures))
        for category, its_figures in figures.get("categories", {}).items():
            rows.append((f"  {category}", its_figures))
    if len(benchmarks) > 1:
        rows.append(("mean", overall(benchmarks)))

    columns = [column for column in HEADINGS if any(column in figures for _, figures in rows)]
    grid = [["", *map(HEADINGS.__getitem__, columns)]]
    for name, figures in rows:
        grid.append([name, *(cell(figures.get(column, "")) for column in columns)])
    lines = aligned(grid)
    for name, figures in benchmarks.items():
        lines += [f"{name}: {note}" for note in footnotes(figures)]
    return "\n".join(lines)


def aligned(grid: Sequence[Sequence[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*grid)]
    lines = []
    for name, *cells in grid:
        lines.append("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip())
    return lines


def cell(value: Any) -> str:
    if isinstance(value, list):
        return " to ".join(map(cell, value))
    if isinstance(value, float):
        return f"{value:.1f}" if value >= 10 else f"{value:.3f}"
    return str(value)


def footnotes(figures: Row) -> Iterator[str]:
    if figures.get("not_scored"):
        yield f"not scored: {describe(figures['not_scored'])}"
    if figures.get("captions_cut_to_fit_scorer"):
        yield f"{figures['captions_cut_to_fit_scorer']:,} captions were cut to fit the scorer's window"
    yield from figures.get("notes", [])
    if "gain_over_other_caption" in figures:
        gain, interval = figures["gain_over_other_caption"], cell(figures["gain_interval"])
        yield f"accuracy minus that with another image's caption: {gain:+.3f} (95% interval {interval})"

    compared = figures.get("compared", {})
    if "difference" in compared:
        line = f"accuracy minus the other run's: {compared['difference']:+.3f} "
        line += f"(95% interval {cell(compared['interval'])}, paired over {compared['images']:,} images)"
        if "other_differences" in compared:
            line += f", but more than the captioner differs: {'; '.join(compared['other_differences'])}"
        yield line
    elif compared:
        yield "the other run has answered the questions of none of these images"
