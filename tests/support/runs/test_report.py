from html.parser import HTMLParser

import pytest
from helpers import read_rows, train, write_data, write_rows

from support.runs import collapse, report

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
    monkeypatch.setattr(
        report, "write", lambda out, metrics, *rest: steps.append(len(metrics)) or write(out, metrics, *rest)
    )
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
