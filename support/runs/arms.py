"""Runs as the arms of an ablation: those that differ only in their seed are one arm."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from support.runs.collapse import WINDOW, mean_of
from support.runs.run_logs import Row, RunLogs
from support.scoring.table import aligned

# These do not change what is learnt.
INCIDENTAL = {"seed", "out", "ranks", "save_every", "keep_checkpoints", "eval_every", "tracker", "accept_changes"}
INCIDENTAL |= {"check_scorer", "check_room", "dry_run", "micro_batch_tokens", "sampling_tokens", "checkpointing"}


class Arm(NamedTuple):
    name: str
    runs: list[RunLogs]


def conditions(run: RunLogs) -> Row:
    """Its settings, and the digests of the files behind them."""
    everything = run.manifest.get("identity", {}) | run.settings
    return {name: value for name, value in everything.items() if name not in INCIDENTAL}


def differing(runs: Sequence[RunLogs]) -> list[str]:
    """The names of the conditions in which they differ. One that an earlier release did not record does not count."""
    values = defaultdict(set)
    for run in runs:
        for name, value in conditions(run).items():
            values[name].add(repr(value))
    names = [name for name in values if len(values[name]) > 1]

    def splits_further(digest: str) -> bool:
        """A digest tells nothing new where the settings already differ."""
        settings = [name for name in names if not name.startswith("the content of")]
        return len(grouped(runs, [*settings, digest])) > len(grouped(runs, settings))

    return [name for name in names if not name.startswith("the content of") or splits_further(name)]


def grouped(runs: Sequence[RunLogs], names: Sequence[str]) -> list[Arm]:
    by_name = defaultdict(list)
    for run in runs:
        known = conditions(run)
        by_name[", ".join(f"{name}: {known[name]}" for name in names if name in known)].append(run)
    return [Arm(name or members[0].folder.resolve().name, members) for name, members in by_name.items()]


def arms_of(runs: Sequence[RunLogs]) -> list[Arm]:
    return grouped(runs, differing(runs))


# The table


def held_out(name: str, pick: Callable[[list[float]], float]) -> Callable[[RunLogs], float | None]:
    def figure(run: RunLogs) -> float | None:
        values = [row[name] for row in run.evaluations if name in row]
        return pick(values) if values else None

    return figure


def first(values: list[float]) -> float:
    return values[0]


def last(values: list[float]) -> float:
    return values[-1]


COLUMNS: dict[str, tuple[Callable[[RunLogs], float | None], int]] = {  # each with its decimal places
    "steps": (lambda run: len(run.metrics), 0),
    "accuracy before": (held_out("accuracy", first), 3),
    "accuracy": (held_out("accuracy", last), 3),
    "best accuracy": (held_out("accuracy", max), 3),
    "CIDEr-D": (held_out("cider", last), 3),
    "supported": (held_out("supported", last), 3),
    "cut off": (held_out("truncated", last), 2),
    "words": (held_out("words", last), 0),
    "reward": (lambda run: mean_of("reward", run.metrics[-WINDOW:]) if run.metrics else None, 3),
    "minutes": (lambda run: sum(row["seconds"] for row in run.metrics) / 60, 1),
}


def table(arms: Sequence[Arm]) -> list[list[str]]:
    """The headings, and a row for each arm. Columns for which no run has a figure are left out."""
    columns = [["", *(arm.name for arm in arms)], ["runs", *(str(len(arm.runs)) for arm in arms)]]
    for heading, (figure, decimals) in COLUMNS.items():
        cells = [mean_and_range(list(map(figure, arm.runs)), decimals) for arm in arms]
        if any(cells):
            columns.append([heading, *cells])
    return [list(row) for row in zip(*columns)]


def mean_and_range(figures: list[float | None], decimals: int) -> str:
    values = [value for value in figures if value is not None]
    if not values:
        return ""
    mean, low, high = (f"{value:.{decimals}f}" for value in (fmean(values), min(values), max(values)))
    return mean if low == high else f"{mean} ({low} to {high})"


def table_as_text(arms: Sequence[Arm]) -> str:
    """To fit a terminal, an arm's name stands above its figures, and their ranges below."""
    headings, *rows = table(arms)
    grid = [headings]
    for _, *cells in rows:
        grid.append(["", *(cell.partition(" ")[0] for cell in cells)])
        grid.append(["", *(cell.partition(" ")[2].strip("()") for cell in cells)])
    heading_line, *lines = aligned(grid)
    text = [heading_line]
    for arm, means, ranges in zip(arms, lines[::2], lines[1::2]):
        text += [arm.name, means, ranges]
    return "\n".join(filter(None, text))
