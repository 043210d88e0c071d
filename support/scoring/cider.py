"""CIDEr-D (Vedantam et al., 2015): how closely a caption's n-grams, weighted by rarity, match the references'."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

END = "<end>"
WORD = re.compile(r"[^\W_]+(?:-[^\W_]+)*|(?<=\w)'s\b")  # close to the Penn Treebank tokenizer, less its punctuation
Ngram = tuple[str, ...]
Vector = tuple[dict[Ngram, float], int, list[float]]  # weights, length in words, and the norm for each n


def words(text: str) -> list[str]:
    return WORD.findall(text.lower())


def ngrams(tokens: Sequence[str]) -> Counter[Ngram]:
    return Counter(gram for n in range(1, 5) for gram in zip(*(tokens[start:] for start in range(n))))


class Cider:
    """Document frequencies are fixed from `references`, which holds one group of captions per image.

    With `count_end`, the end of a caption is a word. A reward needs that, or it teaches endings such as "with a".
    """

    def __init__(self, references: Iterable[Sequence[str]], count_end: bool) -> None:
        self.ending = [END] if count_end else []
        self.images_with: Counter[Ngram] = Counter()
        images = 0
        for group in references:
            self.images_with.update(set().union(*(ngrams(words(text) + self.ending) for text in group)))
            images += 1
        self.log_images = math.log(max(images, 1))
        self.reference_vector = lru_cache(maxsize=4096)(self.vector)

    def vector(self, text: str, finished: bool = True) -> Vector:
        tokens = words(text) + (self.ending if finished else [])
        weights, squares = {}, [0.0] * 4
        for gram, count in ngrams(tokens).items():
            weights[gram] = weight = count * (self.log_images - math.log(self.images_with.get(gram, 1)))
            squares[len(gram) - 1] += weight * weight
        return weights, len(tokens), [math.sqrt(square) or 1.0 for square in squares]

    def score(self, caption: str, references: Sequence[str], finished: bool = True) -> float:
        weights, length, norms = self.vector(caption, finished)
        total = 0.0
        for theirs, their_length, their_norms in map(self.reference_vector, references):
            similarity = sum(
                min(weight, theirs[gram]) * theirs[gram] / (norms[len(gram) - 1] * their_norms[len(gram) - 1])
                for gram, weight in weights.items()
                if gram in theirs
            )
            total += similarity * math.exp(-((length - their_length) ** 2) / 72)
        return 10 * total / (4 * len(references))
