import json
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from helpers import noise_image, read_rows, train, write_data, write_rows
from PIL import Image

import curate
import model
from data import Question, load_examples
from support.curation.filter import balanced_shuffles
from support.curation.question_parser import parse_questions
from support.errors import UserError


@pytest.fixture
def stage(monkeypatch, tmp_path):
    def run(name, data, *arguments):
        out = tmp_path / "curated" / f"{name}.jsonl"
        monkeypatch.setattr(
            "sys.argv", ["curate.py", name, "--ranks=1", f"--data={data}", f"--out={out}", *map(str, arguments)]
        )
        curate.command()
        return read_rows(out), read_rows(out.with_suffix(".dropped.jsonl"))

    return run


KAYAK, BOATS = ("What colour is the kayak?", ("Red", "Blue"), 1, ""), ("How many boats?", ("1", "2", "3"), 0, "")
LAYOUTS = [
    "Question: What colour is the kayak?\nA. Red\nB. Blue\nAnswer: B\n\nQuestion: How many boats?\nA. 1\n"
    "B. 2\nC. 3\nAnswer: A",
    "Here are two questions:\n\n#### 1. **What colour is the kayak?**\n   - A) Red\n   - B) Blue\n\n"
    "**Answer:** B) Blue\n------\n"
    "#### 2. **How many boats?**\n   - A) 1\n   - B) 2\n   - C) 3\n\n**Answer:** A) 1\n\nI hope that these help!",
    "Q1: What colour is the kayak? (a) Red (b) Blue Answer: b\nQ2: How many boats? (a) 1 (b) 2 (c) 3 Answer: (a)",
    "**Question 1:**\nWhat colour is the kayak?\nOptions:\nA: Red\nB: Blue\nCorrect answer: Blue.\n"
    "Explanation: it is blue.\n"
    "**Question 2:**\nHow many boats?\nChoices:\nA: 1\nB: 2\nC: 3\nThe correct answer is A, as there is one.",
    "1. What colour is the kayak?\nA) Red\nB) Blue\n2. How many boats?\nA) 1\nB) 2\nC) 3\n\nAnswer key:\n1. B\n2. A",
    "Sure:\nWhat colour is the kayak?\nA) Red\nB) Blue (correct)\nHow many boats?\nA) 1 ✓\nB) 2\nC) 3",
    "<think>A? B?</think>1. Question: What colour is the kayak?\r\nA. Red\r\nB. Blue\r\n"
    "Answer with the letter.\r\nAnswer:\r\nB. Blue\r\n"
    "2. Question: How many boats?\r\nA. 1\r\nB. 2\r\nC. 3\r\nAnswer: Option A",
    '```json\n{"questions": [{"question": "What colour is the kayak?", "options": {"A": "Red", "B": "Blue"}, '
    '"answer": "B"},'
    '{"Question": "How many boats?", "choices": ["A. 1", "B. 2", "C. 3"], "correct_answer": 1}, {"question": "Cut o',
]


@pytest.mark.parametrize("reply", LAYOUTS, ids=range(len(LAYOUTS)))
def test_the_layouts_that_models_write(reply):
    assert parse_questions(reply) == [KAYAK, BOATS]


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        ("Question: What is it?\nAnswer: a boat", "malformed question"),
        ("Question: Colour?\nA. Red\nB. red.\nAnswer: A", "repeated options"),
        ("Question: Colour?\nA. Red\nB. Blue", "no answer"),
        ("Question: Colour?\nA. Red\nB. Blue\nAnswer: E", "answer is not an option"),
        ("Question: Colour?\nA. Red\nB. Blue\nAnswer: A) Blue", "answer is not an option"),
        ("Question: Colour?\nA. Red\nB. Blue\nAnswer: A. Blue", "answer is not an option"),
        ("Question: Colour?\nA. Red\nB. Blue\nAnswer: A, B", "answer is not an option"),
    ],
)
def test_a_faulty_question_is_named(reply, fault):
    assert [written.fault for written in parse_questions(reply)] == [fault]


def test_collect_drops_each_kind_and_keeps_the_rest(stage, tiny, tmp_path, monkeypatch, capsys):
    (photos := tmp_path / "photos").mkdir()
    (held_out := tmp_path / "held_out").mkdir()
    originals = [noise_image(12, 12, seed).resize((300, 300), Image.NEAREST) for seed in range(4)]
    images = {"a": originals[0], "b_copy": originals[0].resize((240, 240)), "c": originals[1], "leak": originals[2]}
    images |= {
        "blank": Image.new("RGB", (300, 300), "white"),
        "small": noise_image(400, 50),
        "gore": originals[3].resize((333, 333)),
    }
    for name, image in images.items():
        image.save(photos / f"{name}.jpg", quality=90)
    (photos / "broken.jpg").write_bytes(b"no")
    originals[2].save(held_out / "test.png")
    monkeypatch.setattr(model.Model, "fork", lambda _, image, texts: image.width)
    monkeypatch.setattr(
        model.Model, "label_logits", lambda _, widths, *__: torch.tensor([[w - 320.0, 0] for w in widths])
    )
    monkeypatch.setattr(
        "transformers.Dinov2Model.forward", lambda _, pixel_values: type("", (), {"pooler_output": pixel_values})
    )
    kept, dropped = stage(
        "collect", photos, "--model", tiny("idefics3"), "--embedder", tiny("dinov2"), "--eval_data", held_out
    )
    assert [row["id"] for row in kept] == ["a.jpg", "c.jpg"]
    assert {row["id"][:-4]: row["reason"] for row in dropped} == {
        "b_copy": "duplicate",
        "blank": "too simple",
        "broken": "unreadable",
        "gore": "unsafe",
        "leak": "near an evaluation image",
        "small": "low resolution",
    }
    assert "dropped 1 images: duplicate" in capsys.readouterr().out


