"""Rewards. CapRL's is

    r(caption) = the share of the image's multiple-choice questions that a text-only scorer gets right from the caption

Two departures from the paper: all the captions of a group get the same questions in the same option order, so that
their rewards differ only by caption; and the scorer's answer is its likeliest option letter, not a sample.

Axes: B images, G captions per image.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from string import ascii_uppercase as LETTERS

import torch
from torch import Tensor

from data import Example, Question
from model import Model
from rollout import Caption
from support import reward_spec
from support.forks import Fork
from support.images import open_image
from support.reward_spec import RewardSettings
from support.scoring.cider import Cider
from support.scoring.claims import Claim, check_claims
from support.scoring.text_metrics import COCO_METRICS, coco_metric

CANNOT_ANSWER = "Cannot answer from the caption"


def mcq_reward(questions: Sequence[Question], choices: Sequence[int]) -> float:
    """CapRL's reward for one caption. `choices` are the options that the scorer chose after reading it."""
    right = [choice == question.answer for question, choice in zip(questions, choices)]
    return sum(right) / len(right)


# The questions


def draw_questions(example: Example, count: int, seed: int, cannot_answer: bool = False) -> Example:
    """The example with this step's multiple-choice questions: `count` of them, or each once if that is 0.

    Its open questions come after those. Only a user's own reward reads them.
    """
    rng = random.Random(seed)
    pool = example.multiple_choice
    count = count or len(pool)
    drawn: list[Question] = []
    while pool and len(drawn) < count:  # goes round again if the image has too few
        for question in rng.sample(pool, len(pool)):
            drawn.append(shuffled(question, rng))
    if cannot_answer:
        drawn = [with_cannot_answer(question) for question in drawn]
    return replace(example, questions=(*drawn[:count], *example.open_questions))


def shuffled(question: Question, rng: random.Random) -> Question:
    """Scorers favour some positions, so the options move at every draw."""
    if question.keeps_order:  # an option such as "Both A and B" would change its meaning
        return question
    order = rng.sample(range(len(question.options)), len(question.options))
    options = tuple(question.options[index] for index in order)
    return replace(question, options=options, answer=order.index(question.answer))


def with_cannot_answer(question: Question) -> Question:
    return replace(question, options=(*question.options, CANNOT_ANSWER))


def question_text(question: Question, for_chat: bool = True) -> str:
    """The question as a model reads it. Small chat models need the longer layout; flan-t5 does with the shorter."""
    if not question.options:
        return f"{question.text}\nAnswer with a number or a few words."
    if for_chat:
        options = "\n".join(f"{letter}. {option}" for letter, option in zip(LETTERS, question.options))
        return f"Question: {question.text}\nChoices:\n{options}\nAnswer with the letter."
    options = "\n".join(f"{letter}) {option}" for letter, option in zip(LETTERS, question.options))
    return f"{question.text}\n{options}"


# The scorer

Reading = tuple[str, tuple[Question, ...]]  # a caption, and the questions to answer from it
Beliefs = list[list[float]]  # for each of those questions, the probability of each option


