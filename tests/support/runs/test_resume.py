import json
import resource
import shutil
from pathlib import Path

import pytest
import torch
from helpers import Plain, read_rows, run, same_weights, train, write_data, write_rows

from bench.kills import outcome, run_with_kills
from data import Example
from support.errors import UserError
from support.forks import Batch
from support.runs.held_out import Evaluator
from support.runs.used_images import UsedImages

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="only the CPU's kernels are deterministic")


@pytest.mark.parametrize("count", [1, 2])
def test_a_killed_run_ends_as_an_uninterrupted_one(flags, tmp_path, count, held_out):
    arguments = flags(
        ranks=count, steps=10, save_every=2, eval_data=held_out, eval_every=5, kl_coef=0.1, precision="bf16"
    )
    run_with_kills(arguments, tmp_path / "whole", 0)
    run_with_kills(arguments, tmp_path / "killed", 2)
    assert outcome(tmp_path / "whole") == outcome(tmp_path / "killed")


@pytest.mark.parametrize(
    "method",
    [
        {"lora_rank": 2},
        {"advantage": "learned", "baseline_warmup": 1, "reward": "cider", "forced_tokens": 5, "forced_shrink": 1},
        {"advantage": "greedy", "freeze_vision": True, "precision": "bf16"},
    ],
    ids=["lora", "mixer", "scst"],
)
def test_a_finished_run_says_so_and_takes_more_steps(flags, tmp_path, capsys, method):
    whole = train(flags(**method, steps=4, out=tmp_path / "whole"))
    out = train(flags(**method, steps=2, save_every=1))
    train(flags(**method, steps=2))
    assert "already finished" in capsys.readouterr().out
    train(flags(**method, steps=4, save_every=1))
    assert "Resuming" in capsys.readouterr().out
    assert outcome(out)[0] == outcome(whole)[0]
    assert [row["step"] for row in read_rows(out / "metrics.jsonl")] == [1, 2, 3, 4]
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["step-000003", "step-000004"]
    assert {path.suffix for path in out.glob("checkpoints/**/*.*")} <= {".safetensors", ".json", ".jinja"}
    assert same_weights(out / "checkpoints/step-000004", out / "final")
    assert Plain(out / "checkpoints/step-000003").hf.num_parameters() == Plain(out / "final").hf.num_parameters()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_another_run_is_refused_by_name_and_nothing_is_touched(flags, tmp_path):
    data = write_data(tmp_path / "data", 3)
    out = train(flags(train_data=data))
    before = contents(out)
    with pytest.raises(UserError, match="lr was 0.001 and is now 0.5"):
        train(flags(train_data=data, lr=0.5, steps=3))
    rows = read_rows(data)
    rows[2]["questions"][0]["question"] += "?"
    with pytest.raises(UserError, match="the content of train_data was"):
        train(flags(train_data=write_rows(data, rows), steps=3))
    assert contents(out) == before

    (foreign := tmp_path / "foreign").mkdir()
    (foreign / "metrics.jsonl").write_text("theirs")
    with pytest.raises(UserError, match="holds another run"):
        train(flags(out=foreign))
    assert contents(foreign) == {foreign / "metrics.jsonl": b"theirs"}


def test_fewer_steps_than_a_run_has_taken_are_refused(flags):
    shutil.rmtree(train(flags()) / "final")
    with pytest.raises(UserError, match="setting steps is 1, but .* step 2"):
        train(flags(steps=1))
    assert (train(flags()) / "final").is_dir()


def test_a_run_that_never_started_does_not_claim_its_folder(flags):
    with pytest.raises(UserError, match="setting policy"):
        train(flags(policy="/no/such/model"))
    assert (train(flags()) / "final").is_dir()


