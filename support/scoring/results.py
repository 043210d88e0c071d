"""Evaluation records to figures: means with intervals, and paired differences.

A record is one image: {"id", "caption", "answers": [{"question", "category", "score", ...}], ...}.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np

from data import Example
from support.scoring import cider, text_metrics

Row = dict[str, Any]
RESAMPLES = 4000


def mean_with_interval(per_image: Sequence[Sequence[float]]) -> tuple[float, list[float]]:
    """The mean over questions, and its 95% bootstrap interval over images: an image's questions share one caption."""
    totals = np.array([(sum(scores), len(scores)) for scores in per_image if scores])  # [images, 2]
    kinds, counts = np.unique(totals, axis=0, return_counts=True)  # drawing kinds is quicker than drawing images
    draws = np.random.default_rng(0).multinomial(len(totals), counts / len(totals), size=RESAMPLES)
    resampled = draws @ kinds  # [RESAMPLES, 2]
    low, high = np.quantile(resampled[:, 0] / resampled[:, 1], [0.025, 0.975])
    return float(totals[:, 0].sum() / totals[:, 1].sum()), [float(low), float(high)]


def summarise(records: Collection[Row], examples: Sequence[Example], coco_metrics: bool = False) -> Row:
    if not records:
        return {"images": 0}
    figures = question_figures([record["answers"] for record in records if "answers" in record])
    if figures:
        figures["captions_cut_to_fit_scorer"] = sum(record["cut"] for record in records)
    figures |= caption_figures(records) | reference_figures(records, examples, coco_metrics)

    by_category: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))  # and then by image
    for record in records:
        for answer in record.get("answers", []):
            if answer["category"]:
                by_category[answer["category"]][record["id"]].append(answer)
    if by_category:
        figures["categories"] = {name: question_figures([*by_category[name].values()]) for name in sorted(by_category)}
    return figures


def question_figures(per_image: Sequence[Sequence[Row]]) -> Row:
    answers = list(chain(*per_image))
    if not answers:
        return {}
    accuracy, interval = mean_with_interval([scores_of(group) for group in per_image])
    figures: Row = {"accuracy": accuracy, "interval": interval, "questions": len(answers)}
    if "score_without_caption" in answers[0]:
        figures["accuracy_without_caption"] = fmean(scores_of(answers, "score_without_caption"))
    if "score_with_other_caption" in answers[0]:
        figures["accuracy_with_other_caption"] = fmean(scores_of(answers, "score_with_other_caption"))
        gains = [minus(scores_of(group), scores_of(group, "score_with_other_caption")) for group in per_image]
        figures["gain_over_other_caption"], figures["gain_interval"] = mean_with_interval(gains)

    verdicts = Counter(answer["verdict_if_free_to_pass"] for answer in answers if "verdict_if_free_to_pass" in answer)
    for kind in ("right", "not_covered", "wrong") if verdicts else ():
        figures[kind] = verdicts[kind] / verdicts.total()
    blind = [answer["verdict_without_caption"] for answer in answers if "verdict_without_caption" in answer]
    if blind:
        figures["wrong_without_caption"] = blind.count("wrong") / len(blind)
    return figures


def scores_of(answers: Sequence[Row], name: str = "score") -> list[float]:
    return [answer[name] for answer in answers]


def minus(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    return [first - second for first, second in zip(ours, theirs)]


def caption_figures(records: Collection[Row]) -> Row:
    totals: dict[str, float] = defaultdict(float)  # one pass, since the records may be on disk
    for record in records:
        totals["words"] += len(cider.words(record["caption"]))
        totals["repetition"] += text_metrics.repetition(record["caption"])
        totals["bad_endings"] += text_metrics.has_bad_ending(record["caption"])
        if "tokens" in record:
            totals["length"] += record["tokens"]
            totals["finished"] += record["finished"]
            totals["truncated"] += not record["finished"]
        if "supported" in record:
            totals["supported"] += record["supported"]
    return {"images": len(records)} | {name: total / len(records) for name, total in totals.items()}


def reference_figures(records: Collection[Row], examples: Sequence[Example], coco_metrics: bool) -> Row:
    references_of = {example.id: example.captions for example in examples if example.captions}
    with_references = [record for record in records if record["id"] in references_of]
    if not with_references:
        return {}
    captions = [record["caption"] for record in with_references]
    references = [references_of[record["id"]] for record in with_references]

    figures: Row = {}
    notes = []
    if len(captions) > 1:
        figures["cider"] = fmean(map(cider.Cider(references, count_end=False).score, captions, references))
    else:
        notes.append("no CIDEr-D, which weighs words by their rarity among images, and so needs more than one")
    for name in text_metrics.COCO_METRICS if coco_metrics else ():
        figures[name] = text_metrics.coco_metric(name, captions, references)[0]
    unsplit = sum(not cider.can_split_words(text) for text in chain(*references))
    if unsplit:
        notes.append(f"{unsplit:,} references have no spaces between their words, so figures on words mean little")
    return figures | {"notes": notes} if notes else figures


def paired_difference(records: Collection[Row], others: Sequence[Row]) -> Row:
    """These records' accuracy minus the others', on the images whose questions both have answered."""

    def key(record: Row) -> tuple[Any, ...]:
        return record["id"], *((answer["question"], answer["answer"]) for answer in record.get("answers", []))

    theirs = {key(record): record["answers"] for record in others if record.get("answers")}
    differences = []
    for record in records:
        if key(record) in theirs:
            differences.append(minus(scores_of(record["answers"]), scores_of(theirs[key(record)])))
    if not differences:
        return {"images": 0}
    difference, interval = mean_with_interval(differences)
    return {"difference": difference, "interval": interval, "images": len(differences)}


def headline_score(figures: Row) -> float | None:
    """What "best" means: accuracy, or CIDEr-D where there are no questions."""
    return figures.get("accuracy", figures.get("cider"))


def overall(benchmarks: dict[str, Row]) -> Row:
    """One benchmark's own figures, or the plain mean of several. Counts are summed."""
    if len(benchmarks) == 1:
        return dict(*benchmarks.values())
    numbers = defaultdict(list)
    for figures in benchmarks.values():
        for name, value in figures.items():
            if isinstance(value, int | float):
                numbers[name].append(value)
    return {name: sum(values) if isinstance(values[0], int) else fmean(values) for name, values in numbers.items()}
