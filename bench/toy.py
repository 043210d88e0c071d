"""A policy small enough to enumerate, on which the real estimators' bias and variance can be measured.

    python -m bench.toy

It has three tokens, the last of which stops, and captions of up to three. Its probabilities are multiples of 1/4, so 64
equally likely triples of random numbers give every caption with its exact probability.
"""

from itertools import product
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from advantage import Estimator, EstimatorSettings
from reward import Scores
from rollout import FREE, Caption, Rollout
from support.forks import Batch
from train_grpo import group_relative

STOP, LENGTH = 2, 3
GRID = (torch.tensor(list(product(range(4), repeat=LENGTH))) + 0.5) / 4  # [64, T]
# One distribution per position and previous token. Their logits are the parameters.
PROBS = torch.tensor([[2, 1, 1], [1, 2, 1], [1, 1, 2]], dtype=torch.float64)[[0, 0, 1, 2, 2, 0]].view(LENGTH, 2, 3) / 4
REWARDS = torch.rand(3**LENGTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def score(captions: list[list[Caption]]) -> Tensor:
    return REWARDS[torch.tensor([[int(caption) for caption in group] for group in captions])]


class ToySampler:
    """With `exact`, each run of 64 rows goes through the grid, so that a mean over 64 completions has no noise."""

    policy = SimpleNamespace(stop_tokens=[STOP])

    def __init__(self, exact: bool) -> None:
        self.exact, self.generator = exact, torch.Generator().manual_seed(0)

    def sample(self, prompts: Any, group_size: int, seeds: Any, forced: Tensor | None = None) -> Rollout:
        if self.exact:
            return self.run(GRID.repeat(len(prompts), group_size // len(GRID), 1), forced)
        return self.run(torch.rand(len(prompts), group_size, LENGTH, generator=self.generator), forced)

    def greedy(self, prompts: Any) -> Rollout:
        return self.run(torch.zeros(len(prompts), 1, LENGTH), torch.tensor([0, 1, 0]).expand(len(prompts), 1, -1))

    def run(self, uniform: Tensor, forced: Tensor | None = None) -> Rollout:
        forced = torch.full(uniform.shape, FREE) if forced is None else forced
        tokens, mask = torch.zeros_like(forced), torch.ones_like(forced, dtype=torch.bool)
        for t in range(LENGTH):
            mask[..., t] = (tokens != STOP).all(-1)
            drawn = (uniform[..., t, None] > PROBS[t, tokens[..., t - 1] % 2].cumsum(-1)).sum(-1)
            tokens[..., t] = torch.where(forced[..., t] == FREE, drawn, forced[..., t]) * mask[..., t]
        captions = [
            [Caption(code) for code in group] for group in (tokens * 3 ** torch.arange(LENGTH)).sum(-1).tolist()
        ]
        return Rollout(tokens, mask, mask & (forced != FREE), mask * 0.0, mask * 0.0, captions)


def logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    previous = torch.cat([tokens[..., :1] * 0, tokens[..., :-1] % 2], -1)
    return logits.log_softmax(-1)[torch.arange(LENGTH), previous, tokens]


def exact_gradient() -> Tensor:
    """Of the expected reward, by summing over captions."""
    logits, expected = PROBS.log().requires_grad_(), torch.zeros(())
    for caption in {tokens[: [*tokens, STOP].index(STOP) + 1] for tokens in product(range(3), repeat=LENGTH)}:
        padded = torch.tensor([*caption, 0, 0][:LENGTH])
        probability = logprobs(logits, padded)[: len(caption)].sum().exp()
        expected = expected + probability * REWARDS[(padded * 3 ** torch.arange(LENGTH)).sum()]
    return torch.autograd.grad(expected, logits)[0].flatten()


class StateBaseline:
    """Stands in for the learned baseline: a fixed function of the state before the token."""

    def subtract(self, returns: Tensor, rollout: Rollout, batch: Batch) -> Tensor:
        return returns - REWARDS.mean() - 0.02 * (rollout.tokens.cumsum(-1) - rollout.tokens)


def advantages_of(kind: Any, rollout: Rollout, sampler: Any, **options: Any) -> Tensor:
    rewards = score(rollout.captions)
    if kind == "group":
        return group_relative(rewards)[..., None]
    options.setdefault("stride", 1)
    reward: Any = lambda _, captions: Scores(score(captions))  # noqa: E731
    with patch("advantage.LearnedBaseline", lambda *_: StateBaseline()):
        estimator = Estimator(EstimatorSettings(out="", advantage=kind, **options), sampler, reward)
    if kind == "batch_mean":  # each group is a step of its own
        return torch.cat([estimator(row[None], rollout, Batch()) for row in rewards])
    groups: Any = [0] * len(rewards)
    return estimator(rewards, rollout, Batch(prompts=groups, seeds=groups))


def estimates(kind: Any, rollout: Rollout, sampler: Any, **options: Any) -> Tensor:
    """[groups, parameters]: the gradient that each group would give, with constant averaging."""
    advantages = advantages_of(kind, rollout, sampler, **options)

    def objective(logits: Tensor, tokens: Tensor, weights: Tensor) -> Tensor:
        return (weights * logprobs(logits, tokens)).sum() / len(tokens)

    per_group = torch.vmap(torch.func.grad(objective), (None, 0, 0))
    return per_group(PROBS.log(), rollout.tokens, advantages * rollout.mask).flatten(1)


def main() -> None:
    sampler, truth, groups = ToySampler(exact=False), exact_gradient(), 40_000
    rollout = sampler.sample(range(groups), 4, None)
    print("Groups of 4, K = 3. Both figures are relative to the exact gradient's norm.\n")
    print(
        "| `advantage` | Variance | Bias | Noise in the bias | Cosine with the exact gradient |\n|---|---|---|---|---|"
    )
    for kind in (
        "reinforce",
        "batch_mean",
        "group",
        "leave_one_out",
        "greedy",
        "learned",
        "monte_carlo",
        "q_difference",
    ):
        gradients = estimates(kind, rollout, sampler) / truth.norm()
        mean, variance = gradients.mean(0), gradients.var(0).sum()
        bias, cosine = (mean - truth / truth.norm()).norm(), torch.cosine_similarity(mean, truth, 0)
        print(f"| `{kind}` | {variance:.2f} | {bias:.3f} | {(variance / groups).sqrt():.3f} | {cosine:.4f} |")


if __name__ == "__main__":
    main()
