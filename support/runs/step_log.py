"""What one training step leaves in the logs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from support import ranks


class StepLog(NamedTuple):
    metrics: dict[str, Any]
    group: dict[str, Any] | None  # one group in full, as a sample
    unreadable: list[str]


def token_figures(
    loss: Tensor, logprobs: Tensor, kl: Tensor, clipped: Tensor, forced: Tensor, has_reference: bool
) -> dict[str, Tensor]:
    """Of one micro-batch: each figure, at the tokens that it applies to."""
    return {
        "loss": loss.detach(),
        "cross_entropy": -logprobs.detach()[forced],
        "kl": kl.detach()[~forced & has_reference],
        "clip_fraction": clipped[~forced],
    }


def token_means(seen: list[dict[str, Tensor]]) -> dict[str, float | None]:
    names = seen[0] if seen else ()
    return ranks.means({name: torch.cat([figures[name] for figures in seen]) for name in names})


def describe(batch: Any, rollout: Any, scores: Any, advantages: Tensor, metrics: dict[str, Any]) -> StepLog:
    rewards = scores.total  # [B, G]
    spread = rewards.amax(1) - rewards.amin(1)
    means = {
        "reward": rewards,
        **scores.parts,
        "length": rollout.mask.sum(-1),
        "truncated": torch.tensor([not caption.finished for group in rollout.captions for caption in group]),
        "identical": torch.tensor([(len(g) - len(set(g))) / (len(g) - 1) for g in rollout.captions if len(g) > 1]),
        "zero_variance_groups": spread == 0,
        "entropy": rollout.entropy[rollout.sampled],
    }
    group = None
    if batch.examples:
        image = int(spread.argmax())
        mean_advantages = advantages[image].sum(-1) / rollout.sampled[image].sum(-1).clamp(min=1)
        members = [
            {"caption": caption, "tokens": caption.tokens, "reward": reward, "advantage": advantage}
            for caption, reward, advantage in zip(
                rollout.captions[image], rewards[image].tolist(), mean_advantages.tolist()
            )
        ]
        for member, sheet in zip(members, scores.sheets[image] if scores.sheets else []):
            member["answers"] = sheet
        group = {"id": batch.examples[image].id, "captions": members}
    return StepLog(
        ranks.means(means) | dict.fromkeys(["loss", "cross_entropy", "kl", "clip_fraction"]) | metrics,
        group,
        batch.unreadable,
    )
