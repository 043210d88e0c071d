import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import load, noise_image, read_rows, train, weights, write_data, write_rows
from safetensors.torch import save_file

import evaluate
import reward
from data import load_examples
from support.errors import UserError
from support.scoring import answers, results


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
    monkeypatch.setattr(answers, "write_replies", lambda _, readings: [[text] * len(asked) for text, asked in readings])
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
    assert found["wrong_without_caption"] == 0  # this scorer passes
    # Images 1, 2 and 3 get the captions of 3, 5 and 1, which answer only what a guess does.
    assert (found["accuracy_with_other_caption"], found["gain_over_other_caption"]) == (0.25, 0.25)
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
    assert sum(captioned) == 6
    assert (again["accuracy"], again["cider"]) == (scored["accuracy"], scored["cider"])
    with pytest.raises(UserError, match="max_new_tokens was 6"):
        command(*arguments, "--scorer", tiny("qwen2"), "--max_new_tokens=7")


def test_a_trained_policy_is_evaluated_as_it_was_trained(command, flags, tiny, held_out):
    out = train(flags(eval_data=held_out, instruction="Say what you see."))
    found = command("--data", held_out, "--policy", out / "final", "--scorer", tiny("qwen2"), "--precision=fp32")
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


def test_another_images_caption_scores_as_well_as_a_list_of_likely_things_and_worse_than_a_true_one(
    command, reader, tmp_path
):
    colours = ["red", "red", "blue", "blue"]
    rows = [{"id": i, "image": f"{i}.png", "questions": [colour(answer)]} for i, answer in enumerate(colours)]
    data = write_rows(tmp_path / "val.jsonl", rows)
    for name, texts, expected in [("true", colours, (1, 0)), ("likely", ["red"] * 4, (0.5, 0.5))]:
        captions = write_rows(tmp_path / name, [{"id": i, "caption": text} for i, text in enumerate(texts)])
        found = command(reader, "--data", data, "--captions", captions, out=f"{name}_out")
        assert (found["accuracy"], found["accuracy_with_other_caption"]) == expected


@pytest.fixture
def captioned(monkeypatch):
    """The ids of the images that the policy has been shown."""
    ids, write = [], evaluate.write_captions
    monkeypatch.setattr(
        evaluate,
        "write_captions",
        lambda sampler, examples, *rest: ids.extend(e.id for e in examples) or write(sampler, examples, *rest),
    )
    return ids


def test_a_rerun_captions_only_what_is_new_changed_or_failed(command, tiny, tmp_path, captioned):
    rows = read_rows(data := write_data(tmp_path / "data", 6))
    late = (tmp_path / "data/3.png").read_bytes()
    (tmp_path / "data/3.png").write_bytes(b"not here yet")
    arguments = (
        "--data",
        write_rows(data, rows[:5]),
        "--policy",
        tiny("idefics3"),
        "--max_new_tokens=6",
        "--precision=fp32",
    )
    command(*arguments)

    noise_image(90, 90).save(tmp_path / "data/0.png")
    noise_image(90, 90, seed=1).save(tmp_path / "data/elsewhere.png")
    rows[1]["image"] = "elsewhere.png"
    rows[2]["image"] = shutil.copy(tmp_path / "data/2.png", tmp_path / "data/same bytes.png").name
    (tmp_path / "data/3.png").write_bytes(late)
    rows[4]["questions"] = rows[4]["questions"][:1]
    write_rows(data, rows)
    captioned.clear()
    command(*arguments)
    assert captioned == ["test-0", "test-1", "test-3", "test-5"]
    command(*arguments, out="fresh")
    assert read_rows(tmp_path / "out/captions.jsonl") == read_rows(tmp_path / "fresh/captions.jsonl")


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_a_policy_whose_weights_changed_is_refused_and_one_that_was_only_touched_is_not(
    command, tiny, data, tmp_path, file
):
    policy = shutil.copytree(tiny("idefics3"), tmp_path / "policy")
    tensors = weights(policy)
    (policy / "model.safetensors").unlink()
    save = save_file if file.endswith("safetensors") else torch.save
    arguments = "--data", data, "--policy", policy, "--max_new_tokens=2"
    for _ in range(2):
        save(tensors, policy / file)
        command(*arguments)
    tensors["lm_head.weight"][0, 0] += 1
    save(tensors, policy / file)
    with pytest.raises(UserError, match="the content of policy was"):
        command(*arguments)
    assert command(*arguments, "--accept_changes")["images"] == 5


def test_a_scorer_without_questions_is_refused_before_captioning(command, tiny, data, tmp_path, captioned):
    rows = [{"image": str(Path(data).parent / "0.png"), "qa_pairs": [["Colour?", "red"]]}]
    with pytest.raises(UserError, match="setting scorer .* no questions.* qa_pairs.*--fields"):
        command(
            "--data", write_rows(tmp_path / "val.jsonl", rows), "--policy", tiny("idefics3"), "--scorer", tiny("t5")
        )
    assert captioned == []


