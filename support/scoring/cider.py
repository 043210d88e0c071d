"""CIDEr-D (Vedantam et al., 2015): how closely a caption's n-grams, weighted by rarity, match the references'."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import regex  # unlike `re`, it knows Unicode's scripts and combining marks

END = "<end>"
LONGEST_NGRAM = 4
LENGTH_SIGMA = 6  # the width, in words, of the Gaussian penalty on a difference in length

# Close to the Penn Treebank tokenizer, less its punctuation. Marks, such as Hindi's vowel signs, belong to their word.
LETTERS = r"[\p{L}\p{N}][\p{L}\p{N}\p{M}\u200c\u200d]*"
WORD = regex.compile(rf"{LETTERS}(?:-{LETTERS})*|(?<=\w)'s\b")
UNSPACED_LETTER = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]")

Ngram = tuple[str, ...]


class Vector(NamedTuple):
    weights: dict[Ngram, float]  # TF-IDF
    length: int  # in words
    norms: list[float]  # one for each n


def words(text: str) -> list[str]:
    return WORD.findall(text.lower())


def can_split_words(text: str) -> bool:
    """False if the text is mostly in a script without spaces, such as Chinese or Thai. A quoted sign is not enough."""
    unspaced = len(UNSPACED_LETTER.findall(text))
    other_words = words(UNSPACED_LETTER.sub(" ", text))
    return unspaced <= len(other_words)


def ngrams(tokens: Sequence[str]) -> Counter[Ngram]:
    counts: Counter[Ngram] = Counter()
    for n in range(1, LONGEST_NGRAM + 1):
        shifted = [tokens[start:] for start in range(n)]
        counts.update(zip(*shifted))
    return counts


class Cider:
    """Document frequencies are fixed from `references`, which holds one group of captions per image.

    With `count_end`, the end of a caption is a word. A reward needs that, or it teaches endings such as "with a".
    """

    def __init__(self, references: Iterable[Sequence[str]], count_end: bool) -> None:
        self.ending = [END] if count_end else []
        self.images_with: Counter[Ngram] = Counter()
        images = 0
        for group in references:
            in_group: set[Ngram] = set()
            for text in group:
                in_group.update(ngrams(words(text) + self.ending))
            self.images_with.update(in_group)
            images += 1
        self.log_images = math.log(max(images, 1))
        self.reference_vector = lru_cache(maxsize=4096)(self.vector)

    def vector(self, text: str, finished: bool = True) -> Vector:
        tokens = words(text)
        if finished:
            tokens += self.ending
        weights = {}
        squares = [0.0] * LONGEST_NGRAM
        for gram, count in ngrams(tokens).items():
            rarity = self.log_images - math.log(self.images_with.get(gram, 1))
            weight = count * rarity
            weights[gram] = weight
            squares[len(gram) - 1] += weight * weight
        norms = [math.sqrt(square) or 1.0 for square in squares]
        return Vector(weights, len(tokens), norms)

    def score(self, caption: str, references: Sequence[str], finished: bool = True) -> float:
        ours = self.vector(caption, finished)
        total = 0.0
        for reference in references:
            theirs = self.reference_vector(reference)
            length_penalty = math.exp(-((ours.length - theirs.length) ** 2) / (2 * LENGTH_SIGMA**2))
            total += clipped_cosine(ours, theirs) * length_penalty
        return 10 * total / (LONGEST_NGRAM * len(references))


def clipped_cosine(ours: Vector, theirs: Vector) -> float:
    """Summed over n. Our weights are clipped to the reference's, so that repeating a word gains nothing."""
    terms = []
    for gram, weight in ours.weights.items():
        if gram in theirs.weights:
            their_weight = theirs.weights[gram]
            norms = ours.norms[len(gram) - 1] * theirs.norms[len(gram) - 1]
            terms.append(min(weight, their_weight) * their_weight / norms)
    return sum(terms)
