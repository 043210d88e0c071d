"""Stage 3: keep the questions that a VLM answers with the image, and not without it."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from PIL.Image import Image

from data import Example, Question
from model import Model
from reward import likeliest, option_probabilities, question_text
from support import ranks
from support.batching import chunks, derive_seed
from support.curation.stage import Dropped, Outcome, StageSettings, by_id, in_batches, load_vlm
from support.runs.journal import Finding, Journal
from support.settings import setting


@dataclass(kw_only=True)
class Filter(StageSettings):
    model: str = setting("Qwen/Qwen2.5-VL-3B-Instruct", "the VLM that answers with and without the image")
    shuffles: int = setting(4, "option orders per question, the same with and without the image", least=1)
    min_with_image: float = setting(0.75, "a question's least accuracy with the image", most=1, may_change=True)
    max_without_image: float = setting(0.25, "a question's most accuracy without the image", most=1, may_change=True)
    min_questions: int = setting(2, "drop images that are left with fewer questions", least=1, may_change=True)

    def models(self) -> dict[str, str]:
        return {"model": self.model}


def filter_questions(settings: Filter, examples: list[Example], journal: Journal) -> Iterator[Outcome]:
    to_ask = []
    for example in examples:
        if example.multiple_choice:
            to_ask.append(replace(example, questions=example.multiple_choice))
    pending = journal.pending(by_id(to_ask), reads_questions=True)
    if pending:
        vlm = load_vlm(settings.model, settings)
        examine = partial(two_sided_accuracy, vlm, settings)
        mine = ranks.share(pending)
        journal.record(in_batches(mine, examine), len(mine), "filtering")

    findings = journal.results()
    for example in examples:
        finding = findings[example.id] if example.multiple_choice else {}
        if "drop" in finding:
            yield Dropped(example, finding["drop"], {"error": finding["error"]})
        else:
            yield from sort_questions(example, finding, settings)


def sort_questions(example: Example, finding: Finding, settings: Filter) -> Iterator[Outcome]:
    """Each question that is dropped, and then the example with the others."""
    accuracies = zip(finding.get("with_image", []), finding.get("without_image", []))
    kept = []
    for question in example.questions:
        seeing, blind = next(accuracies) if question.options else (None, None)
        if seeing is None or blind is None:
            reason = "open question"
        elif seeing < settings.min_with_image:
            reason = "missed with the image"
        elif blind > settings.max_without_image:
            reason = "answered without the image"
        else:
            kept.append(question)
            continue
        evidence = {"question": question.text, "with_image": seeing, "without_image": blind}
        yield Dropped(replace(example, questions=(question,)), reason, evidence)

    example = replace(example, questions=tuple(kept))
    if len(kept) >= settings.min_questions:
        yield example
    else:
        yield Dropped(example, "too few questions", {})


def balanced_shuffles(question: Question, count: int, seed: int) -> list[Question]:
    """The answer takes each place in turn, so a model that always says "A" scores chance, and never more by luck."""
    if question.keeps_order:
        return [question] * count
    rng = random.Random(seed)
    orders = []
    for turn in range(count):
        options = list(question.options)
        right_option = options.pop(question.answer)
        rng.shuffle(options)
        place = turn % len(question.options)
        options.insert(place, right_option)
        orders.append(replace(question, options=tuple(options), answer=place))
    return orders


def two_sided_accuracy(vlm: Model, settings: Filter, examples: list[Example], images: list[Image]) -> list[Finding]:
    """For each example, the accuracy on each of its questions with and without the image."""
    asked = []  # per example: every order of its first question, then of its second...
    for example in examples:
        orders = []
        for question in example.questions:
            seed = derive_seed(settings.seed, question.text)
            orders += balanced_shuffles(question, settings.shuffles, seed)
        asked.append(orders)

    seeing = accuracies(vlm, settings, asked, images)
    blind = accuracies(vlm, settings, asked, [None] * len(images))
    return [{"with_image": first, "without_image": second} for first, second in zip(seeing, blind)]


def accuracies(
    vlm: Model, settings: Filter, asked: list[list[Question]], images: Sequence[Image | None]
) -> list[list[float]]:
    """Per example and question, the share of its orders in which the VLM chooses the answer."""
    forks, questions = [], []
    for image, orders in zip(images, asked):  # the image is one prefix for all its questions
        texts = [question_text(order) for order in orders]
        forks.append(vlm.prompter.fork(image, texts, "Answer:"))
        questions += orders
    choices = iter(likeliest(option_probabilities(vlm, forks, questions)))

    shares = []
    for orders in asked:
        right = [next(choices) == order.answer for order in orders]
        per_question = chunks(right, settings.shuffles)
        shares.append([sum(turns) / len(turns) for turns in per_question])
    return shares
