"""Evaluation records to figures: means with intervals, paired differences, and the table.

A record is one image: {"id", "caption", "answers": [{"question", "category", "score", ...}], ...}.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from support.scoring import cider, text_metrics

Row = dict[str, Any]


def mean_with_interval(per_image: Sequence[Sequence[float]]) -> tuple[float, list[float]]:
    """The mean over questions, and its 95% bootstrap interval over images: an image's questions share one caption."""
    totals = np.array([(sum(scores), len(scores)) for scores in per_image if scores])
    kinds, counts = np.unique(totals, axis=0, return_counts=True)
    resampled = np.random.default_rng(0).multinomial(len(totals), counts / len(totals), size=4000) @ kinds
    low, high = np.quantile(resampled[:, 0] / resampled[:, 1], [0.025, 0.975])
    return float(totals[:, 0].sum() / totals[:, 1].sum()), [float(low), float(high)]


def question_results(records: Sequence[Row], keep: Callable[[Row], bool] = lambda answer: True) -> Row:
    per_image = [[answer for answer in record.get("answers", []) if keep(answer)] for record in records]
    answers = [answer for group in per_image for answer in group]
    if not answers:
        return {}
    accuracy, interval = mean_with_interval([[answer["score"] for answer in group] for group in per_image])
    results = {"accuracy": accuracy, "interval": interval, "questions": len(answers)}
    if "score_without_caption" in answers[0]:
        results["accuracy_without_caption"] = fmean(answer["score_without_caption"] for answer in answers)
    if verdicts := Counter(
        answer["verdict_if_free_to_pass"] for answer in answers if "verdict_if_free_to_pass" in answer
    ):
        results |= {kind: verdicts[kind] / verdicts.total() for kind in ("right", "not_covered", "wrong")}
    return results


def summarise(records: Sequence[Row], references: Mapping[str, Sequence[str]], coco_metrics: bool = False) -> Row:
    if not records:
        return {"images": 0}
    captions = [record["caption"] for record in records]
    results = question_results(records) | {
        "images": len(records),
        "words": fmean(len(cider.words(caption)) for caption in captions),
        "repetition": fmean(map(text_metrics.repetition, captions)),
        "bad_endings": fmean(map(text_metrics.has_bad_ending, captions)),
    }
    if "tokens" in records[0]:
        results["length"] = fmean(record["tokens"] for record in records)
        results["truncated"] = fmean(not record["finished"] for record in records)
    if "accuracy" in results:
        results["captions_cut_to_fit_scorer"] = sum(record.get("cut", False) for record in records)
    if pairs := [(record["caption"], references[record["id"]]) for record in records if references[record["id"]]]:
        metric = cider.Cider((theirs for _, theirs in pairs), count_end=False)
        results["cider"] = fmean(metric.score(*pair) for pair in pairs)
        for name in text_metrics.COCO_METRICS if coco_metrics else ():
            results[name] = text_metrics.coco_metric(name, *zip(*pairs))[0]
    if names := sorted(
        {answer.get("category", "") for record in records for answer in record.get("answers", [])} - {""}
    ):
        results["categories"] = {
            name: question_results(records, lambda answer, name=name: answer["category"] == name)  # type: ignore[misc]
            for name in names
        }
    return results


def paired_difference(records: Sequence[Row], others: Sequence[Row]) -> Row:
    """These records' accuracy minus the others', on the images whose questions both have answered."""

    def key(record: Row) -> tuple[Any, ...]:
        return record["id"], *((answer["question"], answer["answer"]) for answer in record.get("answers", []))

    theirs = {key(record): record["answers"] for record in others if record.get("answers")}
    differences = [
        [ours["score"] - other["score"] for ours, other in zip(record["answers"], theirs[key(record)])]
        for record in records
        if key(record) in theirs
    ]
    if not differences:
        return {"images": 0}
    difference, interval = mean_with_interval(differences)
    return {"difference": difference, "interval": interval, "images": len(differences)}


def overall(benchmarks: dict[str, Row]) -> Row:
    """One benchmark's own results, or the plain mean of several."""
    if len(benchmarks) == 1:
        return dict(*benchmarks.values())
    combined: Row = {}
    for name in dict.fromkeys(name for results in benchmarks.values() for name in results):
        values = [results[name] for results in benchmarks.values() if name in results]
        if isinstance(values[0], int | float):
            combined[name] = sum(values) if isinstance(values[0], int) else fmean(values)
    return combined


def table(benchmarks: dict[str, Row]) -> str:
    columns = {"images": "images", "questions": "questions", "accuracy": "accuracy", "interval": "95% interval"}
    columns |= {"accuracy_without_caption": "no caption", "right": "right", "not_covered": "not covered"}
    columns |= {"wrong": "wrong", "words": "words", "repetition": "repetition", "bad_endings": "bad endings"}
    columns |= {name: name for name in ("cider", *text_metrics.COCO_METRICS)}
    rows = []
    for name, results in benchmarks.items():
        rows += [(name, results), *((f"  {part}", values) for part, values in results.get("categories", {}).items())]
    rows += [("mean", overall(benchmarks))] * (len(benchmarks) > 1)
    shown = [column for column in columns if any(column in results for _, results in rows)]

    def cell(value: Any) -> str:
        if isinstance(value, list):
            return " to ".join(map(cell, value))
        return f"{value:.{1 if value >= 10 else 3}f}" if isinstance(value, float) else str(value)

    grid = [["", *(columns[column] for column in shown)]]
    grid += [[name, *(cell(results.get(column, "")) for column in shown)] for name, results in rows]
    widths = [max(map(len, column)) for column in zip(*grid)]
    lines = ["  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip() for name, *cells in grid]
    for name, results in benchmarks.items():
        if results.get("not_scored"):
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in results["not_scored"].items())
            lines.append(f"{name}: not scored: {reasons}")
        if cut := results.get("captions_cut_to_fit_scorer"):
            lines.append(f"{name}: {cut:,} captions were cut to fit the scorer's window")
        if "difference" in (compared := results.get("compared", {})):
            lines.append(
                f"{name}: accuracy minus the other run's: {compared['difference']:+.3f} "
                f"(95% interval {cell(compared['interval'])}, paired over {compared['images']:,} images)"
            )
        elif compared:
            lines.append(f"{name}: the other run has answered the questions of none of these images")
    return "\n".join(lines)