def test_scoring_nothing_is_an_error(command, tiny, tmp_path):
    (tmp_path / "a.png").write_bytes(b"broken")
    with pytest.raises(UserError, match="nothing was scored"):
        command("--data", write_rows(tmp_path / "val.jsonl", [{"image": "a.png"}]), "--policy", tiny("idefics3"))


def test_a_comparison_names_what_else_differs_and_a_weak_scorer_is_said_to_be(command, tiny, data, tmp_path, capsys):
    arguments = "--data", data, "--policy", tiny("idefics3")
    first = command(*arguments, "--scorer", tiny("t5"), "--max_new_tokens=2", out="first")
    assert "captions that state the answer" in first["warnings"][0]
    command(*arguments, "--scorer", tiny("qwen2"), "--max_new_tokens=3", "--compare", tmp_path / "first")
    output = capsys.readouterr().out
    [line] = [line for line in output.splitlines() if "minus the other run's" in line]
    assert "scorer was" in line
    assert "max_new_tokens was 2 and is now 3" in line
    assert first["warnings"][0] in output


def test_cider_needs_two_images_and_says_when_words_cannot_be_split(command, tmp_path, capsys):
    def figures(name, references):
        rows = [{"id": i, "image": f"{i}.png", "captions": [text]} for i, text in enumerate(references)]
        captions = write_rows(tmp_path / name, [{"id": i, "caption": text} for i, text in enumerate(references)])
        return command(
            "--data", write_rows(tmp_path / f"{name}.jsonl", rows), "--captions", captions, out=f"{name}_out"
        )

    assert "cider" not in figures("one", ["a red car on a road"])
    assert "needs more than one" in capsys.readouterr().out
    assert "no spaces" in figures("chinese", ["一辆红色的汽车", "一只猫在睡觉"])["notes"][0]
    assert "notes" not in figures("english", ["a red car on a road", "a cat that sleeps"])


def test_a_bad_row_is_named_in_the_results(command, reader, tmp_path):
    rows = [
        {"id": i, "image": f"{i}.png", "questions": [colour(answer)]} for i, answer in enumerate(["red", "red", "pink"])
    ]
    captions = write_rows(tmp_path / "captions.jsonl", [{"id": i, "caption": "red"} for i in range(3)])
    found = command(reader, "--data", write_rows(tmp_path / "val.jsonl", rows), "--captions", captions)
    assert found["questions"] == 2
    assert [count for reason, count in found["not_scored"].items() if "pink" in reason] == [1]


def test_captions_are_a_data_file_here_and_in_datasets(command, tiny, tmp_path, flags):
    import datasets

    (tmp_path / "photos").mkdir()
    for index in range(3):
        noise_image(60, 60, index).save(tmp_path / f"photos/{index}.png")
    command("--data", tmp_path / "photos", "--policy", tiny("idefics3"), "--max_new_tokens=6")
    written = str(tmp_path / "out/captions.jsonl")
    examples, left_out = load_examples(written)
    assert [Path(example.image).resolve() for example in examples] == sorted((tmp_path / "photos").iterdir())
    assert ([example.captions for example in examples], left_out) == (
        [(row["caption"],) for row in read_rows(written)],
        {},
    )
    assert datasets.Dataset.from_json(written, cache_dir=tmp_path / "cache").to_list() == read_rows(written)


def test_a_temperature_samples_captions_that_depend_on_the_seed_alone(command, tiny, data, tmp_path, monkeypatch):
    def captions(out, *flags):
        command("--data", data, "--policy", tiny("idefics3"), "--max_new_tokens=6", "--precision=fp32", *flags, out=out)
        return [row["caption"] for row in read_rows(tmp_path / out / "captions.jsonl")]

    sampled = captions("hot", "--temperature=1")
    assert (
        len({*sampled, *captions("seed", "--temperature=1", "--seed=1"), *captions("cool", "--temperature=0.3")}) > 12
    )
    monkeypatch.setattr(evaluate, "IMAGES_PER_BATCH", 2)
    assert captions("again", "--temperature=1") == sampled != captions("greedy")


def test_captioning_keeps_no_caption_in_memory(command, tiny, tmp_path, monkeypatch):
    (tmp_path / "photos").mkdir()
    for index in range(100):
        (tmp_path / f"photos/{index}.png").write_bytes(b"never opened")
    policy = load(tiny("idefics3"))
    monkeypatch.setattr(evaluate, "Model", lambda *_: policy)
    monkeypatch.setattr(
        evaluate, "write_captions", lambda _, examples, *__: ({"id": e.id, "caption": "x" * 100_000} for e in examples)
    )
    tracemalloc.start()
    for _ in range(2):  # and when it resumes
        assert command("--data", tmp_path / "photos", "--policy", tiny("idefics3"))["images"] == 100
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 100_000 / 2
