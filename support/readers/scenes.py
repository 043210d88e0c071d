"""The demo's data: drawn scenes of two coloured shapes and a word, with questions and reference captions."""

import json
import math
import os
import random
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from support.errors import UserError

SPLITS = {"train": 512, "val": 64, "quick": 32}  # the last two are both held out
SIZE = 384
COLOURS = {
    "red": "#e02020",
    "blue": "#2040e0",
    "green": "#10a030",
    "yellow": "#ffe000",
    "purple": "#8020c0",
    "orange": "#ff8000",
}
BACKGROUNDS = {"white": "#ffffff", "black": "#000000", "gray": "#909090", "pink": "#ffc0d8"}
SHAPES = ["circle", "square", "triangle", "star"]
WORDS = ["CAT", "DOG", "SUN", "TREE", "FISH", "BOOK", "RAIN", "MILK", "DOOR", "BIRD", "SHIP", "CAKE"]
CORNERS = {"circle": 90, "square": 4, "triangle": 3, "star": 10}
FACTS = [  # a statement, its question, and the possible answers
    ("The car is {}.", "What color is the car?", list(COLOURS)),
    ("The sign says {}.", "What does the sign say?", WORDS),
    ("A child has drawn a {}.", "What has the child drawn?", SHAPES),
]


def scene_file(split: str) -> Path:
    """The JSONL file of a split, drawn at first use."""
    if split not in SPLITS:
        raise UserError(f"scenes:{split} does not exist; there are scenes:train, scenes:val and scenes:quick")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nano-caprl"
    folder = cache / f"scenes-1-{split}"  # the number changes whenever the drawing does
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=cache))
        write_scenes(draft, SPLITS[split], split)
        try:
            draft.rename(folder)
        except OSError:  # another rank was first
            shutil.rmtree(draft)
    return folder / "scenes.jsonl"


def write_scenes(folder: Path, count: int, name: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for index in range(count):
        image, row = draw_scene(random.Random(f"{name} {index}"))
        image.save(folder / f"{index}.png", compress_level=1)
        lines.append(json.dumps({"id": f"{name}-{index}", "image": f"{index}.png", **row}) + "\n")
    (folder / "scenes.jsonl").write_text("".join(lines), encoding="utf-8")
    return folder / "scenes.jsonl"


def draw_scene(rng: random.Random) -> tuple[Image.Image, dict[str, Any]]:
    """The image, and the questions and captions of its row."""
    background = rng.choice(list(BACKGROUNDS))
    word = rng.choice(WORDS)
    shapes = rng.sample(SHAPES, 2)
    colours = rng.sample(list(COLOURS), 2)

    image = Image.new("RGB", (SIZE, SIZE), BACKGROUNDS[background])
    pen = ImageDraw.Draw(image)
    for shape, colour, x in zip(shapes, colours, (100, 284)):
        centre = x + rng.randint(-15, 15), 140 + rng.randint(-35, 35)
        radius = rng.randint(58, 78)
        pen.polygon(outline(shape, centre, radius), COLOURS[colour])
    ink = "white" if background == "black" else "black"
    word_centre = SIZE // 2 + rng.randint(-60, 60), 315
    pen.text(word_centre, word, ink, ImageFont.load_default(56), anchor="mm")

    asked = rng.randrange(2)
    questions = [
        _question(rng, f"What color is the {shapes[0]}?", colours[0], COLOURS),
        _question(rng, f"What color is the {shapes[1]}?", colours[1], COLOURS),
        _question(rng, f"What shape is {colours[asked]}?", shapes[asked], SHAPES),
        _question(rng, "What word is written?", word, WORDS),
        _question(rng, "What color is the background?", background, BACKGROUNDS),
    ]
    left, right = map(_noun_phrase, colours, shapes)
    captions = [
        f"{left.capitalize()} and {right} above the word {word} on a {background} background.",
        f"The word {word} below {left} and {right}, on a {background} background.",
        f"A {background} background with {left}, {right} and the word {word}.",
    ]
    return image, {"questions": questions, "captions": captions}


def _question(rng: random.Random, text: str, answer: str, pool: Iterable[str]) -> dict[str, Any]:
    others = [other for other in pool if other != answer]
    distractors = rng.sample(others, 3)
    options = rng.sample([answer, *distractors], 4)
    return {"question": text, "options": options, "answer": "ABCD"[options.index(answer)]}


def _noun_phrase(colour: str, shape: str) -> str:
    article = "an" if colour == "orange" else "a"
    return f"{article} {colour} {shape}"


def stated_facts(count: int) -> list[tuple[str, str, tuple[str, ...], int]]:
    """A caption that states the answer, a question, its four options and the answer's index, which takes each turn."""
    rng = random.Random(0)
    facts = []
    for index in range(count):
        statement, question, pool = rng.choice(FACTS)
        options = tuple(rng.sample(pool, 4))
        answer = index % 4
        caption = "A street on a sunny day. " + statement.format(options[answer])
        facts.append((caption, question, options, answer))
    return facts


def true_and_false(row: dict[str, Any]) -> list[str]:
    """Statements about a scene: a true one, its false twin, another true one, and so on."""
    *_, word, background = row["questions"]
    statements = []
    for question, form in [(word, "The image has the word {} in it."), (background, "The background is {}.")]:
        answer = "ABCD".index(question["answer"])
        for wrong in (answer - 1, answer - 2):
            statements += [form.format(question["options"][answer]), form.format(question["options"][wrong])]
    return statements


def outline(shape: str, centre: tuple[int, int], radius: int) -> list[tuple[float, float]]:
    corners = CORNERS[shape]
    turn = 0.5 if shape == "square" else 0  # so that it stands on a side
    points = []
    for corner in range(corners):
        angle = 2 * math.pi * (corner + turn) / corners
        is_inner = shape == "star" and corner % 2 == 1
        reach = radius * 0.42 if is_inner else radius
        x = centre[0] + reach * math.sin(angle)
        y = centre[1] - reach * math.cos(angle)
        points.append((x, y))
    return points
