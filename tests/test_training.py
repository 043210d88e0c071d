"""The loss, the update and the loop, in one process."""

import math
import shutil
import sys

import pytest
import torch
import transformers
from helpers import (
    FAMILIES,
    ROOT,
    Plain,
    gradient,
    read_rows,
    relative_error,
    same_weights,
    settings_from,
    step_gradient,
    take_step,
    tower,
    train,
    trainer_from,
    weights,
    write_data,
)

import train_grpo
from support.errors import UserError
from support.images import open_image
from support.runs.step_log import StepLog
from train_grpo import Tokens, group_relative, learning_rate, token_losses


def fixed_rollout(trainer):
    """A batch with unequal lengths and advantages."""
    batch, settings = trainer.batch(0), trainer.settings
    forced = torch.full((len(batch.prompts), settings.group_size, settings.max_new_tokens), -1)
    for row, caption in enumerate(forced.flatten(0, 1)):
        caption[1 + row % 7] = trainer.policy.stop_tokens[0]
    rollout = trainer.sampler.sample(batch.prompts, settings.group_size, batch.seeds, forced)
    rollout.forced[:] = False
    return batch, rollout, torch.linspace(-1, 2, forced[..., 0].numel()).view(*forced.shape[:2], 1).to(rollout.logprobs)


def raw_gradient(trainer, batch, rollout, advantages):
    trainer.optimizer.step = lambda lr: 0.0
    trainer.update(batch.prompts, rollout, advantages * rollout.mask, 0.0, StepLog())
    trained = [weight for weight in trainer.policy.hf.parameters() if weight.requires_grad]
    return torch.cat([trainer.optimizer.gradients[weight].flatten() for weight in trained])


def move_reference(reference):
    generator = torch.Generator().manual_seed(0)
    for weight in reference.get_decoder().layers.parameters():
        weight.data += 0.02 * torch.randn(weight.shape, generator=generator).to(weight)


