"""A caption as short claims, and how far a VLM that sees the image believes each."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import regex
from PIL.Image import Image

from data import Example
from model import Model
from support.forks import Fork
from support.images import ImageSource, open_image
from support.readers import scenes

QUESTION = 'Is this statement about the image true? "{}" Answer yes or no.'
SENTENCE_END = regex.compile(r"(?<=[.!?][\"')]?)\s+(?=\P{Ll})|(?<=[。！？])|\n")
CLAUSE_END = regex.compile(r"(?<=[,;:])\s+|\s+(?=(?:and|while|with) )")
MOST_WORDS = 25  # a judge forgives one false part of a long sentence
LEAST_RIGHT = 0.75  # halfway from chance to perfect


class Claim(NamedTuple):
    text: str
    support: float  # from 0 to 1


def split_claims(caption: str) -> list[str]:
    """Its sentences, with each long one in parts. A list's number or a rule says nothing, and is left out."""
    claims = []
    for sentence in SENTENCE_END.split(caption):
        if any(character.isalpha() for character in sentence):
            claims += in_parts(sentence.strip())
    return claims


def in_parts(sentence: str) -> list[str]:
    """Halves a long sentence at the clause's end that is nearest to its middle, or else at the middle."""
    words = sentence.split()
    if len(words) <= MOST_WORDS:
        return [sentence]
    clause_ends = [len(sentence[: found.start()].split()) for found in CLAUSE_END.finditer(sentence)]
    middle = len(words) // 2
    near_middle = [end for end in clause_ends if abs(end - middle) <= len(words) / 4]
    cut = min(near_middle, key=lambda end: abs(end - middle), default=middle)
    return in_parts(" ".join(words[:cut])) + in_parts(" ".join(words[cut:]))


def check_claims(judge: Model, examples: Sequence[Example], captions: Sequence[Sequence[str]]) -> list[list[Claim]]:
    """For each caption of each example in turn. The image is the prefix, and its captions' claims are the branches."""
    forks, asked = [], []
    for index, (example, group) in enumerate(zip(examples, captions)):
        distinct = list(dict.fromkeys(split_claims("\n".join(group))))
        if distinct:
            forks.append(claim_fork(judge, open_image(example.image), distinct, example.image))
            asked += [(index, text) for text in distinct]
    support = dict(zip(asked, support_for(judge, forks)))
    checked = []
    for index, group in enumerate(captions):
        for caption in group:
            checked.append([Claim(text, support[index, text]) for text in split_claims(caption)])
    return checked


def claim_fork(judge: Model, image: Image, claims: Sequence[str], source: ImageSource | None = None) -> Fork:
    fork = judge.prompter.fork(image, [QUESTION.format(claim) for claim in claims])
    fork.prefix.image = source  # a judge that shares the policy's frozen tower has seen it already
    return fork


def yes_probabilities(judge: Model, forks: Sequence[Fork]) -> list[float]:
    return judge.label_logits(forks, ["Yes", "No"]).softmax(-1)[:, 0].tolist()


def support_for(judge: Model, forks: Sequence[Fork]) -> list[float]:
    """A claim that is likelier true than false has full support, so that hedging gains nothing."""
    return [min(1.0, 2 * yes) for yes in yes_probabilities(judge, forks)]


def judging_fault(judge: Model) -> str:
    """Tries it on true and false statements about drawn scenes. Empty if it passes."""
    forks = []
    for index in range(6):
        image, row = scenes.draw_scene(random.Random(index))
        forks.append(claim_fork(judge, image, scenes.true_and_false(row)))
    yes = yes_probabilities(judge, forks)
    right = sum(true > false for true, false in zip(yes[::2], yes[1::2]))
    pairs = len(yes) // 2
    if right >= LEAST_RIGHT * pairs:
        return ""
    return (
        f"{judge.name} prefers a true statement about an image to a false one in {right} of {pairs} pairs "
        f"(chance is {pairs // 2}, and {math.ceil(LEAST_RIGHT * pairs)} are needed)"
    )
