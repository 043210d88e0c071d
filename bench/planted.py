"""Plants faults among real photographs and their questions, and counts what curation finds.

python -m bench.planted TRAIN_FILE EVAL_FILE OUT_FOLDER
"""

import random
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from PIL import Image

import curate
from data import Example, Question, load_examples, to_row
from model import Model
from reward import Scorer, shuffled
from support import files, hardware
from support.curation.collect import Collect
from support.curation.filter import Filter
from support.images import open_image
from support.settings import ModelSettings

VLM, SCORER = "HuggingFaceTB/SmolVLM-256M-Instruct", "google/flan-t5-base"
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


def plant_images(train: list[Example], held_out: list[Example], eval_file: str, out: Path) -> None:
    planted = [replace(example, id=f"photograph:{example.id}") for example in train]
    copies = [("evaluation copy", e) for e in held_out] + [("duplicate", e) for e in train[:10]]
    for index, (kind, example) in enumerate(copies):
        image, scale = open_image(example.image), (0.62, 0.8, 1.3)[index % 3]
        image = image.resize((int(image.width * scale), int(image.height * scale)))
        image.save(out / f"{index}.jpg", quality=(30, 60)[index % 2])
        planted.append(Example(f"{kind}:{index}", str(out / f"{index}.jpg")))
    Image.new("RGB", (640, 480), "white").save(out / "blank.jpg")
    planted.append(Example("blank:0", str(out / "blank.jpg")))
    files.write_lines(out / "images.jsonl", (to_row(example, out) for example in planted))
    paths = {"data": str(out / "images.jsonl"), "out": str(out / "collected.jsonl")}
    curate.main("collect", Collect(**paths, model=VLM, max_image_tokens=64, eval_data=[eval_file]))  # type: ignore[arg-type]
    rows = files.read_lines(out / "collected.jsonl") + files.read_lines(out / "collected.dropped.jsonl")
    for (kind, fate), count in Counter((row["id"].split(":")[0], row.get("reason", "kept")) for row in rows).items():
        print(f"| {kind} | {fate} | {count} |")


def plant_questions(examples: list[Example], out: Path) -> None:
    planted = []
    for index, example in enumerate(example for example in examples if example.questions):
        first, (text, *options) = example.questions[0], COMMON_KNOWLEDGE[index % len(COMMON_KNOWLEDGE)]
        wrong = replace(first, answer=(first.answer + 1 + index % 3) % len(first.options), category="wrong answer")
        known = Question(text, tuple(options), 0, category="common knowledge")
        real = [replace(question, category="real") for question in example.questions]
        planted.append(replace(example, questions=(*real, wrong, known)))
    files.write_lines(out / "questions.jsonl", (to_row(example, out) for example in planted))
    paths = {"data": str(out / "questions.jsonl"), "out": str(out / "filtered.jsonl")}
    curate.main("filter", Filter(**paths, model=VLM, max_image_tokens=64, min_questions=1))  # type: ignore[arg-type]

    scorer, kept = Scorer(Model(SCORER, "scorer", ModelSettings())), load_examples(paths["out"])[0]
    before, after = ([question for example in part for question in example.questions] for part in (planted, kept))
    for kind, count in Counter(question.category for question in before).items():
        print(f"| {kind} | {count} | {sum(question.category == kind for question in after)} kept |")
    for name, questions in (("before", before), ("after", after)):
        for kinds in (("real",), ("real", "wrong answer", "common knowledge")):
            asked = [shuffled(q, random.Random(i)) for i, q in enumerate(questions) if q.category in kinds]
            [choices] = scorer.choose([("", tuple(asked))])
            accuracy = sum(choice == question.answer for choice, question in zip(choices, asked)) / len(asked)
            print(f"With no caption, {name}, on {' + '.join(kinds)}: {accuracy:.2f} of {len(asked)}")


def main() -> None:
    hardware.set_up()
    train_file, eval_file, out = sys.argv[1], sys.argv[2], Path(sys.argv[3]).resolve()
    out.mkdir(parents=True, exist_ok=True)
    train, held_out = load_examples(train_file)[0], load_examples(eval_file)[0]
    plant_images(train, held_out, eval_file, out)
    plant_questions(train + held_out, out)


if __name__ == "__main__":
    main()
