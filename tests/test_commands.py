"""The commands as users type them."""

import math
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest
import torch
from helpers import ROOT, read_rows, run, settings_from, train, write_rows

import train_grpo
from support.errors import UserError

QUESTION = {"question": "Colour?", "options": ["red", "blue"], "answer": "green"}


@pytest.mark.parametrize(
    ("changes", "row", "named"),
    [
        ({}, {"image": "gone.png"}, r"bad.jsonl.*1.*gone.png"),
        ({}, {"image": "bad.jsonl", "questions": [QUESTION]}, r"bad.jsonl.*1.*green"),
        ({"group_sise": 4}, None, "unknown setting group_sise .did you mean group_size"),
        ({"group_size": 1}, None, "setting group_size"),
        ({"policy": "nobody/no-such-model"}, None, "setting policy.*nobody/no-such-model"),
    ],
    ids=["missing image", "wrong answer", "unknown setting", "group of one", "missing model"],
)
def test_bad_input_gets_one_line(flags, tmp_path, changes, row, named):
    if row:  # the data is checked before any model loads
        changes = {"train_data": write_rows(tmp_path / "bad.jsonl", [row]), "scorer": "nobody/no-such-model"}
    finished = run("train_grpo.py", *flags(**changes))
    assert finished.returncode == 1
    assert re.fullmatch(f"error: .*{named}.*\n", finished.stderr)


def test_yaml_as_people_write_it_and_flags_override_it(tmp_path):
    text = "\ufeff# mine\r\nout: o\r\ntrain_data: 010\r\nlr: 1e-6\r\nsteps: 7\r\nfreeze_vision: yes\r\nscorer:\r\n"
    (path := tmp_path / "mine.yaml").write_text(text + "reward: cider\r\ninstruction: '--Describe: 100% {of} it'\r\n")
    settings = settings_from(["--config", str(path), "--steps", "9", "--checkpointing"])
    assert (settings.lr, settings.steps, settings.freeze_vision, settings.checkpointing) == (1e-6, 9, True, True)
    assert (settings.train_data, settings.scorer, settings.instruction) == ("010", "", "--Describe: 100% {of} it")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("stepz: 3", "mine.yaml: unknown setting stepz"),
        ("steps: 2.5", "setting steps"),
        ("steps: 0", "setting steps"),
        ("lr: nan", "setting lr"),
        ("lr: [1, 2]", "setting lr"),
        ("freeze_vision: maybe", "setting freeze_vision"),
        ("advantage: best", "setting advantage"),
        ("lr: 1\nlr: 2", "lr is set twice"),
        ("lr: 1: 2", "mine.yaml is not valid YAML"),
        ("scorer: ''", "setting scorer"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, line, named):
    (path := tmp_path / "mine.yaml").write_text(f"out: o\ntrain_data: d\n{line}\n")
    with pytest.raises(UserError, match=named):
        settings_from(["--config", str(path)])


def test_a_missing_setting_or_config_is_named():
    with pytest.raises(UserError, match="setting train_data is required"):
        settings_from(["--config", "caprl"])
    with pytest.raises(UserError, match="config dmeo .* demo"):
        settings_from(["--config", "dmeo"])


def copy_of_the_code(folder):
    built = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    return shutil.copytree(
        ROOT, folder, ignore=lambda at, names: built(at, names) | ({"runs"} if str(at) == str(ROOT) else set())
    )


def test_the_wheel_holds_only_caprl_and_runs_outside_the_checkout(flags, tmp_path):
    source = copy_of_the_code(tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source], check=True)
    [wheel] = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"caprl", "nano_caprl"}
    subprocess.run(
        [*pip, "install", "--no-deps", "--no-index", "--target", site := tmp_path / "site", wheel], check=True
    )
    for name in ("evaluate", "data", "support"):  # as when Hugging Face's `evaluate` is installed
        (site / name).mkdir()
        (site / name / "__init__.py").write_text("raise ImportError('the wrong package')")

    def caprl(*arguments):
        path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
        finished = run(site / "bin/caprl", *arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path})
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    assert "The model is in" in caprl("train_grpo", "--config", "demo", *flags(reward="mcq", eval_data=""))
    assert "reward" in caprl("report", tmp_path / "run", "--out", "page.html")
    assert "Training curves" in (tmp_path / "page.html").read_text()
    assert "--policy" in caprl("evaluate", "--help")
    assert "--shuffles" in caprl("curate", "filter", "--help")


