"""Each setting of train_grpo.py reaches the step: changing it alone changes what is learnt."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, read_rows, settings_from, take_step, train, trainer_from, write_data, write_rows

import train_grpo
from data import Example
from rollout import Caption
from support.errors import UserError
from support.training.examples import load_data

LENGTH = {"reward": "length + tests/helpers.py:vowels", "max_new_tokens": 40, "group_size": 12}
JUDGE = {"reward": "judge"}
MONTE_CARLO = {"advantage": "q_difference"}
FORCED = {"forced_tokens": 4}
# A setting, its other value, and what it needs in order to act.
LEARNING = {
    "precision": ("bf16", {}),
    "max_image_tokens": (4, {}),
    "seed": (1, {}),
    "policy": ("qwen3_vl", {}),
    "steps": (30, {"schedule": "cosine"}),
    "freeze_vision": (True, {}),
    "lora_rank": (3, {"lora_rank": 2}),
    "reward": ("mcq", {}),
    "scorer": ("t5", {}),
    "questions_per_caption": (1, {}),
    "cannot_answer": (True, {"scorer": "llama"}),
    "length_free": (20, LENGTH),
    "length_limit": (20, LENGTH),
    "judge": ("idefics3", JUDGE),
    "judge_prompt": ("Rate {caption}", JUDGE),
    "advantage": ("leave_one_out", {}),
    "beams": (8, {"advantage": "beam"}),
    "completions": (2, MONTE_CARLO),
    "stride": (2, MONTE_CARLO),
    "baseline_warmup": (1, {"advantage": "learned"}),
    "forced_tokens": (2, FORCED),
    "forced_shrink": (2, FORCED),
    "images_per_step": (1, {}),
    "group_size": (2, {}),
    "max_new_tokens": (5, {}),
    "temperature": (0.5, {}),
    "instruction": ("Say.", {}),
    "kl_coef": (5, {}),
    "clip_low": (0.001, {"updates_per_rollout": 2}),
    "clip_high": (0.001, {"updates_per_rollout": 2}),
    "loss_average": ("token", LENGTH),
    "updates_per_rollout": (2, {}),
    "lr": (1e-4, {}),
    "warmup_steps": (5, {}),
    "schedule": ("cosine", {}),
    "max_grad_norm": (0, {}),
}
# These change no weight, or only by rounding. Each has a test below, or in the file named here.
OTHERS = {
    *("sampler", "micro_batch_tokens", "sampling_tokens", "checkpointing", "check_scorer"),
    *("image_root", "fields", "train_data", "eval_data", "eval_split", "hold_out", "eval_scorer", "out"),
    *("eval_every", "tracker"),  # test_training.py
    *("save_every", "keep_checkpoints", "accept_changes"),  # support/runs/test_resume.py
    *("check_room", "dry_run"),  # support/test_preflight.py
    "ranks",  # support/test_ranks.py
}


def test_every_setting_is_listed():
    assert {item.name for item in dataclasses.fields(train_grpo.Settings)} == LEARNING.keys() | OTHERS


@pytest.fixture
def learnt(flags, tiny):
    def after_two_steps(**changes):
        changes |= {name: tiny(changes[name]) for name in changes.keys() & {"policy", "scorer", "judge"}}
        trainer = trainer_from(flags(**changes))
        bias = torch.zeros_like(trainer.policy.banned, dtype=trainer.policy.hf.dtype)
        bias[trainer.policy.stop_tokens] = 2  # captions of unequal length
        trainer.policy.hf.lm_head.register_forward_hook(lambda _, __, logits: logits + bias)
        for step in range(2):
            take_step(trainer, step)
        return trainer.optimizer.state["master"]

    return after_two_steps


def differ(first, second):
    return first.shape != second.shape or (first - second).abs().max() > 1e-5


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the CPU's kernels are deterministic")
@pytest.mark.parametrize("name", LEARNING)
def test_a_setting_changes_what_is_learnt(learnt, name):
    value, needs = LEARNING[name]
    assert differ(learnt(**needs), learnt(**needs | {name: value}))


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the CPU's kernels are deterministic")
def test_the_same_settings_learn_the_same(learnt):
    assert not differ(learnt(), learnt())


@pytest.mark.parametrize("advantage", ["learned", "monte_carlo"])
def test_the_learned_baseline_is_taken_from_the_returns(flags, advantage):
    trainer = trainer_from(flags(advantage=advantage, baseline_warmup=0, reward="none"))
    output_layer = trainer.estimator.baseline.network[-1]
    output_layer.weight.data.zero_()
    output_layer.bias.data.fill_(0.25)
    assert {member["advantage"] for member in take_step(trainer).group["captions"]} == {-0.25}


@pytest.mark.parametrize(
    "changes", [{"micro_batch_tokens": 1}, {"sampling_tokens": 1}, {"checkpointing": True}], ids=lambda c: next(iter(c))
)
def test_a_budget_splits_the_work_into_more_passes(flags, changes):
    def passes(**changes):
        trainer, calls = trainer_from(flags(**changes)), []
        layer = trainer.policy.hf.get_decoder().layers[0]
        layer.self_attn.q_proj.register_forward_hook(lambda *_: calls.append(1))
        with torch.compiler.set_stance("force_eager"):
            take_step(trainer)
        return len(calls)

    assert passes(**changes) > passes()


def test_a_scorer_that_cannot_read_stops_the_run(flags):
    with pytest.raises(UserError, match="setting scorer: .* would train on noise"):
        trainer_from(flags(check_scorer=True))


def test_the_data_settings_choose_the_rows(flags, data, tmp_path):
    splits = ["train", "train", "val", "dev", "dev"]
    rows = [{"picture": f"{index}.png", "said": "a", "split": split} for index, split in enumerate(splits)]
    source = write_rows(tmp_path / "rows.jsonl", rows)
    arguments = flags(
        train_data=source, eval_data=source, eval_split="dev", image_root=Path(data).parent, reward="cider"
    )
    found = load_data(settings_from([*arguments, "--fields", "image=picture", "captions=said"]))
    assert [[Path(example.image).stem for example in part] for part in found] == [["0", "1"], ["3", "4"]]


def test_held_out_images_are_left_out_of_training_by_path_or_as_copies(flags, tmp_path, capsys):
    rows = read_rows(source := write_data(tmp_path, 5))
    shutil.copy(tmp_path / "1.png", tmp_path / "copy.png")
    held_out = write_rows(tmp_path / "val.jsonl", [rows[0], rows[1] | {"image": "copy.png", "id": "copy"}])
    trained, evaluated = load_data(settings_from(flags(train_data=source, eval_data=held_out)))
    assert ([example.id for example in trained], len(evaluated)) == (["test-2", "test-3", "test-4"], 2)
    assert "2 images of train_data are also held out" in capsys.readouterr().out
    with pytest.raises(UserError, match="none is held out"):
        train(flags(train_data=source, eval_data=source))


@pytest.mark.parametrize(
    "config", [path.stem for path in (ROOT / "configs").glob("*.yaml") if "generate" not in path.stem]
)
def test_the_two_example_rewards_act_with_every_config(config, tmp_path):
    arguments = ["--config", config, "--train_data=x", "--scorer=x", f"--out={tmp_path}", "--reward"]
    settings = settings_from([*arguments, "mcq + 0.2*length"])
    short, long = Caption(), Caption()
    short.tokens, long.tokens = 5, 20
    terms = train_grpo.Reward(settings, None, None, []).term("length", [Example("1", "")], [[short, long]], [])
    assert terms[0] > terms[1]
    assert settings_from([*arguments, "mcq - 0.5*wrong"]).cannot_answer


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"reward": "mcq + length", "length_free": 8, "length_limit": 99}, "setting length_free"),
        ({"reward": "mcq - wrong", "cannot_answer": False}, "setting cannot_answer"),
    ],
)
def test_a_term_that_could_not_act_is_refused(flags, changes, named):
    with pytest.raises(UserError, match=named):
        settings_from(flags(**changes))


def test_hold_out_takes_the_same_images_whatever_the_seed_or_the_order(flags, tmp_path):
    rows = read_rows(source := write_data(tmp_path, 8))

    def ids(**changes):
        parts = load_data(settings_from(flags(train_data=source, **{"hold_out": 3} | changes)))
        return [{example.id for example in part} for part in parts]

    trained, held_out = ids()
    assert (len(trained), len(held_out), len(trained | held_out)) == (5, 3, 8)
    write_rows(source, rows[::-1])
    assert ids(seed=5) == [trained, held_out]
    assert {row["images"] for row in read_rows(train(flags(train_data=source, hold_out=3)) / "eval.jsonl")} == {3}
    for changes in ({"hold_out": 8}, {"eval_data": source}):
        with pytest.raises(UserError, match="setting.* hold_out"):
            ids(**changes)


def test_the_eval_scorer_answers_the_held_out_questions_and_does_not_train(flags, tiny, held_out, tmp_path):
    def outcome(name, **changes):
        out = train(flags(eval_data=held_out, steps=1, out=tmp_path / name, **changes))
        return read_rows(out / "samples.jsonl")[0]["answers"], read_rows(out / "metrics.jsonl")[0]["reward"]

    both = outcome("both", eval_scorer=tiny("t5"))
    usual, other = outcome("usual"), outcome("other", scorer=tiny("t5"))
    assert usual[0] != other[0]
    assert both == (other[0], usual[1])
    with pytest.raises(UserError, match="setting eval_scorer"):
        train(flags(eval_scorer=tiny("t5")))


def test_a_users_reward_gets_the_open_questions_and_the_rows_other_fields(flags, tmp_path):
    rows = read_rows(source := write_data(tmp_path, 2))
    for row in rows:
        row["questions"].insert(0, {"question": "How many?", "answer": "2"})
        row["weight"] = 10
    (tmp_path / "mine.py").write_text(
        "def f(examples, captions):\n"
        "    return [[e.extra['weight'] * int(e.questions[-1].accepted[0])] * 3 for e in examples]"
    )
    trainer = trainer_from(flags(train_data=write_rows(source, rows), reward=f"mcq + {tmp_path}/mine.py:f"))
    log = take_step(trainer)
    assert log.metrics["reward"] == pytest.approx(20 + log.metrics["right"])
    assert len(log.group["captions"][0]["answers"]) == 5
