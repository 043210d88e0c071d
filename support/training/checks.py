"""What follows from the settings and the loss, and what does not go together."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from support.errors import UserError
from support.runs import checkpoints, validity

if TYPE_CHECKING:
    from train_grpo import Losses, Settings, Tokens


def begun_with(settings: "Settings") -> validity.Identity:
    """The identity of the run that `out` holds, if it has saved anything."""
    out = Path(settings.out)
    if not checkpoints.listed(out) and not checkpoints.step_of(out / "final"):
        return {}
    return checkpoints.read_manifest(out / "run.json").get("identity", {})


def implied_defaults(settings: "Settings") -> dict[str, Any]:
    """Those with which each term of the reward acts. A run that has begun keeps its own."""
    implied = {"length_free": 0, "length_limit": settings.max_new_tokens}
    implied["cannot_answer"] = "wrong" in settings.reward_terms
    earlier = begun_with(settings)
    return {name: earlier.get(name, value) for name, value in implied.items()}


def check_settings(settings: "Settings") -> None:
    terms = settings.reward_terms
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
