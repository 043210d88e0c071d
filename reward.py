"""Captions to numbers. CapRL's reward is

    r(caption) = the share of the image's multiple-choice questions that a text-only scorer gets right from the caption

Two departures from the paper: all the captions of a group get the same questions in the same option order, so that
their rewards differ only by caption; and the scorer's answer is its likeliest option letter, not a sample.

Axes: B images, G captions per image.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from string import ascii_uppercase as LETTERS
from typing import Any

import torch
from torch import Tensor

from data import Example, Question
from model import Fork, Model
from rollout import Caption
from support import batching
from support.errors import UserError
from support.images import open_image
from support.readers import scenes
from support.reward_spec import call_user_reward, needs_questions
from support.scoring.cider import Cider
from support.scoring.text_metrics import COCO_METRICS, coco_metric

CANNOT_ANSWER = "Cannot answer from the caption"
JUDGE_PROMPT = "Caption: {caption}\nHow accurate and complete is this caption of the image? Give a score from 1 to 5."

# Questions


def shuffled(question: Question, rng: random.Random) -> Question:
    """Scorers favour some positions, so the options move at every draw."""
    order = rng.sample(range(len(question.options)), len(question.options))
    return replace(question, options=tuple(question.options[i] for i in order), answer=order.index(question.answer))


def with_cannot_answer(question: Question) -> Question:
    return replace(question, options=(*question.options, CANNOT_ANSWER))


def draw_questions(example: Example, count: int, seed: int, cannot_answer: bool = False) -> Example:
    """The example with this step's questions: `count` of them (0: each once), going round again if it has fewer."""
    rng, pool = random.Random(seed), [question for question in example.questions if question.options]
    drawn: list[Question] = []
    while pool and len(drawn) < (count or len(pool)):
        drawn += [shuffled(question, rng) for question in rng.sample(pool, len(pool))]
    drawn = drawn[: count or len(pool)]
    return replace(example, questions=tuple(map(with_cannot_answer, drawn) if cannot_answer else drawn))


def question_text(question: Question, for_chat: bool = True) -> str:
    """Small models are particular: SmolVLM loses 20 points in flan-t5's layout, which is shorter and so faster."""
    lettered = list(zip(LETTERS, question.options))
    if not lettered:
        return f"{question.text}\nAnswer with a number or a few words."
    if for_chat:
        options = "".join(f"{letter}. {option}\n" for letter, option in lettered)
        return f"Question: {question.text}\nChoices:\n{options}Answer with the letter."
    return question.text + "".join(f"\n{letter}) {option}" for letter, option in lettered)


def likeliest_options(
    model: Model, forks: Sequence[Fork], questions: Sequence[Question], use_generate: bool = False
) -> list[int]:
    """The option that the model picks on each branch, from one forward pass."""
    counts = torch.tensor([len(question.options) for question in questions], dtype=torch.long)
    letters = LETTERS[: max(counts.tolist(), default=1)]
    logits = model.label_logits(forks, letters, use_generate)  # [questions, letters]
    return logits.masked_fill(torch.arange(len(letters)) >= counts[:, None], -torch.inf).argmax(-1).tolist()


def verdict(question: Question, choice: int) -> str:
    if choice == question.answer:
        return "right"
    return "not_covered" if question.options[choice] == CANNOT_ANSWER else "wrong"


# The scorer

Reading = tuple[str, tuple[Question, ...]]  # a caption, and the questions to answer from it