@pytest.mark.parametrize(("family", "average"), [*zip(FAMILIES, ["caption", "token", "constant"])])
def test_the_gradient_equals_trls(flags, tiny, family, average):
    trl_peer = pytest.importorskip("bench.trl_peer")
    trainer = trainer_from(flags(policy=tiny(family), loss_average=average, kl_coef=0.3, temperature=0.8))
    trainer.policy.banned[:] = False  # TRL bans nothing in its log-probabilities
    move_reference(trainer.reference.hf)
    batch, rollout, _ = fixed_rollout(trainer)
    rewards = torch.tensor([[0.2, 0.9, 0.4], [1.0, 0.0, 0.0]])
    advantages = group_relative(rewards)[..., None].to(rollout.logprobs)

    theirs = trl_peer.trl_trainer(
        trainer.settings, trainer.train, lambda **_: rewards.flatten().tolist(), rows=6, max_steps=1, max_grad_norm=0
    )
    move_reference(theirs.ref_model)
    captions = torch.where(rollout.mask, rollout.tokens, trainer.policy.prompter.tokenizer.pad_token_id).flatten(0, 1)
    theirs.model.generate = lambda input_ids, **_: torch.cat([input_ids, captions], 1)
    seen = []

    class Capture(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            seen.append(gradient(theirs.model))

    theirs.add_callback(Capture())
    theirs.train()
    assert relative_error(raw_gradient(trainer, batch, rollout, advantages), seen[0]) < 1e-5


@pytest.mark.parametrize("average", ["caption", "token", "constant"])
def test_the_gradient_does_not_depend_on_the_micro_batches(flags, average):
    gradients = []
    for budget in (10_000, 60, 1):
        trainer = trainer_from(flags(loss_average=average, micro_batch_tokens=budget))
        move_reference(trainer.reference.hf)
        gradients.append(raw_gradient(trainer, *fixed_rollout(trainer)))
    assert max(relative_error(other, gradients[0]) for other in gradients[1:]) < 1e-5


def test_skipping_captions_without_advantage_and_junk_in_masked_slots_change_nothing(flags):
    trainer = trainer_from(flags(kl_coef=0, loss_average="token"))
    batch, rollout, advantages = fixed_rollout(trainer)
    advantages[0], advantages[1, 1] = 0, 0
    plain = Plain(trainer.settings.policy)
    plain.processor, images = trainer.policy.prompter.processor, [open_image(e.image) for e in batch.examples]
    plain.inputs = lambda image, inputs=plain.inputs: inputs(image, trainer.settings.instruction)
    logprobs = plain.logprobs(images, rollout.tokens, rollout.mask, trainer.policy.banned)
    (-advantages.expand_as(rollout.mask)[rollout.mask] * logprobs).mean().backward()

    rollout.logprobs[~rollout.mask], rollout.tokens[~rollout.mask] = -torch.inf, trainer.policy.hf.config.image_token_id
    encoded = []
    tower(trainer.policy).register_forward_hook(lambda *_: encoded.append(1))
    assert relative_error(raw_gradient(trainer, batch, rollout, advantages), gradient(plain.hf)) < 1e-5
    assert len(encoded) == 1


def test_clipping_cuts_the_gradient_only_past_the_bound_that_the_advantage_pushes_to(flags):
    settings = settings_from(flags(clip_low=0.1, clip_high=0.3, kl_coef=0))
    ratios = torch.tensor([1.4, 1.25, 0.8, 1.4, 0.95, 0.85, 0.5])
    advantages, forced = torch.tensor([2.0, 2, 2, -1, -1, -1, 0]), torch.arange(7) == 6
    logprobs = ratios.log().requires_grad_()
    tokens = Tokens(logprobs, torch.zeros(7), logprobs.detach(), advantages, None, forced, None)
    loss, _, clipped = token_losses(tokens, settings)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-2.6, -2.5, -1.6, 1.4, 0.95, 0.9, math.log(2)])
    assert logprobs.grad.tolist() == pytest.approx([0, -2.5, -1.6, 1.4, 0.95, 0, -1])
    assert clipped.tolist() == [True, False, False, False, False, True, False]


def test_the_kl_term_measures_the_reverse_kl_and_has_the_forward_kls_gradient(flags):
    logits = torch.tensor([0.3, -1, 2, 0, 0.5, -0.2], requires_grad=True)
    policy, reference = logits.log_softmax(0), torch.tensor([1.0, 0, 0, -2, 0.5, 1]).log_softmax(0)
    nothing = torch.zeros(6)
    tokens = Tokens(policy, policy.detach(), reference, nothing, None, nothing.bool(), None)
    loss = token_losses(tokens, settings_from(flags(kl_coef=1))).total
    expected_loss = policy.exp().detach() @ loss
    torch.testing.assert_close(expected_loss, policy.exp() @ (policy - reference))
    [ours] = torch.autograd.grad(expected_loss, logits, retain_graph=True)
    torch.testing.assert_close(ours, torch.autograd.grad(reference.exp() @ (reference - policy), logits)[0])


def test_warm_up_and_cosine(flags):
    settings = settings_from(flags(lr=1, steps=12, warmup_steps=2, schedule="cosine"))
    assert [learning_rate(step, settings) for step in (0, 1, 2, 7)] == pytest.approx([0.5, 1, 1, 0.5])
    assert 0 < learning_rate(11, settings) < 0.03


@pytest.mark.parametrize("freeze_vision", [False, True])
@pytest.mark.parametrize("family", [*FAMILIES, "llava"])
def test_a_run_moves_the_right_weights_and_leaves_a_plain_model(flags, tiny, family, freeze_vision):
    out = train(flags(policy=tiny(family), freeze_vision=freeze_vision, checkpointing=True))
    before, after = (dict(Plain(folder).hf.named_parameters()) for folder in (tiny(family), out / "final"))
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    text = {name for name in before if any(part in name for part in ("language_model", "text_model", "lm_head"))}
    assert moved == text if freeze_vision else len(moved - text) > len(before.keys() - text) / 3 and moved > text


