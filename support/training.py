"""What train_grpo.py needs before its first step: checked settings, data, and models that are ready to train."""

import copy
import heapq
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from data import Example, keep_usable, load_and_report
from engine.shared import Engine
from model import Model, PlainPath
from reward import Scorer
from support import loading, lora, ranks
from support.batching import derive_seed
from support.errors import UserError
from support.runs import checkpoints, validity
from support.scoring import claims, scorer_checks

if TYPE_CHECKING:
    from train_grpo import Losses, Settings, Tokens, Trainer


# Settings


def begun_with(settings: "Settings") -> validity.Identity:
    """The identity of the run that `out` holds, if it has saved anything."""
    out = Path(settings.out)
    if not checkpoints.listed(out) and not checkpoints.step_of(out / "final"):
        return {}
    return checkpoints.read_manifest(out / "run.json").get("identity", {})


def implied_defaults(settings: "Settings") -> dict[str, Any]:
    """Those with which each term of the reward acts. A run that has begun keeps its own."""
    implied = {"length_free": 0, "length_limit": settings.max_new_tokens}
    implied["cannot_answer"] = "wrong" in settings.reward_weights
    earlier = begun_with(settings)
    return {name: earlier.get(name, value) for name, value in implied.items()}


def check_settings(settings: "Settings") -> None:
    terms = settings.reward_weights
    if settings.needs_questions and not settings.scorer:
        raise UserError(f"setting scorer is empty, but the reward '{settings.reward}' needs one")
    if settings.hold_out and settings.eval_data:
        raise UserError('give one of the settings hold_out and eval_data; --eval_data "" clears that of a config')
    if "{caption}" not in settings.judge_prompt:
        raise UserError("setting judge_prompt must hold {caption}")
    if begun_with(settings):
        return
    if "length" in terms and settings.length_free >= min(settings.length_limit, settings.max_new_tokens):
        raise UserError("setting length_free must be below length_limit and max_new_tokens, or `length` is always 1")
    if "wrong" in terms and "mcq" in terms and not settings.cannot_answer:
        raise UserError("setting cannot_answer is false, so `wrong` would only be 1 - mcq; leave that setting out")


# Data


def load_data(settings: "Settings") -> tuple[list[Example], list[Example]]:
    load = partial(load_and_report, image_root=settings.image_root, fields=settings.fields)
    needs_captions = settings.needs_references or settings.forced_tokens > 0
    train = load(settings.train_data, split="train")
    train = keep_usable(train, settings.train_data, questions=settings.needs_questions, captions=needs_captions)
    if settings.hold_out:
        train, held_out = split_off(train, settings.hold_out)
    elif settings.eval_data:
        held_out = load(settings.eval_data, split=settings.eval_split)
    else:
        held_out = []
    if settings.eval_scorer and not any(example.questions for example in held_out):
        raise UserError("setting eval_scorer is given, but there are no held-out questions: see hold_out and eval_data")

    shared = ranks.on_first(lambda: ids_of_copies(train, held_out)) if held_out else set()
    if not shared:
        return train, held_out
    overlap = f"{len(shared):,} images of train_data are also held out, such as {min(shared)}"
    if begun_with(settings).get("the content of train_data") == train_digest(settings, train):
        ranks.say(f"Warning: {overlap}. This run has trained on them, so its held-out figures are too high.")
        return train, held_out
    if len(shared) == len(train):
        raise UserError("every image of train_data is also in eval_data, so none is held out")
    ranks.say(f"{overlap}. They are left out of training.")
    return [example for example in train if example.id not in shared], held_out


def split_off(examples: list[Example], count: int) -> tuple[list[Example], list[Example]]:
    """The choice depends on the ids alone, so runs with other seeds or ranks hold the same images out."""
    if count >= len(examples):
        raise UserError(f"setting hold_out is {count:,}, but train_data has only {len(examples):,} images")
    held_out = heapq.nsmallest(count, examples, key=lambda example: derive_seed("hold_out", example.id))
    ids = {example.id for example in held_out}
    ranks.say(f"{count:,} of them are held out for evaluation.")
    return [example for example in examples if example.id not in ids], held_out


def train_digest(settings: "Settings", train: Sequence[Example]) -> str:
    if settings.needs_questions:  # as format version 1 takes it
        train = [replace(example, questions=example.multiple_choice) for example in train]
    return validity.data_digest(train)


def ids_of_copies(examples: Sequence[Example], originals: Sequence[Example]) -> set[str]:
    """The examples whose image has the bytes of an original's. Only files of an original's size are read."""
    digests = {validity.stamp(example.image).digest for example in originals} - {""}
    sizes = {file_size(example) for example in originals}
    found = set()
    for example in examples:
        may_be_copy = None in sizes or file_size(example) in (sizes | {None})
        if may_be_copy and validity.stamp(example.image).digest in digests:
            found.add(example.id)
    return found


def file_size(example: Example) -> int | None:
    """None for an image that is not a file of its own."""
    return os.path.getsize(example.image) if isinstance(example.image, str) and os.path.isfile(example.image) else None


# Models