def recipe(heading):
    section = (ROOT / "docs/forking.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```(?:python|diff)\n(.*?)```", section, re.DOTALL)[0]


def fork_with(diff, tmp_path):
    """A copy of the code with the page's edits. A hunk is `# file`, then lines that start with a space, - or +."""
    fork = copy_of_the_code(tmp_path / "fork")
    for name, hunk in re.findall(r"^# (\S+)\n((?:[-+ ].*\n)+)", diff, re.MULTILINE):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        assert (fork / name).read_text().count(old) == 1
        (fork / name).write_text((fork / name).read_text().replace(old, new))
    return fork


def test_the_recipe_for_a_new_reward(flags, tmp_path):
    (file := tmp_path / "my_rewards.py").write_text(recipe("A new reward"))
    [row] = read_rows(train(flags(reward=f"mcq + 0.1*{file}:ends_properly", steps=1)) / "metrics.jsonl")
    assert row["reward"] == pytest.approx(row["right"] + 0.1 * (1 - row["truncated"]))


def test_the_recipe_for_a_new_estimator(flags, tmp_path):
    finished = run("train_grpo.py", *flags(advantage="median"), cwd=fork_with(recipe("A new estimator"), tmp_path))
    assert finished.returncode == 0, finished.stderr
    captions = read_rows(tmp_path / "run/samples.jsonl")[0]["captions"]
    median = sorted(caption["reward"] for caption in captions)[1]
    assert [c["advantage"] for c in captions] == pytest.approx([c["reward"] - median for c in captions], abs=1e-6)


def test_the_recipe_for_another_model(flags, tiny, tmp_path):
    finished = run("train_grpo.py", *flags(policy=tiny("qwen2_vl")), cwd=fork_with(recipe("Another model"), tmp_path))
    assert (finished.returncode, "slower" in finished.stdout) == (0, False), finished.stderr
    assert max(row["logprob_gap"] for row in read_rows(tmp_path / "run/metrics.jsonl")) < 1e-4


def test_the_recipe_for_gspo(flags, tmp_path):
    source = (fork_with(recipe("GSPO's sequence ratio"), tmp_path) / "train_grpo.py").read_text()
    forked = dict(vars(train_grpo))
    exec(source[source.index("def token_losses") : source.index("def token_weights")], forked)
    mask = torch.tensor([[True, True, False], [True, True, True]])
    logprobs = torch.tensor([[0.3, -0.1, 0], [0.9, 0, 0]], requires_grad=True)
    zeros = torch.zeros(2, 3)
    tokens = train_grpo.Tokens(logprobs, zeros, zeros, 1.0 * mask, mask, zeros.bool(), None)
    losses = forked["token_losses"](tokens, settings_from(flags(kl_coef=0))).total
    assert losses[mask].tolist() == pytest.approx(
        [-math.exp(0.1)] * 2 + [-1.2] * 3
    )  # the second caption is clipped whole
    losses[mask].sum().backward()
    assert logprobs.grad[mask].tolist() == pytest.approx([-math.exp(0.1)] * 2 + [0] * 3)


def test_the_recipe_for_an_entropy_bonus_acts_even_where_no_group_has_an_advantage(flags, tmp_path):
    fork = fork_with(recipe("An entropy bonus"), tmp_path)
    finished = run("train_grpo.py", *flags(reward="none", kl_coef=0, steps=4, lr=1e-2), cwd=fork)
    assert finished.returncode == 0, finished.stderr
    rows = read_rows(tmp_path / "run/metrics.jsonl")
    assert rows[0]["loss"] == pytest.approx(-0.01 * rows[0]["entropy"], rel=1e-3)
    assert rows[-1]["entropy"] > rows[0]["entropy"] + 0.1


def test_a_home_folder_in_yaml(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (path := tmp_path / "mine.yaml").write_text("out: ~/runs/a\ntrain_data: ~/train.jsonl\n")
    settings = settings_from(["--config", str(path)])
    assert (settings.out, settings.train_data) == (f"{tmp_path}/runs/a", f"{tmp_path}/train.jsonl")


def test_help_is_in_sections(capsys):
    with pytest.raises(SystemExit):
        settings_from(["--help"])
    sections = dict(re.findall(r"\n\n([\w ]+):\n((?:  .*\n)*  .*)", capsys.readouterr().out))
    assert "--clip_high" in sections["The loss"]
    assert "--stride" in sections["Older methods"]
