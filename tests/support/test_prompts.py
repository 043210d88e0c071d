"""Thinking is off with Qwen's real chat templates, which TRL ships."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import IMAGES, load

from data import Question
from reward import Scorer
from support.errors import UserError

CLOSED = "<|im_start|>assistant\n<think>\n\n</think>\n\n"


@pytest.fixture
def with_template(tiny, tmp_path):
    def build(family, template):
        folder = shutil.copytree(tiny(family), tmp_path / "model")
        shutil.copy(
            Path(find_spec("trl").origin).parent / f"chat_templates/{template}.jinja", folder / "chat_template.jinja"
        )
        return str(folder)

    return build


@pytest.mark.parametrize(("family", "template"), [("qwen3", "qwen3"), ("qwen3_5", "qwen3_5_think")])
def test_a_scorers_letter_is_read_after_its_thinking_has_closed(with_template, family, template):
    scorer = Scorer(load(with_template(family, template), "scorer"))
    [(_, branches)] = scorer.forks([("A car.", [Question(text, ("a", "b"), 0) for text in ("Which?", "What?")])])
    assert [scorer.model.prompter.tokenizer.decode(branch)[-len(CLOSED) :] for branch in branches] == [CLOSED] * 2


@pytest.mark.parametrize("role", ["policy", "model"], ids=["policy", "question writer"])
def test_a_writer_starts_after_its_thinking_has_closed(with_template, role):
    prompter = load(with_template("qwen3_5", "qwen3_5_think"), role).prompter
    assert prompter.tokenizer.decode(prompter.prefix(IMAGES[0], "Hi").inputs["input_ids"][0]).endswith(CLOSED)


def test_a_model_that_can_only_think_is_refused(with_template):
    with pytest.raises(UserError, match="setting scorer: .* always thinks"):
        load(with_template("qwen3", "qwen3_thinking_2507"), "scorer")
