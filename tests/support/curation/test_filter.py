from collections import Counter

import pytest
from helpers import noise_image, read_rows, write_data, write_rows

from data import Question
from support.curation.filter import balanced_shuffles
from support.errors import UserError


def test_the_answer_takes_every_place_once():
    orders = balanced_shuffles(Question("?", ("a", "b", "c", "d"), 2), 4, seed=0)
    assert [order.answer for order in orders] == [0, 1, 2, 3]
    assert all(order.options[order.answer] == "c" and sorted(order.options) == [*"abcd"] for order in orders)


def test_the_filter_keeps_what_needs_the_image_and_resumes(stage, tiny, tmp_path, monkeypatch):
    data = write_data(tmp_path / "data", 3)
    rows = read_rows(data)
    for row, texts in zip(rows, [["seen", "seen too", "known", "hidden"], ["seen", "known"], []]):
        row["questions"] = [{"question": text, "options": [*"wxyz"], "answer": "y"} for text in texts]
    rows[0]["questions"].append({"question": "open", "answer": "y"})
    calls = []

    def answer(vlm, forks, questions):
        calls.append(len(forks))
        if len(calls) == 3:
            raise KeyboardInterrupt
        knows = ("seen", "known") if "pixel_values" in forks[0][0].inputs else ("known",)
        choices = [question.answer if question.text.startswith(knows) else 0 for question in questions]
        return [[float(option == choice) for option in range(4)] for choice in choices]

    monkeypatch.setattr("support.curation.filter.option_probabilities", answer)
    monkeypatch.setattr("support.curation.stage.IMAGES_PER_BATCH", 1)
    arguments = "filter", write_rows(data, rows), "--model", tiny("idefics3")
    with pytest.raises(KeyboardInterrupt):
        stage(*arguments)
    kept, dropped = stage(*arguments)
    assert [[question["question"] for question in row["questions"]] for row in kept] == [["seen", "seen too"]]
    reasons = {"answered without the image": 2, "missed with the image": 1, "open question": 1, "too few questions": 2}
    assert Counter(row["reason"] for row in dropped) == reasons
    assert len(stage(*arguments, "--min_questions=1")[0]) == 2
    assert len(calls) == 5
    with pytest.raises(UserError, match="shuffles was 4"):
        stage(*arguments, "--shuffles=2")


def test_an_image_that_the_processor_refuses_is_dropped_alone(stage, tiny, tmp_path):
    data = write_data(tmp_path / "data", 3)
    noise_image(900, 2).save(tmp_path / "data/1.png")
    lenient = "--min_with_image=0", "--max_without_image=1", "--max_image_tokens=16"
    kept, dropped = stage("filter", data, "--model", tiny("qwen2_5_vl"), *lenient)
    assert [row["id"] for row in kept] == ["test-0", "test-2"]
    assert [(row["id"], row["reason"]) for row in dropped] == [("test-1", "unreadable")]


def test_options_that_refer_to_others_keep_their_order():
    question = Question("?", ("red", "blue", "Both A and B", "green"), 2)
    assert balanced_shuffles(question, 4, seed=0) == [question] * 4