def test_training_raises_the_reward_and_logs_every_figure(flags, held_out):
    changes = {"reward": "tests/helpers.py:vowels + 0*mcq", "group_size": 8, "lr": 1e-2, "cannot_answer": True}
    out = train(flags(**changes, steps=12, eval_data=held_out, eval_every=5, updates_per_rollout=2))
    rows = read_rows(out / "metrics.jsonl")
    assert [row["step"] for row in rows] == [*range(1, 13)]
    assert rows[-1]["reward"] > 2 * rows[0]["reward"]
    assert rows[0]["clip_fraction"] > 0
    assert rows[0]["right"] + rows[0]["not_covered"] + rows[0]["wrong"] == pytest.approx(1)
    assert max(row["logprob_gap"] for row in rows) < 1e-4
    for name in [
        "length",
        "truncated",
        "zero_variance_groups",
        "entropy",
        "kl",
        "grad_norm",
        "peak_memory_gb",
        "seconds",
        "seconds_sample",
        "seconds_update",
    ]:
        assert all(math.isfinite(row[name]) for row in rows)
    assert [row["step"] for row in read_rows(out / "eval.jsonl")] == [0, 5, 10, 12]
    assert settings_from(["--config", str(out / "config.yaml")]) == settings_from(
        flags(**changes, steps=12, eval_data=held_out, eval_every=5, updates_per_rollout=2)
    )


def test_both_samplers_train_the_same_model(flags, tmp_path):
    start = weights(settings_from(flags()).policy)

    def change(kind):
        trained = weights(train(flags(sampler=kind, out=tmp_path / kind, lr=1e-4)) / "final")
        return torch.cat([(trained[name] - start[name]).flatten() for name in start if "k_proj.bias" not in name])

    assert relative_error(change("fast"), change("generate")) < 0.01  # Adam magnifies the rounding of tiny gradients


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2, "checkpointing": True}, {"advantage": "learned"}], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_plain_step_enters_no_file_of_the_engine_and_has_the_fast_paths_gradient(flags, tiny, family, changes):
    options = {"policy": tiny(family), "baseline_warmup": 0, **changes}
    fast, plain = (trainer_from(flags(**options, sampler=kind)) for kind in ("fast", "generate"))

    def gradient_and_engine_files(trainer):
        entered = set()
        sys.setprofile(lambda frame, *_: entered.add(frame.f_code.co_filename))
        try:
            found = step_gradient(trainer)
        finally:
            sys.setprofile(None)
        return found, {name for name in entered if name.startswith(str(ROOT / "engine"))}

    (ours, fast_files), (theirs, plain_files) = map(gradient_and_engine_files, (fast, plain))
    assert len(fast_files) > 3
    assert plain_files == set()
    assert relative_error(ours, theirs) < 1e-4


def test_remembering_frozen_features_changes_nothing(flags, tmp_path, monkeypatch, held_out):
    options = {"freeze_vision": True, "steps": 4, "eval_data": held_out}
    remembered = train(flags(**options))
    monkeypatch.setattr("engine.towers.REMEMBERED_BYTES", 0)
    assert same_weights(remembered / "final", train(flags(**options, out=tmp_path / "plain")) / "final")


def test_groups_are_images_although_every_prompt_reads_the_same(flags, tiny, tmp_path):
    (file := tmp_path / "by_image.py").write_text(
        "def f(examples, captions): return [[int(e.id[-1]) / 7] * len(g) for e, g in zip(examples, captions)]"
    )
    out = train(flags(reward=f"{file}:f", kl_coef=0))
    assert {(row["zero_variance_groups"], row["grad_norm"]) for row in read_rows(out / "metrics.jsonl")} == {(1, 0)}
    assert same_weights(out / "final", tiny("qwen2_5_vl"))


