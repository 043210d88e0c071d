import json
import re
from html.parser import HTMLParser
from importlib import metadata

import pytest
import yaml
from helpers import ROOT, read_rows, run, train, write_data, write_rows

from support.runs import arms, collapse, curves, report, run_logs

HOSTILE = '<script>alert("x")</script><img src=x onerror=alert(1)> & $\\bad{$'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


def test_the_report_is_one_file_in_which_text_stays_text(flags, tmp_path, monkeypatch):
    rows = read_rows(data := write_data(tmp_path / "data", 4))
    for row in rows:
        row["id"] += HOSTILE
        row["questions"] = [{"question": f"Q{HOSTILE}", "options": [f"A{HOSTILE}", f"B{HOSTILE}"], "answer": "A"}]
    monkeypatch.setattr("support.prompts.Prompter.decode", lambda _, tokens: f"C{HOSTILE}{tokens}")
    steps, write = [], report.write
    monkeypatch.setattr(report, "write", lambda runs, path: steps.append(len(runs[0].metrics)) or write(runs, path))
    held_out = write_rows(tmp_path / "data/val.jsonl", rows[2:])
    out = train(
        flags(train_data=write_rows(data, rows[:2]), eval_data=held_out, instruction=HOSTILE, steps=3, eval_every=2)
    )
    assert steps == [0, 1, 2, 3]
    page = Page((out / "report.html").read_text())
    assert (
        page.text.count(f"C{HOSTILE}") == page.text.count(f"Q{HOSTILE}") == 2 * 2 + 3
    )  # before and after, and a group
    images = [attributes for tag, attributes in page.tags if tag == "img"]
    assert len(images) == 4
    assert all(image.keys() == {"alt", "src"} and image["src"].startswith("data:") for image in images)
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}


@pytest.mark.parametrize(
    ("later", "accuracy", "expected"),
    [
        ({"reward": 0.9, "length": 150}, 0.8, []),
        ({"length": 400}, 0.5, ["length exploding"]),
        ({"length": 130, "truncated": 0.9}, 0.5, ["length exploding"]),
        ({"length": 10}, 0.5, ["length vanishing"]),
        ({"cut": 0.1}, 0.5, ["captions cut"]),
        ({"reward_length": 1}, 0.5, ["reward_length is constant"]),
        ({"identical": 0.95}, 0.5, ["identical captions"]),
        ({"reward": 0.9}, 0.45, ["reward without accuracy"]),
    ],
)
def test_collapses_are_flagged_and_a_healthy_run_is_not(later, accuracy, expected):
    first = {"reward": 0.4, "length": 100, "truncated": 0.1, "identical": 0, "cut": 0, "reward_length": 1}
    later = {"reward_length": 0.9} | later
    evaluations = [{"step": 0, "accuracy": 0.5}, {"step": 20, "accuracy": accuracy}]
    assert list(collapse.flags([first] * 10 + [first | later] * 10, evaluations)) == expected


def test_a_collapse_reaches_the_terminal_once_and_the_page(flags, capsys):
    out = train(flags(temperature=0.01, max_new_tokens=1, steps=12, lr=0))
    assert capsys.readouterr().err.count("Warning, identical captions") == 1
    assert "Identical captions:" in Page((out / "report.html").read_text()).text


def make_run(folder, accuracy, steps=2, **settings):
    folder.mkdir()
    (folder / "run.json").write_text(
        json.dumps({"identity": {"the content of train_data": settings.pop("digest", "1")}})
    )
    settings = {"reward": "mcq", "lr": 1e-3, "seed": 0, "eval_data": "val", "out": str(folder)} | settings
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    write_rows(folder / "metrics.jsonl", [{"step": step + 1, "reward": 0.5, "seconds": 30} for step in range(steps)])
    evaluations = [{"step": 0, "accuracy": 0.25}, {"step": steps, "accuracy": accuracy}]
    write_rows(folder / "eval.jsonl", [row | {"interval": [0, 1], "words": 9} for row in evaluations])
    samples = [{"step": 0, "caption": "untrained"}, {"step": steps, "caption": f"by {folder.name}"}]
    write_rows(folder / "samples.jsonl", [row | {"split": "held_out", "id": "x"} for row in samples])
    return folder


def test_an_ablation_gives_one_row_for_each_arm_with_the_mean_and_range_of_its_seeds(tmp_path):
    folders = [
        make_run(tmp_path / "a0", 0.5),
        make_run(tmp_path / "a1", 0.7, seed=1, save_every=7),
        make_run(tmp_path / "b0", 0.2, reward=HOSTILE),
        make_run(tmp_path / "b1", 0.2, reward=HOSTILE, seed=1, steps=4),
    ]
    finished = run("report.py", *folders, folders[0], "--out", tmp_path / "pages/all.html", "--against=time")
    assert finished.returncode == 0, finished.stderr
    rows = [re.split("  +", line.strip()) for line in finished.stdout.splitlines()]
    assert (rows[1], rows[2][:5]) == (["reward: mcq"], ["2", "2", "0.250", "0.600", "0.600"])
    assert rows[3] == ["0.500 to 0.700"] * 2
    assert (rows[4], rows[5][:5]) == ([f"reward: {HOSTILE}"], ["2", "3", "0.250", "0.200", "0.250"])
    assert rows[6] == ["2 to 4", "1.0 to 2.0"]
    page = Page((tmp_path / "pages/all.html").read_text())
    assert re.search("untrained.*by a0.*by b0", page.text, re.DOTALL)
    assert "script" not in {tag for tag, _ in page.tags}

    [arm, _] = arms.arms_of([run_logs.read(folder) for folder in folders])
    assert curves.points(arm, "accuracy", True, "time") == [(0, 0.25, 0.25, 0.25), (1, 0.6, 0.5, 0.7)]
    assert [point.x for point in curves.points(arm, "reward", False, "steps")] == [1, 2]


def test_runs_on_data_that_changed_under_one_name_are_not_taken_as_seeds(tmp_path):
    runs = [run_logs.read(make_run(tmp_path / digest, 0.5, digest=digest)) for digest in "12"]
    assert arms.differing(runs) == ["the content of train_data"]
    runs[1].settings["lr"] = 1
    assert arms.differing(runs) == ["lr"]


def test_a_folder_that_is_no_run_is_named(tmp_path):
    finished = run("report.py", tmp_path, "--out", tmp_path / "page.html")
    assert finished.stderr == f"error: {tmp_path} is not the --out of a training run\n"


def test_a_run_records_its_code_and_libraries(flags):
    [start] = json.loads((train(flags(steps=1)) / "run.json").read_text())["starts"]
    assert start["versions"]["torch"] == metadata.version("torch")
    if (ROOT / ".git").exists():
        assert re.fullmatch("[0-9a-f]{40}", start["commit"])
        assert start["tree_changed"] in (True, False)