class Scorer:
    """A model that sees the caption and never the image."""

    def __init__(self, model: Model) -> None:
        self.model = model
        positions = getattr(model.hf.config.get_text_config(), "max_position_embeddings", None)
        self.window = min(model.prompter.tokenizer.model_max_length, positions or 2**31)  # the most tokens it reads
        self.cut: set[str] = set()  # for the logs: captions of the last call that did not fit the window

    def choose(self, readings: Sequence[Reading]) -> list[list[int]]:
        """For each reading, the option chosen for each of its questions."""
        return [likeliest(beliefs) for beliefs in self.read(readings)]

    def read(self, readings: Sequence[Reading]) -> list[Beliefs]:
        self.cut = set()
        distinct = [(caption, asked) for caption, asked in dict.fromkeys(readings) if asked]  # repeats are read once
        questions = list(chain(*(asked for _, asked in distinct)))
        beliefs = iter(option_probabilities(self.model, self.forks(distinct), questions))
        by_reading = {}
        for caption, asked in distinct:
            by_reading[caption, asked] = [next(beliefs) for _ in asked]
        return [by_reading.get(reading, []) for reading in readings]

    def forks(self, readings: Sequence[Reading], reply_tokens: int = 0) -> list[Fork]:
        """A caption is the prefix and its questions branch from it. Only the caption is ever cut to fit."""
        prompter = self.model.prompter
        room = max(self.window - reply_tokens, 0)
        forks = prompter.text_forks([self.prompts(caption, asked) for caption, asked in readings])
        for index, (caption, asked) in enumerate(readings):
            shown = caption
            while shown and forks[index].longest > room:
                self.cut.add(caption)
                shown = shown[: len(shown) * room // forks[index].longest]
                forks[index] = prompter.fork(None, self.prompts(shown, asked))
        return forks

    def prompts(self, caption: str, questions: Sequence[Question]) -> list[str]:
        for_chat = self.model.prompter.has_chat_template
        return [f"Caption: {caption}\n\n{question_text(question, for_chat)}" for question in questions]


def option_probabilities(model: Model, forks: Sequence[Fork], questions: Sequence[Question]) -> Beliefs:
    """For each branch and its question: how likely the model is to write each option's letter next."""
    most_options = max((len(question.options) for question in questions), default=1)
    logits = model.label_logits(forks, LETTERS[:most_options])  # [questions, letters]
    return [row[: len(question.options)].softmax(0).tolist() for row, question in zip(logits, questions)]


def likeliest(beliefs: Beliefs) -> list[int]:
    return [probabilities.index(max(probabilities)) for probabilities in beliefs]


# Our recipe, in configs/faithful.yaml. Questions pay for coverage alone, so it also pays for a caption that is true and
# that ends. It does so only as far as the caption answers the questions, or the way to be true would be to say little:
#
#     belief + 0.5*supported*belief^4 + 0.3*finished*belief^4


def belief_reward(questions: Sequence[Question], beliefs: Beliefs) -> float:
    """`mcq` without the luck of a guess: the mean probability that the scorer gives to the right option."""
    right = [probabilities[question.answer] for question, probabilities in zip(questions, beliefs)]
    return sum(right) / len(right)


def supported_reward(claims: Sequence[Claim]) -> float:
    """A caption is as true as its weakest claim, by a VLM that sees the image. Saying nothing earns nothing."""
    return min((claim.support for claim in claims), default=0.0)


def finished_reward(caption: Caption) -> float:
    """1 if the policy ended the caption itself, and 0 if it was cut off."""
    return float(caption.finished)


# Other rewards, for ablations and for the older methods


def wrong_reward(questions: Sequence[Question], choices: Sequence[int]) -> float:
    """The share of answers that are neither right nor "cannot answer"."""
    verdicts = [verdict(question, choice) for question, choice in zip(questions, choices)]
    return verdicts.count("wrong") / len(verdicts)


def verdict(question: Question, choice: int) -> str:
    if choice == question.answer:
        return "right"
    return "not_covered" if question.options[choice] == CANNOT_ANSWER else "wrong"


def length_reward(caption: Caption, free: int, limit: int) -> float:
    """CapRL++: 1 up to `free` tokens, falling to 0 at `limit`."""
    return min(1, max(0, (limit - caption.tokens) / (limit - free)))


def judge_reward(judge: Model, prompt: str, examples: Sequence[Example], captions: list[list[Caption]]) -> list[float]:
    """A VLM's expected score from 1 to 5, scaled to 0..1. Small judges always say 3; their expectation still varies."""
    forks, judged = [], []
    for image, (example, group) in enumerate(zip(examples, captions)):
        distinct = list(dict.fromkeys(group))
        texts = [prompt.replace("{caption}", caption) for caption in distinct]
        forks.append(judge.prompter.fork(open_image(example.image), texts, reply="Score: "))
        judged += [(image, caption) for caption in distinct]
    expected = judge.label_logits(forks, "12345").softmax(-1) @ torch.linspace(0, 1, 5)
    score = dict(zip(judged, expected.tolist()))
    rewards = []
    for image, group in enumerate(captions):
        rewards += [score[image, caption] for caption in group]
    return rewards


# A step's rewards


@dataclass
class Scores:
    total: Tensor  # [B, G]
    # The rest is for the logs.
    terms: dict[str, Tensor] = field(default_factory=dict)  # each [B, G], before its weight
    choices: list[list[int]] = field(default_factory=list)  # [B * G][questions]
    cut: set[str] = field(default_factory=set)


class Reward:
    """The sum that the `reward` setting spells, such as "mcq + 0.2*length". CapRL's is "mcq" alone."""

    def __init__(self, settings: RewardSettings, scorer: Scorer | None, judge: Model | None, train: Sequence[Example]):
        self.settings = settings
        self.weights = reward_spec.parse_reward(settings.reward)  # by product: {("mcq",): 1, ("length",): 0.2}
        self.scorer = scorer if settings.needs_questions else None
        self.judge = judge
        if "cider" in settings.reward_terms:
            self.cider = Cider([example.captions for example in train], count_end=True)

    def __call__(self, examples: Sequence[Example], captions: list[list[Caption]]) -> Scores:
        if not examples:  # a rank may have no image in a step
            return Scores(torch.zeros(0, 1, dtype=torch.float64))
        scores = Scores(torch.zeros(len(captions), len(captions[0]), dtype=torch.float64))
        beliefs = []
        if self.scorer:
            readings = [(caption, example.multiple_choice) for example, caption in pairs(examples, captions)]
            beliefs = self.scorer.read(readings)
            scores.choices = [likeliest(one) for one in beliefs]
            scores.cut = self.scorer.cut
        for name in reward_spec.terms_of(self.weights):
            values = self.term(name, examples, captions, beliefs)
            scores.terms[name] = torch.as_tensor(values, dtype=torch.float64).view_as(scores.total)
            reward_spec.require_finite(name, scores.terms[name], examples)
        for product, weight in self.weights.items():
            scores.total += weight * math.prod(scores.terms[name] for name in product)
        return scores

    def term(
        self, name: str, examples: Sequence[Example], captions: list[list[Caption]], beliefs: list[Beliefs]
    ) -> list[float]:
        """One number for each of the B * G captions."""
        settings, rows = self.settings, pairs(examples, captions)
        asked = [example.multiple_choice for example, _ in rows]
        match name:
            case "mcq":
                return [mcq_reward(questions, likeliest(one)) for questions, one in zip(asked, beliefs)]
            case "belief":
                return [belief_reward(questions, one) for questions, one in zip(asked, beliefs)]
            case "supported" if self.judge:
                return [supported_reward(claims) for claims in check_claims(self.judge, examples, captions)]
            case "finished":
                return [finished_reward(caption) for _, caption in rows]
            case "wrong":
                return [wrong_reward(questions, likeliest(one)) for questions, one in zip(asked, beliefs)]
            case "length":
                return [length_reward(caption, settings.length_free, settings.length_limit) for _, caption in rows]
            case "judge" if self.judge:
                return judge_reward(self.judge, settings.judge_prompt, examples, captions)
            case "cider":
                return [self.cider.score(caption, example.captions, caption.finished) for example, caption in rows]
            case _ if name in COCO_METRICS:  # BLEU, ROUGE-L and METEOR
                references = [example.captions for example, _ in rows]
                return coco_metric(name, [caption for _, caption in rows], references)[1]
            case _:  # my_file.py:my_function
                return reward_spec.call_user_reward(name, examples, captions)


def pairs(examples: Sequence[Example], captions: list[list[Caption]]) -> list[tuple[Example, Caption]]:
    """Each of the B * G captions with its example."""
    rows = []
    for example, group in zip(examples, captions):
        rows += [(example, caption) for caption in group]
    return rows
