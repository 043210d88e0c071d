"""What commit 8f7e667 stored opens and continues."""

import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from helpers import Plain, noise_image, read_rows, relative_error, same_weights, train, weights
from write_version_1 import COMMANDS

import curate
import evaluate
import report
from support.errors import UserError
from support.settings import parse_settings


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("version_1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def flags_of(name):
    return COMMANDS[name].split()[1:]


def test_a_run_continues_as_if_it_had_never_stopped():
    def change(out):
        start, trained = weights("policy"), weights(f"{out}/final")
        return torch.cat([(trained[name] - start[name]).flatten() for name in start])

    assert Plain("learned/checkpoints/step-000002").hf.num_parameters() == Plain("policy").hf.num_parameters()
    train([*flags_of("learned"), "--steps=4"])
    train([*flags_of("learned"), "--steps=4", "--out=whole"])
    assert [row["step"] for row in read_rows("learned/metrics.jsonl")] == [1, 2, 3, 4]
    assert relative_error(change("learned"), change("whole")) < 0.01


def test_a_run_that_could_not_be_started_today_continues_with_its_own_settings(capsys):
    assert Plain("lora/final").hf.num_parameters() == Plain("policy").hf.num_parameters()
    train([*flags_of("lora"), "--steps=3"])
    train(["--config=lora/config.yaml", "--steps=4"])
    assert [row["reward_length"] for row in read_rows("lora/metrics.jsonl")] == [1] * 4
    assert [row["step"] for row in read_rows("lora/eval.jsonl")] == [0, 2, 3, 4]
    assert "its held-out figures are too high" in capsys.readouterr().out


def run_job(name):
    if name == "evaluate":
        evaluate.main(parse_settings(evaluate.Settings, "", flags_of(name)))
    else:
        curate.main(name, parse_settings(curate.STAGES[name].settings, "", flags_of(name)[1:]))


def forget_the_last_image(journal):
    path = Path(journal) / "rank-0.jsonl"
    path.write_text("".join(path.read_text().splitlines(True)[:-1]))


@pytest.mark.parametrize("name", ["evaluate", "generate", "filter"])
def test_a_journal_continues_and_from_then_on_notices_a_changed_image(name, capsys):
    journal = "evaluation/.progress" if name == "evaluate" else f".{name}.jsonl.progress"
    before = dict(read_rows(f"{journal}/rank-0.jsonl"))
    forget_the_last_image(journal)
    run_job(name)
    assert "3 of 4 images are already done" in capsys.readouterr().out
    [(key, finding, *_)] = read_rows(f"{journal}/rank-0.jsonl")
    assert before[key].items() <= finding.items()

    noise_image(48, 48).save("data/0.png")
    run_job(name)
    assert [row[0] for row in read_rows(f"{journal}/rank-0.jsonl")] == ["test-0"]


def test_collect_keeps_the_vlms_verdicts():
    verdicts = {key: finding["unsafe"] for key, finding in read_rows(".collect.jsonl.progress/rank-0.jsonl")}
    curate.main("collect", parse_settings(curate.Collect, "", [*flags_of("collect")[1:], "--unsafe_above=0"]))
    dropped = read_rows("collect.dropped.jsonl")
    assert {row["id"]: row["evidence"]["unsafe"] for row in dropped} == verdicts


def test_a_journal_is_not_taken_over_if_its_policy_has_changed_since():
    Path("policy/model.safetensors").touch()
    with pytest.raises(UserError, match="the date of the policy's weights was"):
        run_job("evaluate")


def test_a_lora_runs_final_is_written_again_from_its_checkpoint():
    shutil.rmtree("lora/final")
    train(flags_of("lora"))
    assert Path("lora/final/adapter/adapter_model.safetensors").is_file()
    assert same_weights("lora/final", "lora/checkpoints/step-000002")  # in fp32, merging lost nothing then either


def test_the_report_takes_old_runs(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["report.py", "learned", "lora", "--out", "both.html"])
    report.main()
    assert "lora_rank: 1" in capsys.readouterr().out
