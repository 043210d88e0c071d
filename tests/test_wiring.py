"""Each setting of train_grpo.py reaches the step: changing it alone changes what is learnt."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, read_rows, settings_from, take_step, train, trainer_from, write_data, write_rows

import train_grpo
from rollout import Caption
from support import training
from support.errors import UserError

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
    *("image_root", "fields", "train_data", "eval_data", "eval_split", "out"),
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
    found = training.load_data(settings_from([*arguments, "--fields", "image=picture", "captions=said"]))
    assert [[Path(example.image).stem for example in part] for part in found] == [["0", "1"], ["3", "4"]]


def test_held_out_images_are_left_out_of_training_by_path_or_as_copies(flags, tmp_path, capsys):
    rows = read_rows(source := write_data(tmp_path, 5))
    shutil.copy(tmp_path / "1.png", tmp_path / "copy.png")
    held_out = write_rows(tmp_path / "val.jsonl", [rows[0], rows[1] | {"image": "copy.png", "id": "copy"}])
    trained, evaluated = training.load_data(settings_from(flags(train_data=source, eval_data=held_out)))
    assert ([example.id for example in trained], len(evaluated)) == (["test-2", "test-3", "test-4"], 2)
    assert "2 images of train_data are also in eval_data" in capsys.readouterr().out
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
    terms = train_grpo.Reward(settings, None, None, []).term("length", [None], [[short, long]], [])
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
