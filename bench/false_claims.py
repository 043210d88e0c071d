"""Counts the captions of the demo's scenes that make a false claim. No model judges: patterns know each scene's facts.

    python -m bench.false_claims DATA CAPTIONS [CAPTIONS ...]

DATA is scenes:val or a file like it. Each CAPTIONS is a JSONL file with `id` and `caption`, as evaluation writes it.
What no pattern foresees passes, so the counts are lower bounds.
"""

import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from data import Example, load_examples
from support.readers.formats import read_captions
from support.readers.scenes import SHAPES, WORDS

SHAPE = "circle|square|triangle|star|rectangle|oval|heart|diamond|hexagon|pentagon|arrow|cube|cross"
COLOUR = "red|blue|green|yellow|purple|orange|white|black|gray|pink|brown"
SYNONYMS = {"grey": "gray", "violet": "purple", "rectangle": "square"}
TEXT = r"(?:word|text|letters)\b"
NAMED = rf"(?:an?|the) (?:\w+ ){{0,2}}?({SHAPE})\b"  # "the bright red star"
FILLER = rf"(?:(?!\b(?:{SHAPE}|word|text|letters|and|with|while)\b)[^.])*?"  # up to the next subject
ON = "inside(?: of)?|within|in|on|on top of|above|across|in front of|in the (?:center|middle) of"
BELOW = "below|under|underneath|beneath"
THINGS = "|".join(WORDS).lower()
NEVER_TRUE = [  # the shapes are side by side, with one word in capitals below them
    rf"\b(?:{SHAPE})\b{FILLER}\b(?:(?:{BELOW}) the {TEXT}|(?:on top of|inside|behind) it)",
    rf"{TEXT}{FILLER}\b(?:(?:{ON}) {NAMED}|top\b|upper\b(?! ?case)|lowercase)",
    rf"\b(?:two|three|four|five) (?:\w+ )?(?:{SHAPE}|word)s|\b(?:three|four|five) (?:\w+ )?shapes",
]


class Scene(NamedTuple):
    colours: dict[str, str]  # by shape, the left one first
    word: str
    background: str

    @classmethod
    def of(cls, example: Example) -> "Scene":
        left, right, _, word, background = example.multiple_choice
        colours = {}
        for question in (left, right):
            [shape] = (shape for shape in SHAPES if shape in question.text)
            colours[shape] = question.options[question.answer]
        return cls(colours, word.options[word.answer], background.options[background.answer])


def false_claims(caption: str, scene: Scene) -> Iterator[str]:
    """The words of each."""
    for found in re.finditer(r'"([A-Za-z ]+?)[.,]?"|\b([A-Z]{3,})\b(?!$)', caption):
        if (found[1] or found[2]).upper() not in scene.word:  # its letters may be named one by one
            yield found[0]
    yield from re.findall(rf"\ba (?:{THINGS})\b", caption)  # the word, taken for the thing

    text = re.sub("|".join(SYNONYMS), lambda found: SYNONYMS[found[0]], caption.lower())
    text = re.sub(r"\bno (?:other|additional)[^.]*", "", text)
    ink = "white" if scene.background == "black" else "black"
    colours = set(scene.colours.items())
    true_values: dict[str, set] = {  # by pattern, what its groups may hold
        rf"\b({SHAPE})s?\b": {(shape,) for shape in scene.colours},
        rf"\b({COLOUR})\b": {(colour,) for colour in (*scene.colours.values(), scene.background, ink)},
        rf"\b({COLOUR}) ({SHAPE})\b": {(colour, shape) for shape, colour in colours},
        rf"\b({SHAPE}) is (?:a )?(?:solid |bright )?({COLOUR})\b": colours,
        rf"\b({COLOUR}) background|background is (?:\w+ ){{0,2}}?({COLOUR})\b": {(scene.background,)},
        rf"(?:written|printed|is) in ({COLOUR})\b|\b({COLOUR}),? (?:\w+ )?(?:{TEXT}|font)": {(ink,)},
        rf"\b({SHAPE})\b{FILLER}\b(left|right)\b(?![ -]angle)": set(zip(scene.colours, ("left", "right"))),
        rf"\b({SHAPE})\b{FILLER}\b(?:{ON}|{BELOW}|behind) {NAMED}": {(shape, shape) for shape in scene.colours},
    }
    for pattern, allowed in true_values.items():
        for found in re.finditer(pattern, text):
            if tuple(filter(None, found.groups())) not in allowed:
                yield found[0]
    for pattern in NEVER_TRUE:
        yield from (found[0] for found in re.finditer(pattern, text))


def main() -> None:
    data, *files = sys.argv[1:]
    scenes = {example.id: Scene.of(example) for example in load_examples(data)[0]}
    for file in files:
        false = [any(false_claims(caption, scenes[scene])) for scene, caption in read_captions(file).items()]
        print(f"{file}: {sum(false)} of {len(false)} captions make a false claim")


if __name__ == "__main__":
    main()
