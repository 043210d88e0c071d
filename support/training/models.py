"""The scorer, the judge and the reference, and a policy that is ready to train."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING

from data import Example
from engine.shared import Engine
from engine.startup import start_training
from model import Model, PlainPath
from reward import Scorer
from support import loading, lora, ranks, sizes
from support.errors import UserError
from support.scoring import claims, scorer_checks
from support.training.checkpointing import checkpoint_layers

if TYPE_CHECKING:
    from train_grpo import Settings, Trainer


def model_names(settings: "Settings", held_out: Sequence[Example]) -> dict[str, str]:
    """Those that the run loads, by role."""
    names = {"policy": settings.policy}
    asks_held_out = any(example.questions for example in held_out)
    if settings.scorer and (settings.needs_questions or (asks_held_out and not settings.eval_scorer)):
        names["scorer"] = settings.scorer
    if settings.eval_scorer:
        names["eval_scorer"] = settings.eval_scorer
    if settings.reward_terms & {"judge", "supported"}:
        names["judge"] = settings.judge or settings.policy
    return names


def load_scorer(settings: "Settings", train: Sequence[Example], held_out: Sequence[Example]) -> Scorer | None:
    if "scorer" not in model_names(settings, held_out):
        return None
    scorer = Scorer(Model(settings.scorer, "scorer", settings))
    if settings.check_scorer and not settings.eval_scorer:
        scorer_checks.require_legible(scorer, held_out)
    if settings.check_scorer and settings.needs_questions:
        scorer_checks.require_reading(scorer, train, "the run would train on noise")
    return scorer


def load_eval_scorer(trainer: "Trainer") -> Scorer | None:
    """The one that answers the held-out questions."""
    settings = trainer.settings
    if not settings.eval_scorer:
        return trainer.scorer
    scorer = Scorer(Model(settings.eval_scorer, "eval_scorer", settings))
    if settings.check_scorer:
        scorer_checks.require_reading(scorer, trainer.held_out, "held-out accuracy would be noise")
    return scorer


def load_judge(settings: "Settings", policy: Model, reference: Model | None) -> Model | None:
    name = model_names(settings, []).get("judge")
    if not name:
        return None
    is_untrained_policy = name == settings.policy
    judge = (reference or frozen_copy(policy)) if is_untrained_policy else Model(name, "judge", settings)
    if "supported" in settings.reward_terms and settings.check_scorer:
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
        shape = sizes.shape_of(policy.name, "policy", settings.precision)
        checkpoint_layers(policy.hf, reserve=sizes.activation_bytes(shape, settings, ranks.count()))
    if policy.engine:
        start_training(policy.engine)


def frozen_copy(policy: Model) -> Model:
    """The policy as it is now, for the KL penalty. Weights that never change are not copied."""
    reference = copy.copy(policy)
    if policy.adapters:
        reference.mode = policy.adapters.disable_adapter
        return reference
    frozen = [module for module in loading.vision_modules(policy.hf) if not loading.trains(module)]
    reference.hf = copy.deepcopy(policy.hf, {id(module): module for module in frozen}).requires_grad_(False)
    budget = policy.settings.micro_batch_tokens
    reference.engine = Engine(reference.hf, budget) if policy.engine else None
    plain = PlainPath(reference.hf, budget)
    reference.hf_path = plain if isinstance(policy.hf_path, PlainPath) else type(policy.hf_path)(plain)
    reference.path = reference.engine or reference.hf_path
    if policy.engine and reference.engine and len(frozen) == len(loading.vision_modules(policy.hf)):
        reference.engine.encode_images = policy.engine.encode_images  # with what it remembers
    return reference
