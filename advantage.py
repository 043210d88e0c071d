"""Numbers to per-token weights. Every method here follows the gradient  (R - b) * grad log p(token),  and they differ
only in the return R that a token is credited with and the baseline b that is taken from it.

    reinforce      R = the caption's reward          b = 0
    batch_mean     the same                          the mean reward of the step
    group          the same                          the group's mean; then divided by the group's deviation (GRPO)
    leave_one_out  the same                          the mean of the group's other captions
    greedy, beam   the same                          the reward of the greedy or beam-search caption (SCST)
    learned        the same                          predicted from the state before the token (MIXER)
    monte_carlo    Q: the mean reward of K           predicted from the state before the token
                   completions from this token on
    q_difference   Q                                 Q before the token (VinePPO)

Axes: B images, G captions per image, T caption tokens, J spans per caption, K completions per span.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from model import Model, Prefix
from rollout import FREE, Caption, Rollout, Sampler
from support import ranks
from support.batching import derive_seed
from support.optimizer import Optimizer

Kind = Literal[
    "group", "leave_one_out", "reinforce", "batch_mean", "greedy", "beam", "learned", "monte_carlo", "q_difference"
]
Score = Callable[[list[list[Caption]]], Tensor]  # captions of this step's images to their rewards


def centred(rewards: Tensor) -> Tensor:
    rewards = rewards - rewards[:, :1]  # so that equal rewards give exactly 0: the mean of 17/18s is not 17/18
    return rewards - rewards.mean(1, keepdim=True)


def group_relative(rewards: Tensor) -> Tensor:
    """(r - mean) / (std + eps) within each group."""
    deviations = centred(rewards)
    variance = deviations.square().sum(1, keepdim=True) / (rewards.shape[1] - 1)
    return deviations / (variance.sqrt() + 1e-4)


def leave_one_out(rewards: Tensor) -> Tensor:
    """r - the mean of the others, which is G / (G - 1) * (r - mean)."""
    return centred(rewards) * rewards.shape[1] / (rewards.shape[1] - 1)


class LearnedBaseline:
    """A small network that predicts a token's return from the policy's state before that token."""

    def __init__(self, policy: Model, warmup_steps: int, seed: int) -> None:
        self.policy, self.warmup_steps = policy, warmup_steps
        torch.manual_seed(seed)
        width = policy.state_size
        layers = nn.LayerNorm(width, elementwise_affine=False), nn.Linear(width, 64), nn.Tanh(), nn.Linear(64, 1)
        self.network = nn.Sequential(*layers).to(policy.device)
        self.optimizer = Optimizer(self.network)

    def subtract(self, returns: Tensor, prompts: Sequence[Prefix], rollout: Rollout, step: int) -> Tensor:
        """returns - baseline, [B, G, T]. The network then learns from these returns, by squared error."""
        returns = returns.to(rollout.logprobs).expand(rollout.mask.shape)
        advantages = torch.zeros_like(rollout.logprobs)
        tokens = max(1, ranks.total(int(rollout.sampled.sum())))
        for mask in self.policy.micro_batches(prompts, rollout.mask & rollout.sampled.any(-1, keepdim=True)):
            with torch.no_grad():
                states = self.policy.caption_states(prompts, rollout.tokens, mask)
            error = (returns[mask] - self.network(states.float())[:, 0]) * rollout.sampled[mask]
            (error.square().sum() / tokens).backward()
            advantages[mask] = error.detach()
        self.optimizer.step(lr=1e-3)
        return advantages * (step >= self.warmup_steps)  # the policy waits until the baseline is of some use


@dataclass
class Estimator:
    kind: Kind
    sampler: Sampler
    beams: int = 3
    completions: int = 3
    stride: int = 1
    baseline: LearnedBaseline | None = None

    def __call__(
        self,
        rewards: Tensor,
        rollout: Rollout,
        prompts: Sequence[Prefix],
        seeds: Sequence[int],
        score: Score,
        step: int,
    ) -> Tensor:
        """rewards [B, G] to advantages that broadcast to [B, G, T]."""
        match self.kind:
            case "group":
                return group_relative(rewards)[..., None]
            case "leave_one_out":
                return leave_one_out(rewards)[..., None]
            case "reinforce":
                return rewards[..., None]
            case "batch_mean":
                return (rewards - (ranks.means({"reward": rewards})["reward"] or 0))[..., None]
            case "greedy":
                return (rewards - score(self.sampler.greedy(prompts).captions))[..., None]
            case "beam":
                return (rewards - score(self.sampler.beam_search(prompts, self.beams).captions))[..., None]
            case "learned" if self.baseline:
                return self.baseline.subtract(rewards[..., None], prompts, rollout, step)
            case "monte_carlo" if self.baseline:
                _, after = self.q_values(rewards, rollout, prompts, seeds, score, from_empty=False)
                return self.baseline.subtract(after, prompts, rollout, step)
            case "q_difference":
                before, after = self.q_values(rewards, rollout, prompts, seeds, score, from_empty=True)
                return after - before
        raise ValueError(f"no estimator {self.kind}")

    def q_values(
        self,
        rewards: Tensor,
        rollout: Rollout,
        prompts: Sequence[Prefix],
        seeds: Sequence[int],
        score: Score,
        from_empty: bool,
    ) -> tuple[Tensor, Tensor]:
        """Q before and after the span of `stride` tokens that each token is in: two of [B, G, T].

        Q of a caption's first t tokens is the mean reward of K completions of them; at its end, the caption's own.
        """
        tokens, lengths = rollout.tokens.cpu(), rollout.mask.sum(-1).cpu()
        images, group_size, max_length = tokens.shape
        q = rewards[..., None].expand(images, group_size, max_length // self.stride + 2).clone()  # [B, G, J + 1]
        spans = torch.arange(q.shape[2])[int(not from_empty) :]
        spans = spans[spans * self.stride < max(lengths.flatten().tolist(), default=0)]
        if len(spans):
            cuts = (spans * self.stride).repeat_interleave(self.completions)  # [J * K]
            needed = cuts < lengths[..., None]  # [B, G, J * K]
            kept = (torch.arange(max_length) < cuts[:, None]) | rollout.forced.cpu()[:, :, None]
            forced = torch.where(kept, tokens[:, :, None], FREE)  # [B, G, J * K, T]
            forced[~needed] = self.sampler.policy.stop_tokens[0]  # past the caption's end: these rows leave at once
            seeds = [derive_seed(seed, "completions") for seed in seeds]
            completions = self.sampler.sample(prompts, group_size * len(cuts), seeds, forced.flatten(1, 2)).captions
            for image, row in (~needed).flatten(1).nonzero().tolist():
                completions[image][row] = rollout.captions[image][row // len(cuts)]
            means = score(completions).view(images, group_size, len(spans), self.completions).mean(-1)
            q[..., spans] = torch.where(needed[..., :: self.completions], means, q[..., spans])
        span = torch.arange(max_length) // self.stride
        return q[..., span], q[..., span + 1]