def test_a_full_disk_leaves_the_previous_checkpoint_usable(flags, tmp_path):
    out = train(flags(steps=1, keep_checkpoints=1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, limits[1]))  # room for the logs, not for the optimizer
    try:
        with pytest.raises(UserError, match="cannot save .*step-000002.* Earlier checkpoints are intact"):
            train(flags(steps=2, keep_checkpoints=1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-000001"]
    assert outcome(train(flags(steps=2)))[0] == outcome(train(flags(out=tmp_path / "whole")))[0]


def test_a_damaged_or_newer_checkpoint_is_named(flags):
    out = train(flags())
    manifest = Path(out / "checkpoints/step-000002/caprl.json")
    saved = manifest.read_text()
    manifest.write_text(json.dumps(json.loads(saved) | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        train(flags(steps=3))
    manifest.write_text(saved)
    (manifest.parent / "optimizer/rank-0.safetensors").write_bytes(b"junk")
    with pytest.raises(UserError, match="step-000002 is damaged"):
        train(flags(steps=3))
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(UserError, match="no longer has the checkpoint"):
        train(flags(steps=3))


def test_a_changed_policy_reward_file_or_used_image_is_refused_by_name(flags, tiny, tmp_path):
    policy = shutil.copytree(tiny("qwen2_5_vl"), tmp_path / "policy")
    (reward := tmp_path / "mine.py").write_text("def f(examples, captions): return [[0, 1, 2]] * len(examples)")
    options = {"policy": policy, "reward": f"{reward}:f", "train_data": write_data(tmp_path / "data", 2)}
    options["eval_data"] = write_data(tmp_path / "val", 1, "other")
    train(flags(**options, steps=1))
    files = {
        policy / "model.safetensors": "the content of policy was",
        reward: "the content of the reward's files was",
        tmp_path / "data/1.png": "1 images of train_data have changed .* test-1",
        tmp_path / "val/0.png": "1 images of eval_data have changed .* other-0",
    }
    for path, named in files.items():
        original = path.read_bytes()
        path.write_bytes(original + b" ")
        with pytest.raises(UserError, match=named):
            train(flags(**options))
        path.write_bytes(original)
    assert len(read_rows(train(flags(**options)) / "metrics.jsonl")) == 2


def test_a_run_stopped_by_bad_images_is_saved_and_goes_on_once_they_are_mended_or_removed(flags, tmp_path):
    rows = read_rows(data := write_data(tmp_path / "data", 6))
    good = (tmp_path / "data/0.png").read_bytes()
    for index in range(4):
        (tmp_path / f"data/{index}.png").write_bytes(b"broken")
    with pytest.raises(UserError, match="unreadable.*--accept_changes"):
        train(flags(train_data=data, steps=5))
    out = tmp_path / "run"
    stopped = len(read_rows(out / "metrics.jsonl"))
    assert (out / f"checkpoints/step-{stopped:06}").is_dir()

    for index in range(2):
        (tmp_path / f"data/{index}.png").write_bytes(good)
    train(flags(train_data=data, steps=5))
    write_rows(data, rows[:2] + rows[4:])
    with pytest.raises(UserError, match="the content of train_data was.*--accept_changes"):
        train(flags(train_data=data, steps=6))
    train(flags(train_data=data, steps=6, accept_changes=True))
    train(flags(train_data=data, steps=7))
    assert [row["step"] for row in read_rows(out / "metrics.jsonl")] == [*range(1, 8)]
    assert [change["step"] for change in json.loads((out / "run.json").read_text())["accepted_changes"]] == [5]


def test_the_limit_on_unreadable_images_is_a_share_of_those_read(tmp_path):
    examples = [Example(str(index), "") for index in range(1000)]
    images = UsedImages(tmp_path, examples, [])
    images.add_batch(Batch(examples=examples[:450], unreadable=[(example, "") for example in examples[450:500]]))
    with pytest.raises(UserError, match="51 of the 501"):
        images.add_batch(Batch(unreadable=[(examples[500], "")]))


@pytest.mark.parametrize("count", [1, 2])
def test_a_reward_that_raises_on_one_rank_loses_no_step(flags, tmp_path, count):
    (tmp_path / "flaky.py").write_text(
        "import os\ncalls = []\ndef f(examples, captions):\n"
        "    calls.append(1)\n"
        f"    assert len(calls) < 3 or os.environ.get('RANK', '0') != '{count - 1}', 'the service is down'\n"
        "    return [[len(text) for text in group] for group in captions]"
    )
    arguments = flags(reward=f"{tmp_path}/flaky.py:f", steps=3, ranks=count)
    finished = run("train_grpo.py", *arguments)
    assert (finished.returncode, finished.stderr.count("the service is down")) == (1, 1)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000002"]
    assert [row["step"] for row in read_rows(train(arguments) / "metrics.jsonl")] == [1, 2, 3]


def test_an_error_in_the_middle_of_a_steps_updates_saves_nothing(flags, tmp_path, monkeypatch):
    gaps = iter([0.0] * 3)  # the second step's second update finds none left
    monkeypatch.setattr("train_grpo.require_agreement", lambda *_: next(gaps))
    with pytest.raises(StopIteration):
        train(flags(updates_per_rollout=2))
    assert not (tmp_path / "run/checkpoints").exists()


def test_an_evaluation_that_failed_is_made_up_for(flags, held_out, monkeypatch):
    calls = iter([Evaluator.__call__])
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(Evaluator, "__call__", lambda *arguments: next(calls)(*arguments))
        train(flags(eval_data=held_out))
    assert [row["step"] for row in read_rows(train(flags(eval_data=held_out)) / "eval.jsonl")] == [0, 2]