def test_each_place_in_each_step_has_a_seed_of_its_own(flags):
    trainer = trainer_from(flags(images_per_step=8))
    assert len({seed for step in range(3) for seed in trainer.batch(step).seeds}) == 24


def test_a_fault_in_the_sampler_stops_the_run(flags, monkeypatch):
    trainer = trainer_from(flags())  # the start-up check would have caught it
    monkeypatch.setattr("engine.kv_cache.KVCache.recorders", lambda _, attend, first_prompt: [attend] * 2)
    with pytest.raises(UserError, match="a fast path is wrong"):
        take_step(trainer)


@pytest.mark.parametrize(
    "config", sorted(path.stem for path in (ROOT / "configs").glob("*.yaml") if "generate" not in path.stem)
)
def test_every_config_trains(config, tiny, data, tmp_path, held_out):
    small = {"policy": tiny("qwen2_5_vl"), "scorer": tiny("t5"), "judge": tiny("idefics3"), "train_data": data}
    small |= {"eval_data": held_out, "out": tmp_path, "steps": 2, "images_per_step": 2, "max_new_tokens": 8}
    small |= {"max_image_tokens": 16, "check_scorer": False}
    out = train(["--config", config, *(f"--{name}={value}" for name, value in small.items())])
    assert [row["step"] for row in read_rows(out / "metrics.jsonl")] == [1, 2]
    assert weights(out / "final").keys() == weights(tiny("qwen2_5_vl")).keys()


def test_cross_entropy_learns_the_references_and_its_model_is_the_next_runs_policy(flags, tmp_path):
    xe = {"reward": "none", "advantage": "reinforce", "forced_tokens": 99, "kl_coef": 0, "lr": 1e-2, "steps": 10}
    out = train(flags(**xe))
    rows = read_rows(out / "metrics.jsonl")
    assert rows[-1]["cross_entropy"] < rows[0]["cross_entropy"] / 2
    mixer = {"reward": "cider", "advantage": "learned", "forced_tokens": 4, "forced_shrink": 2, "steps": 3}
    rows = read_rows(train(flags(**mixer, policy=out / "final", out=tmp_path / "next")) / "metrics.jsonl")
    assert [row["cross_entropy"] is not None for row in rows] == [True, True, False]


@pytest.mark.parametrize("advantage", ["group", "beam", "monte_carlo"])
def test_an_unreadable_image_is_named_and_skipped_and_many_stop_the_run(flags, tmp_path, capsys, advantage):
    data = write_data(tmp_path / "data", 4)
    (tmp_path / "data/1.png").write_bytes(b"not an image")
    out = train(flags(train_data=data, images_per_step=1, steps=4, advantage=advantage))
    assert "1.png" in capsys.readouterr().err
    assert sum(row["reward"] is None for row in read_rows(out / "metrics.jsonl")) == 1
    for name in "23":
        shutil.copy(tmp_path / "data/1.png", tmp_path / f"data/{name}.png")
    with pytest.raises(UserError, match="3 of the .* images read from train_data were unreadable"):
        train(flags(train_data=data, out=tmp_path / "other"))


@pytest.mark.parametrize(
    ("method", "setting"),
    [("rollout.Sampler.blocks", "sampling_tokens"), ("model.Model.predict", "micro_batch_tokens")],
)
def test_out_of_memory_names_the_setting_to_lower(flags, monkeypatch, method, setting):
    monkeypatch.setattr(method, lambda *_, **__: torch.empty(2**50))
    monkeypatch.setattr("sys.argv", ["train_grpo.py", *flags(ranks=1)])
    with pytest.raises(UserError, match=f"out of memory: lower --{setting}"):
        train_grpo.command()


def test_tensorboard_gets_the_curves(flags):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    out = train(flags(tracker="tensorboard"))
    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("train/reward")
    assert [event.value for event in events] == pytest.approx(
        [row["reward"] for row in read_rows(out / "metrics.jsonl")]
    )