class Scorer:
    """A model that sees the caption and never the image."""

    def __init__(self, model: Model, use_generate: bool = False) -> None:
        self.model, self.use_generate = model, use_generate
        positions = getattr(model.hf.config.get_text_config(), "max_position_embeddings", None)
        self.window = min(model.prompter.tokenizer.model_max_length, positions or 2**31)
        self.cut: set[str] = set()  # captions of the last call that did not fit the window

    def fork(self, caption: str, questions: Sequence[Question], room: int = 0) -> Fork:
        """The caption is the prefix and the questions branch from it. Only the caption is ever cut to fit."""
        for_chat = bool(self.model.prompter.processor.chat_template)
        kept, texts = caption, [question_text(question, for_chat) for question in questions]
        while True:
            prefix, branches = self.model.fork(None, [f"Caption: {kept}\n\n{text}" for text in texts])
            length = len(prefix) + max(map(len, branches))
            if length + room <= self.window or not kept:
                return prefix, branches
            self.cut.add(caption)
            kept = kept[: len(kept) * max(self.window - room, 0) // length]

    def choose(self, readings: Sequence[Reading]) -> list[list[int]]:
        """The option chosen for each question of each reading. Identical readings are scored once."""
        self.cut = set()
        distinct = [reading for reading in dict.fromkeys(readings) if reading[1]]
        questions = [question for _, asked in distinct for question in asked]
        forks = [self.fork(*reading) for reading in distinct]
        choices = iter(likeliest_options(self.model, forks, questions, self.use_generate))
        answers = {reading: [next(choices) for _ in reading[1]] for reading in distinct}
        return [answers.get(reading, []) for reading in readings]

    def write(self, readings: Sequence[Reading], max_new_tokens: int = 24) -> list[list[str]]:
        """Answers to open questions, by batched greedy generation."""
        self.cut = set()
        forks = [self.fork(caption, asked, room=max_new_tokens) for caption, asked in readings if asked]
        rows = [(prefix, [branch]) for prefix, branches in forks for branch in branches]
        texts: dict[int, str] = {}
        lengths = [len(prefix) + len(branch) for prefix, [branch] in rows]
        for batch in batching.by_length(lengths, self.model.micro_batch_tokens):
            replies = self.model.generate([rows[row] for row in batch], max_new_tokens=max_new_tokens).sequences
            texts.update(zip(batch, map(self.model.prompter.decode, replies.tolist())))
        answers = (texts[row].partition("\n")[0].removesuffix(".") for row in range(len(rows)))
        return [[next(answers) for _ in asked] for _, asked in readings]

    def require_reading(self) -> float:
        """Given captions that state the answer, a scorer must get at least halfway from chance to perfect."""
        readings = [
            (caption, (Question(text, options, answer),)) for caption, text, options, answer in scenes.stated_facts(48)
        ]
        right = [choice == asked[0].answer for (_, asked), [choice] in zip(readings, self.choose(readings))]
        accuracy, needed = sum(right) / len(right), (1 / 4 + 1) / 2
        if accuracy < needed:
            raise UserError(
                f"setting scorer: {self.model.name} gets {accuracy:.2f} right from captions that state the "
                f"answer (chance is 0.25, and {needed} is needed), so the run would train on noise. Use a stronger one"
            )
        return accuracy


def answer_sheet(questions: Sequence[Question], choices: Sequence[int]) -> list[dict[str, Any]]:
    """The scorer's answers to one caption's questions, for logs."""
    return [
        {"question": q.text, "answer": q.options[q.answer], "scorer": q.options[choice], "verdict": verdict(q, choice)}
        for q, choice in zip(questions, choices)
    ]


# Rewards: each takes examples and captions, and gives [B, G]

Captions = list[list[Caption]]


def answer_shares(sheets: list[list[list[dict[str, Any]]]], kind: str) -> list[list[float]]:
    """CapRL's reward, when `kind` is "right"."""
    return [[sum(answer["verdict"] == kind for answer in sheet) / len(sheet) for sheet in group] for group in sheets]


def length_reward(captions: Captions, free: int, limit: int) -> list[list[float]]:
    """CapRL++: 1 up to `free` tokens, falling to 0 at `limit`."""
    return [[min(1, max(0, (limit - caption.tokens) / (limit - free))) for caption in group] for group in captions]


def cider_reward(cider: Cider, examples: Sequence[Example], captions: Captions) -> list[list[float]]:
    return [[cider.score(c, e.captions, c.finished) for c in group] for e, group in zip(examples, captions)]


def coco_reward(name: str, examples: Sequence[Example], captions: Captions) -> Tensor:
    references = [example.captions for example, group in zip(examples, captions) for _ in group]
    _, scores = coco_metric(name, [caption for group in captions for caption in group], references)
    return torch.tensor(scores, dtype=torch.float64).view(len(captions), -1)


def judge_reward(judge: Model, prompt: str, examples: Sequence[Example], captions: Captions) -> Tensor:
    """A VLM's expected score from 1 to 5, scaled to 0..1. Small judges always say 3; their expectation still varies."""
    distinct = [list(dict.fromkeys(group)) for group in captions]
    forks = [
        judge.fork(open_image(example.image), [prompt.replace("{caption}", text) for text in texts], reply="Score: ")
        for example, texts in zip(examples, distinct)
    ]
    scores = judge.label_logits(forks, "12345").softmax(-1) @ torch.linspace(0, 1, 5)
    by_image = zip(scores.split([len(texts) for texts in distinct]), distinct, captions)
    return torch.stack([values[[texts.index(caption) for caption in group]] for values, texts, group in by_image])


@dataclass
class Scores:
    total: Tensor  # [B, G]
    parts: dict[str, Tensor] = field(default_factory=dict)  # each [B, G], for the logs
    sheets: list[list[list[dict[str, Any]]]] | None = None  # [B][G][questions]


@dataclass
class Reward:
    """A weighted sum of the rewards above."""

    weights: dict[str, float]
    scorer: Scorer | None = None
    cider: Cider | None = None
    judge: Model | None = None
    judge_prompt: str = JUDGE_PROMPT
    length_free: int = 2048
    length_limit: int = 3072

    def __call__(self, examples: Sequence[Example], captions: Captions) -> Scores:
        if not examples:  # a rank may have no image in a step
            return Scores(torch.zeros(0, 1, dtype=torch.float64))
        group_size = len(captions[0])
        scores = Scores(torch.zeros(len(examples), group_size, dtype=torch.float64))
        if self.scorer and needs_questions(self.weights):
            choices = iter(
                self.scorer.choose([(c, e.questions) for e, group in zip(examples, captions) for c in group])
            )
            scores.sheets = [[answer_sheet(e.questions, next(choices)) for _ in range(group_size)] for e in examples]
            for kind in ("right", "not_covered", "wrong"):
                scores.parts[kind] = torch.tensor(answer_shares(scores.sheets, kind), dtype=torch.float64)
            scores.parts["cut"] = torch.tensor([[c in self.scorer.cut for c in group] for group in captions])
        for name, weight in self.weights.items():
            values = torch.as_tensor(self.term(name, examples, captions, scores), dtype=torch.float64)
            if not values.isfinite().all():
                image = examples[int((~values.isfinite()).any(1).nonzero()[0])].id
                raise UserError(f"the reward {name} is NaN or infinite for a caption of image {image}")
            scores.parts[f"reward_{name}"] = values
            scores.total += weight * values
        return scores

    def term(self, name: str, examples: Sequence[Example], captions: Captions, scores: Scores) -> Any:
        match name:
            case "mcq":
                return scores.parts["right"]
            case "wrong":
                return scores.parts["wrong"]
            case "length":
                return length_reward(captions, self.length_free, self.length_limit)
            case "cider" if self.cider:
                return cider_reward(self.cider, examples, captions)
            case "judge" if self.judge:
                return judge_reward(self.judge, self.judge_prompt, examples, captions)
            case _ if name in COCO_METRICS:
                return coco_reward(name, examples, captions)
            case _:
                return call_user_reward(name, examples, captions)
