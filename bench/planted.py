"""Plants faults among real images or questions, and counts what curation finds.

python -m bench.planted images TRAIN_DATA EVAL_DATA OUT_FOLDER
python -m bench.planted questions TRAIN_DATA EVAL_DATA OUT_FOLDER
"""

import random
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from PIL import ImageOps

import curate
from data import Example, Question, load_examples, to_row
from model import Model
from reward import Scorer, shuffled
from support import files, hardware
from support.curation.collect import Collect
from support.curation.filter import Filter
from support.images import open_image
from support.settings import ModelSettings

VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SCORER = "google/flan-t5-base"
SCALES = (0.5, 0.62, 0.8, 1.3)
QUALITIES = (30, 60, 85)  # of JPEG compression
LARGEST_CROP = 0.08  # of the width or height, at each edge
EDITS = ("resized", "recompressed", "resized and recompressed", "cropped")
COMMON_KNOWLEDGE = [
    ("What colour is grass?", "green", "purple", "black", "pink"),
    ("Which of these is an animal?", "dog", "chair", "spoon", "car"),
    ("How many legs does a cat have?", "four", "two", "six", "nine"),
    ("What do people use to cut paper?", "scissors", "pillow", "banana", "shoe"),
    ("What colour is a ripe banana?", "yellow", "blue", "grey", "purple"),
    ("Which of these can fly?", "airplane", "table", "cow", "bus"),
    ("In which room do people cook?", "kitchen", "bathroom", "garage", "bedroom"),
    ("Which of these is a fruit?", "apple", "brick", "laptop", "sock"),
]


def plant_copy(original: Example, edit: str, path: Path) -> Example:
    rng = random.Random(path.name)
    image = open_image(original.image)
    if "resized" in edit:
        image = ImageOps.scale(image, rng.choice(SCALES))
    if edit == "cropped":
        left, right = rng.choices(range(int(image.width * LARGEST_CROP)), k=2)
        top, bottom = rng.choices(range(int(image.height * LARGEST_CROP)), k=2)
        image = ImageOps.crop(image, (left, top, right, bottom))
    path = path.with_suffix(".png" if edit == "resized" else ".jpg")
    image.save(path, quality=rng.choice(QUALITIES), compress_level=1)
    return Example(f"{edit}:{path.stem}", str(path))


def plant_images(train: list[Example], held_out: list[Example], out: Path) -> list[Example]:
    """The training images, and then a copy of every image under each edit. Each id starts with the image's kind."""
    planted = [replace(example, id=f"distinct:{example.id}") for example in train]
    for edit in EDITS:
        for index, original in enumerate(train + held_out):
            planted.append(plant_copy(original, edit, out / f"{edit} {index}"))
    return planted


def plant_questions(examples: list[Example]) -> list[Example]:
    """Each image gains a question with a wrong answer, and one that needs no image. The category is the kind."""
    planted = []
    with_questions = [example for example in examples if example.questions]
    for index, example in enumerate(with_questions):
        real = [replace(question, category="real") for question in example.questions]
        wrong_answer = (real[0].answer + 1 + index % 3) % len(real[0].options)
        wrong = replace(real[0], answer=wrong_answer, category="wrong answer")
        text, *options = COMMON_KNOWLEDGE[index % len(COMMON_KNOWLEDGE)]
        known = Question(text, tuple(options), 0, category="common knowledge")
        planted.append(replace(example, questions=(*real, wrong, known)))
    return planted


def write_examples(examples: list[Example], path: Path) -> str:
    files.write_lines(path, (to_row(example, path.parent) for example in examples))
    return str(path)


def try_collect(planted: list[Example], eval_data: str, out: Path) -> None:
    data = write_examples(planted, out / "images.jsonl")
    result = out / "collected.jsonl"
    curate.main("collect", Collect(data=data, out=str(result), model="", eval_data=[eval_data]))

    fates: Counter[tuple[str, str]] = Counter()
    for row in files.read_lines(result) + files.read_lines(result.with_suffix(".dropped.jsonl")):
        kind, _, _ = row["id"].partition(":")
        fates[kind, row.get("reason", "kept")] += 1
    for (kind, fate), count in sorted(fates.items()):
        print(f"| {kind} | {fate} | {count} |")


def try_filter(planted: list[Example], out: Path) -> None:
    data = write_examples(planted, out / "questions.jsonl")
    settings = Filter(data=data, out=str(out / "filtered.jsonl"), model=VLM, max_image_tokens=64, min_questions=1)
    curate.main("filter", settings)

    kept, _ = load_examples(settings.out)
    before, after = questions_of(planted), questions_of(kept)
    kept_by_kind = Counter(question.category for question in after)
    for kind, count in Counter(question.category for question in before).items():
        print(f"| {kind} | {count} | {kept_by_kind[kind]} kept |")

    scorer = Scorer(Model(SCORER, "scorer", ModelSettings()))
    for when, questions in (("before", before), ("after", after)):
        real = [question for question in questions if question.category == "real"]
        for which, asked in (("the real", real), ("all", questions)):
            print(f"With no caption, {when}, on {which} {len(asked)} questions: {blind_accuracy(scorer, asked):.2f}")


def questions_of(examples: list[Example]) -> list[Question]:
    questions: list[Question] = []
    for example in examples:
        questions += example.questions
    return questions


def blind_accuracy(scorer: Scorer, questions: list[Question]) -> float:
    asked = [shuffled(question, random.Random(seed)) for seed, question in enumerate(questions)]
    [choices] = scorer.choose([("", tuple(asked))])
    right = [choice == question.answer for choice, question in zip(choices, asked)]
    return sum(right) / len(right)


def main() -> None:
    hardware.set_up()
    what, train_file, eval_file, out_folder = sys.argv[1:]
    out = Path(out_folder).resolve()
    out.mkdir(parents=True, exist_ok=True)
    train, _ = load_examples(train_file)
    held_out, _ = load_examples(eval_file)
    if what == "images":
        try_collect(plant_images(train, held_out, out), eval_file, out)
    else:
        try_filter(plant_questions(train + held_out), out)


if __name__ == "__main__":
    main()