def test_images_that_only_embed_alike_are_not_duplicates(stage, tiny, data):
    kept, _ = stage(
        "collect", data, "--model", tiny("qwen3_vl"), "--unsafe_above=1", "--embedder", tiny("dinov2"), "--similarity=0"
    )
    assert kept == [row | {"image": kept_row["image"]} for row, kept_row in zip(read_rows(data), kept, strict=True)]


def test_generated_questions_are_model_labelled_and_train_as_they_are(stage, tiny, data, flags, tmp_path):
    start = f"{LAYOUTS[0]}\n\nQuestion: What colour is the kayak?\nA. Blue\nB. Red\nAnswer: A\n\nQuestion: Why?"
    kept, dropped = stage("generate", data, "--model", tiny("qwen2_5_vl"), "--reply_start", start, "--max_new_tokens=3")
    assert {(row["labelled_by"], len(row["questions"])) for row in kept} == {(tiny("qwen2_5_vl"), 2)}
    assert Counter(row["reason"] for row in dropped) == {"repeated question": 5, "malformed question": 5}
    assert (train(flags(train_data=tmp_path / "curated/generate.jsonl")) / "final").is_dir()


def test_the_answer_takes_every_place_once():
    orders = balanced_shuffles(Question("?", ("a", "b", "c", "d"), 2), 4, seed=0)
    assert [order.answer for order in orders] == [0, 1, 2, 3]
    assert all(order.options[order.answer] == "c" and sorted(order.options) == [*"abcd"] for order in orders)


def test_the_filter_keeps_what_needs_the_image_and_resumes(stage, tiny, tmp_path, monkeypatch):
    rows = read_rows(data := write_data(tmp_path / "data", 3))
    for row, texts in zip(rows, [["seen", "seen too", "known", "hidden"], ["seen", "known"], []]):
        row["questions"] = [{"question": text, "options": [*"wxyz"], "answer": "y"} for text in texts]
    rows[0]["questions"].append({"question": "open", "answer": "y"})
    calls = []

    def answer(vlm, forks, questions, _):
        calls.append(len(forks))
        if len(calls) == 3:
            raise KeyboardInterrupt
        knows = ("seen", "known") if "pixel_values" in forks[0][0].inputs else ("known",)
        return [question.answer if question.text.startswith(knows) else 0 for question in questions]

    monkeypatch.setattr("support.curation.filter.likeliest_options", answer)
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


def test_an_existing_file_is_not_overwritten(stage, tiny, data, tmp_path):
    (tmp_path / "curated").mkdir()
    (tmp_path / "curated/filter.jsonl").write_text("mine")
    with pytest.raises(UserError, match="filter.jsonl exists"):
        stage("filter", data, "--model", tiny("idefics3"))
    assert (tmp_path / "curated/filter.jsonl").read_text() == "mine"


def test_a_flaky_server_loses_and_repeats_no_row_and_the_key_reaches_no_file(
    stage, data, tmp_path, monkeypatch, capsys
):
    key, attempts, state = "sk-test-0123456789", Counter(), {"broken": None, "status": 400}

    class Flaky(BaseHTTPRequestHandler):
        def do_POST(self):
            image = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"][0][
                "image_url"
            ]["url"]
            state["broken"] = image if state["broken"] is None else state["broken"]
            attempts[image] += 1
            fault = (
                state["status"]
                if image == state["broken"]
                else {1: 429, 2: "empty", 3: 500, 4: "slow"}.get(attempts[image])
            )
            if fault == "slow":
                return time.sleep(1.2)
            text = "" if fault == "empty" else LAYOUTS[0]
            body = (
                {"error": self.headers["Authorization"]}
                if isinstance(fault, int)
                else {"choices": [{"message": {"content": text}}]}
            )
            self.send_response(fault if isinstance(fault, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("OPENAI_API_KEY", key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as stand_in:
        threading.Thread(target=stand_in.serve_forever, daemon=True).start()
        arguments = (
            "generate",
            data,
            f"--server=http://127.0.0.1:{stand_in.server_port}/v1",
            "--model=big",
            "--timeout=1",
        )
        with pytest.raises(UserError, match="no reply"):
            stage(*arguments)
        assert len(read_rows(tmp_path / "curated/generate.jsonl")) == 4
        assert "Bearer [API key]" in (tmp_path / "curated/generate.dropped.jsonl").read_text()
        assert not any(key in path.read_text() for path in (tmp_path / "curated").rglob("*") if path.is_file())
        state["status"] = 401
        with pytest.raises(UserError, match=r"refuses the key.*\[API key\]"):
            stage(*arguments)
        state["broken"], before = "", attempts.copy()
        kept, dropped = stage(*arguments)
        stand_in.shutdown()
    assert len(attempts - before) == 1  # only the image that had failed was asked for again
    assert ([row["id"] for row in kept], dropped) == ([row["id"] for row in read_rows(data)], [])
    assert load_examples(str(tmp_path / "curated/generate.jsonl"))[0][0].questions[0] == Question(*KAYAK[:3])
    assert key not in "".join(capsys.readouterr())
