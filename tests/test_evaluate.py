import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import read_rows, train, write_data, write_rows

import evaluate
import reward
from support.errors import UserError
from support.scoring import results


@pytest.fixture
def command(monkeypatch, tmp_path):
    def run(*arguments, out="out"):
        monkeypatch.setattr(
            "sys.argv", ["evaluate.py", "--ranks=1", "--out", str(tmp_path / out), *map(str, arguments)]
        )
        evaluate.command()
        return json.loads((tmp_path / out / "results.json").read_text())

    return run


@pytest.fixture
def reader(monkeypatch, tiny):
    """A scorer that picks the option which the caption names, or else the last. Its open answer is the caption."""

    def choose(_, readings):
        return [
            [next((i for i, o in enumerate(q.options) if o in text.split()), len(q.options) - 1) for q in asked]
            for text, asked in readings
        ]

    monkeypatch.setattr(reward.Scorer, "choose", choose)
    monkeypatch.setattr(reward.Scorer, "write", lambda _, readings: [[text] * len(asked) for text, asked in readings])
    return f"--scorer={tiny('t5')}"


def colour(answer, category=""):
    return {"question": "Colour?", "options": ["red", "blue"], "answer": answer, "category": category}


def test_accuracy_controls_categories_and_what_was_not_scored(command, reader, tmp_path):
    rows = [
        {"id": "1", "image": "1.png", "questions": [colour("red", "x"), colour("blue", "y")]},
        {"id": "2", "image": "2.png", "questions": [colour("red", "x")]},
        {"id": "3", "image": "3.png", "questions": [{"question": "How many?", "answer": "100"}]},
        {"id": "4", "image": "4.png", "questions": [colour("red")]},
        {"id": "5", "image": "5.png"},
    ]
    captions = [
        {"image_id": i, "caption": text} for i, text in {1: "a red car", 2: "a car", 3: "103", 5: "with a"}.items()
    ]
    (tmp_path / "coco.json").write_text(json.dumps(captions))
    found = command(reader, "--data", write_rows(tmp_path / "val.jsonl", rows), "--captions", tmp_path / "coco.json")
    assert (found["accuracy"], found["accuracy_without_caption"], found["questions"]) == (0.5, 0.25, 4)
    assert [found[kind] for kind in ("right", "not_covered", "wrong")] == [1 / 3] * 3
    assert {name: part["accuracy"] for name, part in found["categories"].items()} == {"x": 0.5, "y": 0}
    assert found["not_scored"] == {"images without a caption": 1, "images without a question": 1}
    assert (found["words"], found["bad_endings"]) == (2, 0.25)
    assert "cider" not in found


def test_several_benchmarks_their_mean_and_a_paired_comparison(command, reader, tmp_path, capsys):
    first = write_rows(
        tmp_path / "a.jsonl", [{"id": i, "image": f"a{i}.png", "questions": [colour("red")]} for i in "0123"]
    )
    second = write_rows(
        tmp_path / "InfoVQA.jsonl",
        [{"id": "0", "image": "b.png", "questions": [{"question": "Word?", "answer": "reed"}]}],
    )

    def captions(name, **texts):
        return write_rows(
            tmp_path / name, [{"id": key.replace("_", "/"), "caption": text} for key, text in texts.items()]
        )

    base = captions("base", a_0="red", a_1="blue", a_2="blue", a_3="blue", InfoVQA_0="red")
    assert command(reader, "--data", first, second, "--captions", base, out="base_out")["accuracy"] == (0.25 + 0.75) / 2
    better = captions("better", a_0="red", a_1="red", a_2="red", a_3="blue", InfoVQA_0="red")
    found = command(reader, "--data", first, second, "--captions", better, "--compare", tmp_path / "base_out")
    assert found["benchmarks"]["a"]["compared"] == {"difference": 0.5, "interval": [0, 1], "images": 4}
    assert command(reader, "--data", first, "--data", second, "--captions", better)["accuracy"] == found["accuracy"]
    assert "\nmean " in capsys.readouterr().out
    with pytest.raises(UserError, match="the id '0' is in several benchmarks"):
        command(reader, "--data", first, second, "--captions", captions("bare", **{"0": "red"}), out="bare_out")
    with pytest.raises(UserError, match="holds another run: captions was"):
        command(reader, "--data", first, second, "--captions", base)


