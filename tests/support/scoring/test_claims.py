import json
import random

import pytest
import torch
from helpers import IMAGES, Plain, load, read_rows, take_step, tower, train, trainer_from

import evaluate
from data import Example
from reward import supported_reward
from support.errors import UserError
from support.scoring import claims
from support.scoring.claims import MOST_WORDS, Claim, check_claims, split_claims
from support.settings import parse_settings


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        (
            'It says "SUN." A star, e.g. a red one, is 2.5 cm! And',
            ['It says "SUN."', "A star, e.g. a red one, is 2.5 cm!", "And"],
        ),
        ("Shapes:\n\n1. A star\n---\n2. A circle", ["Shapes:", "A star", "A circle"]),
        ("一只猫。一条狗。", ["一只猫。", "一条狗。"]),
        (" ...\n", []),
    ],
)
def test_a_caption_as_claims(caption, expected):
    assert split_claims(caption) == expected


def test_an_endless_sentence_is_checked_in_parts_and_no_word_escapes():
    rng = random.Random(0)
    for _ in range(200):
        words = rng.choices(["a", "star,", "and", "red", "with", "it;", "big."], k=rng.randint(1, 120))
        parts = [part.split() for part in split_claims(" ".join(words))]
        assert max(map(len, parts)) <= MOST_WORDS
        assert [word for part in parts for word in part] == words


def test_a_caption_is_as_true_as_its_weakest_claim_and_silence_earns_nothing():
    assert [supported_reward([Claim("a", 1), Claim("b", 0.2)]), supported_reward([])] == [0.2, 0]


def test_shared_checking_equals_one_claim_at_a_time_and_sees_each_image_once(tiny, tmp_path):
    judge, plain, encoded = load(tiny("qwen2_5_vl"), "judge"), Plain(tiny("qwen2_5_vl")), []
    tower(judge).register_forward_hook(lambda *_: encoded.append(1))
    for index, image in enumerate(IMAGES):
        image.save(tmp_path / f"{index}.png")
    examples = [Example(str(index), str(tmp_path / f"{index}.png")) for index in (0, 1, 0)]
    checked = check_claims(judge, examples, [["A car. A {star}.", "A car."], ["", "A car."], ["", "..."]])
    assert ([len(found) for found in checked], len(encoded)) == ([2, 1, 0, 1, 0, 0], 2)
    labels = torch.tensor(judge.prompter.label_tokens(["Yes", "No"]))
    for image, found in zip([IMAGES[0]] * 2 + [IMAGES[1]] * 2, checked):
        for claim in found:
            logits = plain.hf(**plain.inputs(image, claims.QUESTION.format(claim.text))).logits[0, -1].cpu()
            yes = logits[labels].amax(-1).softmax(0)[0].item()
            assert claim.support == pytest.approx(min(1, 2 * yes), abs=1e-4)
    assert min(claim.support for found in checked for claim in found) < 1


@pytest.mark.parametrize(
    "changes", [{"kl_coef": 0.1}, {"kl_coef": 0, "freeze_vision": True}, {"lora_rank": 2}], ids=str
)
def test_the_untrained_policy_judges_with_the_references_weights_and_stays_untrained(flags, tiny, changes):
    trainer = trainer_from(flags(reward="mcq + supported + finished + tests/helpers.py:vowels", lr=0.1, **changes))
    assert trainer.reference in (None, trainer.judge)
    log = take_step(trainer)
    assert log.metrics["reward_finished"] == pytest.approx(1 - log.metrics["truncated"])

    def beliefs(judge):
        return claims.yes_probabilities(judge, [claims.claim_fork(judge, IMAGES[0], ["A car.", "A star."])])

    untrained = beliefs(load(tiny("qwen2_5_vl"), "judge", max_image_tokens=16))
    assert beliefs(trainer.judge) == pytest.approx(untrained, abs=1e-5)
    assert beliefs(trainer.policy) != pytest.approx(untrained, abs=1e-3)


def test_a_judge_that_cannot_tell_true_from_false_is_refused(flags, monkeypatch):
    options = {"reward": "supported", "check_scorer": True}
    monkeypatch.setattr(claims, "yes_probabilities", lambda *_: [0.9] * 48)
    with pytest.raises(UserError, match="setting judge: .* 0 of 24 pairs"):
        trainer_from(flags(**options))
    monkeypatch.setattr(claims, "yes_probabilities", lambda *_: [0.9, 0.1] * 24)
    assert trainer_from(flags(**options)).judge


def test_evaluation_gives_the_figure_and_the_report_marks_each_unsupported_claim(
    flags, tiny, held_out, tmp_path, monkeypatch
):
    monkeypatch.setattr("support.prompts.Prompter.decode", lambda *_: "A <true> star. A false one.")
    monkeypatch.setattr(claims, "yes_probabilities", lambda _, forks: [0.9, 0.1] * len(forks))
    out = train(flags(reward="supported", eval_data=held_out, steps=1))
    assert read_rows(out / "eval.jsonl")[0]["supported"] == pytest.approx(0.2)
    assert 'A &lt;true&gt; star. <mark title="unsupported">A false one.</mark>' in (out / "report.html").read_text()

    arguments = [f"--data={held_out}", f"--policy={out}/final", f"--judge={tiny('idefics3')}", f"--out={tmp_path}/e"]
    evaluate.main(parse_settings(evaluate.Settings, "", arguments))
    assert json.loads((tmp_path / "e/results.json").read_text())["supported"] == pytest.approx(0.2)
