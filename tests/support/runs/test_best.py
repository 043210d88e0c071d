import json
import shutil

import pytest
from helpers import read_rows, same_weights, train

from support import files
from support.runs.held_out import Evaluator


@pytest.fixture
def run_with(flags, held_out, monkeypatch):
    """Trains with these held-out accuracies, one a step. When they run out, it ends as if killed."""
    evaluate = Evaluator.__call__

    def run(accuracies, **changes):
        def scripted(evaluator, examples):
            if not accuracies:
                raise KeyboardInterrupt
            figures, records = evaluate(evaluator, examples[:2])
            return figures | {"accuracy": accuracies.pop(0)}, records

        monkeypatch.setattr(Evaluator, "__call__", scripted)
        return train(flags(**{"eval_data": held_out, "eval_every": 1, "save_every": 2, "steps": 4} | changes))

    return run


def best_step(out):
    step = json.loads((out / "best/caprl.json").read_text())["step"]
    assert step == max(read_rows(out / "eval.jsonl"), key=lambda row: row["accuracy"])["step"]
    return step


def test_best_outlives_its_checkpoint(run_with, tmp_path):
    out = run_with([0.1, 0.2, 0.9, 0.9, 0.3], keep_checkpoints=1)
    assert best_step(out) == 2
    assert same_weights(out / "best", run_with([0] * 3, steps=2, out=tmp_path / "short") / "final")
    assert [path.name for path in out.glob(".best*")] == []


def test_a_best_that_a_resume_forgets_gives_way_to_the_one_before(run_with, tmp_path):
    out = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        run_with([0.1, 0.5, 0.2, 0.9])
    assert best_step(out) == 3
    run_with([0.3, 0.3])  # as on a GPU, the steps after the checkpoint come out otherwise
    assert best_step(out) == 1
    assert same_weights(out / "best", run_with([0] * 2, steps=1, out=tmp_path / "short") / "final")


def test_a_kill_between_the_two_renames_loses_nothing(run_with, tmp_path, monkeypatch):
    publish = files.publish_folder

    def killed(draft, path):
        if path.name == "best" and json.loads((draft / "caprl.json").read_text())["step"] == 3:
            raise KeyboardInterrupt
        publish(draft, path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "publish_folder", killed)
        run_with([0.1, 0.5, 0.2, 0.9])
    assert best_step(run_with([0.3, 0.3])) == 1


def test_the_users_own_folder_of_that_name_is_set_aside(run_with):
    out = run_with([0.1, 0.2], steps=1)
    shutil.rmtree(out / "best")
    shutil.copytree(out / "final", out / "best")
    run_with([0.9], steps=2)
    assert best_step(out) == 2
    assert same_weights(out / "best.before", out / "checkpoints/step-000001")