def test_the_interval_is_over_images_and_covers_the_truth():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(200):  # an image's five questions are right or wrong together
        _, (low, high) = results.mean_with_interval([[float(right)] * 5 for right in rng.random(60) < 0.6])
        covered += low <= 0.6 <= high
    assert 180 <= covered < 200


def test_captions_are_written_once_resumed_and_scored_again(command, tiny, tmp_path, monkeypatch):
    data = write_data(tmp_path / "data", 5)
    twin = shutil.copy(data, tmp_path / "data/twin.jsonl")
    (tmp_path / "data/4.png").write_bytes(b"broken")
    arguments = "--data", data, twin, "--policy", tiny("qwen2_5_vl"), "--max_new_tokens=6", "--max_image_tokens=16"
    monkeypatch.setattr(evaluate, "IMAGES_PER_BATCH", 2)
    captioned, greedy = [], evaluate.Sampler.greedy

    def interrupted_once(sampler, prompts):
        captioned.append(len(prompts))
        if len(captioned) == 2:
            raise KeyboardInterrupt
        return greedy(sampler, prompts)

    monkeypatch.setattr(evaluate.Sampler, "greedy", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        command(*arguments)
    with (tmp_path / "out/.progress/rank-0.jsonl").open("a") as journal:
        journal.write('["scenes/test-2", {"capt')
    unscored = command(*arguments)
    assert captioned == [2, 2, 2, 0]
    assert "accuracy" not in unscored
    assert unscored["benchmarks"]["twin"]["not_scored"] == {"unreadable images": 1}
    assert len(read_rows(tmp_path / "out/captions.jsonl")) == 8

    scored = command(*arguments, "--scorer", tiny("qwen2"))
    again = command(
        "--data", data, twin, "--captions", tmp_path / "out/captions.jsonl", "--scorer", tiny("qwen2"), out="again"
    )
    assert len(captioned) == 4
    assert (again["accuracy"], again["cider"]) == (scored["accuracy"], scored["cider"])
    with pytest.raises(UserError, match="max_new_tokens was 6"):
        command(*arguments, "--scorer", tiny("qwen2"), "--max_new_tokens=7")


def test_a_trained_policy_is_evaluated_as_it_was_trained(command, flags, tiny, data):
    out = train(flags(eval_data=data, instruction="Say what you see."))
    found = command("--data", data, "--policy", out / "final", "--scorer", tiny("qwen2"), "--precision=fp32")
    last = read_rows(out / "eval.jsonl")[-1]
    assert (found["settings"]["instruction"], found["settings"]["max_new_tokens"]) == ("Say what you see.", 8)
    assert (found["accuracy"], found["interval"], found["words"]) == (last["accuracy"], last["interval"], last["words"])


def test_beam_search_gives_a_coco_results_file(command, tiny, data, tmp_path):
    rows = [{"id": index, "image": str(Path(data).parent / f"{index}.png"), "captions": ["a b"]} for index in range(2)]
    arguments = "--data", write_rows(tmp_path / "val.jsonl", rows), "--policy", tiny("idefics3"), "--max_new_tokens=6"
    for beams in (1, 4):
        assert "cider" in command(*arguments, f"--beams={beams}", out=f"beams{beams}")
    greedy, beam = (json.loads((tmp_path / f"beams{beams}/coco_results.json").read_text()) for beams in (1, 4))
    assert [row["image_id"] for row in beam] == [0, 1]
    assert beam != greedy
