"""Stage 3: keep the questions that a VLM answers with the image, and not without it."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from PIL.Image import Image

from data import Example, Question
from model import Model
from reward import likeliest_options, question_text
from support.batching import derive_seed
from support.curation.stage import Dropped, Finding, StageSettings, in_batches
from support.runs.journal import Journal
from support.settings import setting


@dataclass(kw_only=True)
class Filter(StageSettings):
    model: str = setting("Qwen/Qwen2.5-VL-3B-Instruct", "the VLM that answers with and without the image")
    shuffles: int = setting(4, "option orders per question, the same on both sides", least=1)
    min_with_image: float = setting(0.75, "the least accuracy with the image", most=1, may_change=True)
    max_without_image: float = setting(0.25, "the most accuracy without it", most=1, may_change=True)
    min_questions: int = setting(2, "drop images that are left with fewer", least=1, may_change=True)


def balanced_shuffles(question: Question, count: int, seed: int) -> list[Question]:
    """The answer takes each place in turn, so a model that always says "A" scores chance, and never more by luck."""
    rng, orders = random.Random(seed), []
    for turn in range(count):
        options = [option for index, option in enumerate(question.options) if index != question.answer]
        rng.shuffle(options)
        options.insert(place := turn % len(question.options), question.options[question.answer])
        orders.append(replace(question, options=tuple(options), answer=place))
    return orders


def two_sided_accuracy(vlm: Model, settings: Filter, examples: list[Example], images: list[Image]) -> list[Finding]:
    """Each question's accuracy with and without the image, which is one prefix for all its questions and shuffles."""
    asked = [
        [
            order
            for question in example.questions
            for order in balanced_shuffles(question, settings.shuffles, derive_seed(settings.seed, question.text))
        ]
        for example in examples
    ]
    questions = [question for orders in asked for question in orders]
    findings: list[Finding] = [{} for _ in examples]
    for side, shown in (("with_image", images), ("without_image", [None] * len(images))):
        forks = [vlm.fork(image, list(map(question_text, orders)), "Answer:") for image, orders in zip(shown, asked)]
        choices = likeliest_options(vlm, forks, questions, settings.sampler == "generate")
        right = (choice == question.answer for choice, question in zip(choices, questions))
        for finding, example in zip(findings, examples):
            finding[side] = [sum(islice(right, settings.shuffles)) / settings.shuffles for _ in example.questions]
    return findings


def filter_questions(settings: Filter, examples: list[Example], journal: Journal) -> Iterator[Example | Dropped]:
    closed = {e.id: replace(e, questions=tuple(q for q in e.questions if q.options)) for e in examples}
    if pending := journal.pending({image_id: example for image_id, example in closed.items() if example.questions}):
        vlm = Model(settings.model, "model", settings)
        found = in_batches(pending, lambda batch, images: two_sided_accuracy(vlm, settings, batch, images))
        journal.record(found, len(pending), "filtering")
    findings = journal.results()
    for example in examples:
        finding, kept = findings.get(example.id, {"with_image": [], "without_image": []}), []
        if "drop" in finding:
            yield example, finding["drop"], {"error": finding["error"]}
            continue
        accuracies = zip(finding["with_image"], finding["without_image"])
        for question in example.questions:
            seeing, blind = next(accuracies) if question.options else (None, None)
            evidence = {"question": question.text, "with_image": seeing, "without_image": blind}
            if seeing is None or blind is None:
                yield replace(example, questions=(question,)), "open question", evidence
            elif seeing < settings.min_with_image:
                yield replace(example, questions=(question,)), "missed with the image", evidence
            elif blind > settings.max_without_image:
                yield replace(example, questions=(question,)), "answered without the image", evidence
            else:
                kept.append(question)
        example = replace(example, questions=tuple(kept))
        yield example if len(kept) >= settings.min_questions else (example, "too few questions", {})