def model_names(settings: "Settings", held_out: Sequence[Example]) -> dict[str, str]:
    """Those that the run loads, by role."""
    names = {"policy": settings.policy}
    asks_held_out = any(example.questions for example in held_out)
    if settings.scorer and (settings.needs_questions or (asks_held_out and not settings.eval_scorer)):
        names["scorer"] = settings.scorer
    if settings.eval_scorer:
        names["eval_scorer"] = settings.eval_scorer
    if settings.reward_weights.keys() & {"judge", "supported"}:
        names["judge"] = settings.judge or settings.policy
    return names


def load_scorer(settings: "Settings", train: Sequence[Example], held_out: Sequence[Example]) -> Scorer | None:
    if "scorer" not in model_names(settings, held_out):
        return None
    scorer = Scorer(Model(settings.scorer, "scorer", settings))
    if settings.check_scorer and not settings.eval_scorer:
        scorer_checks.require_legible(scorer, held_out)
    if settings.check_scorer and settings.needs_questions:
        scorer_checks.require_legible(scorer, train)
        fault = scorer_checks.reading_fault(scorer)
        if fault:
            raise UserError(f"setting scorer: {fault}, so the run would train on noise. Use a stronger one")
    return scorer


def load_eval_scorer(trainer: "Trainer") -> Scorer | None:
    """The one that answers the held-out questions."""
    settings = trainer.settings
    if not settings.eval_scorer:
        return trainer.scorer
    scorer = Scorer(Model(settings.eval_scorer, "eval_scorer", settings))
    if settings.check_scorer:
        scorer_checks.require_legible(scorer, trainer.held_out)
        fault = scorer_checks.reading_fault(scorer)
        if fault:
            raise UserError(f"setting eval_scorer: {fault}, so held-out accuracy would be noise. Use a stronger one")
    return scorer


def load_judge(settings: "Settings", policy: Model, reference: Model | None) -> Model | None:
    name = model_names(settings, []).get("judge")
    if not name:
        return None
    is_untrained_policy = name == settings.policy
    judge = (reference or frozen_copy(policy)) if is_untrained_policy else Model(name, "judge", settings)
    if "supported" in settings.reward_weights and settings.check_scorer:
        fault = claims.judging_fault(judge)
        if fault:
            raise UserError(f"setting judge: {fault}, so `supported` would be noise. Use a stronger one")
    return judge


def unfreeze(policy: Model, settings: "Settings") -> None:
    if settings.lora_rank:
        policy.adapters = lora.add_adapters(policy.hf, settings.lora_rank, settings.seed)
    else:
        policy.hf.requires_grad_(True)
        for module in loading.vision_modules(policy.hf):
            module.requires_grad_(not settings.freeze_vision)
    if settings.checkpointing:
        renamed = getattr(policy.hf, "activation_checkpointing_enable", None)  # since transformers 5.17
        (renamed or policy.hf.gradient_checkpointing_enable)({"use_reentrant": False})
        policy.hf.disable_input_require_grads()  # only the reentrant kind needs them
        policy.mode = partial(checkpointing_on, policy.hf)
    if policy.engine:
        policy.engine.encode_image.remember_from_now_on()


@contextmanager
def checkpointing_on(hf: nn.Module) -> Iterator[None]:
    """Hugging Face checkpoints only a layer that is in train mode. Its parts stay in eval mode: no dropout."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    layers = [module for module in hf.modules() if isinstance(module, GradientCheckpointingLayer)]
    for layer in layers:
        layer.training = torch.is_grad_enabled()
    try:
        yield
    finally:
        for layer in layers:
            layer.training = False


def frozen_copy(policy: Model) -> Model:
    """The policy as it is now, for the KL penalty. Weights that never change are not copied."""
    reference = copy.copy(policy)
    if policy.adapters:
        reference.mode = policy.adapters.disable_adapter
        return reference
    frozen = {id(module): module for module in loading.vision_modules(policy.hf) if not loading.trains(module)}
    reference.hf = copy.deepcopy(policy.hf, frozen).requires_grad_(False)
    budget = policy.settings.micro_batch_tokens
    reference.engine = Engine(reference.hf, budget) if policy.engine else None
    reference.path = reference.engine or PlainPath(reference.hf, budget)
    if policy.engine and reference.engine and len(frozen) == len(loading.vision_modules(policy.hf)):
        reference.engine.encode_image = policy.engine.encode_image  # with what it remembers
    return reference


def has_gradient_without_advantage(
    token_losses: Callable[["Tokens", "Settings"], "Losses"], tokens_type: type["Tokens"], settings: "Settings"
) -> bool:
    """Tries the loss on random captions of many lengths with no advantage. So a fork's new term is never skipped."""
    lengths = torch.linspace(1, settings.max_new_tokens, 64).long()
    mask = torch.arange(settings.max_new_tokens) < lengths[:, None]
    draws = torch.rand(4, *mask.shape, generator=torch.Generator().manual_seed(0)).requires_grad_()
    logprobs, old_logprobs, reference_logprobs, negative_entropy = draws.log() * mask
    tokens = tokens_type(
        logprobs=logprobs,
        old_logprobs=old_logprobs.detach(),
        reference_logprobs=reference_logprobs.detach(),
        advantages=torch.zeros(mask.shape),
        mask=mask,
        forced=torch.zeros_like(mask),
        entropy=lambda: -negative_entropy,
    )
    (token_losses(tokens, settings).total * mask).sum().backward()
    return draws.grad is not None and bool(draws.grad.any())
