"""Optional reading: the methods that came before GRPO. CapRL needs nothing from this file.

Each follows the policy gradient  (R - b) * grad log p(token).  They differ in the return R that a token is credited
with, and in the baseline b that is taken from it. R - b is the advantage.

    reinforce      R = the caption's reward          b = 0
    batch_mean     the same                          the mean reward of the step
    leave_one_out  the same                          the mean of the group's other captions
    greedy, beam   the same                          the reward of the greedy or beam-search caption (SCST)
    learned        the same                          predicted from the state before the token (MIXER)
    monte_carlo    Q: the mean reward of K           predicted from the state before the token
                   completions from this token on
    q_difference   Q                                 Q before the token (VinePPO)

GRPO's own, `group`, is in train_grpo.py. Cross-entropy and MIXER also force a caption's start: see `forced_starts`.

Axes: B images, G captions per image, T caption tokens, N tokens in a micro-batch, J spans per caption, K completions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn

from engine.shared import covers
from model import Model, caption_forks
from reward import Reward
from rollout import FREE, Caption, Rollout, Sampler
from support import ranks
from support.batching import derive_seed
from support.forks import Batch, Prefix, padded_batch
from support.optimizer import Optimizer
from support.settings import CommonSettings, setting

if TYPE_CHECKING:
    from train_grpo import Settings

Kind = Literal[
    "group", "leave_one_out", "reinforce", "batch_mean", "greedy", "beam", "learned", "monte_carlo", "q_difference"
]


@dataclass(kw_only=True)
class EstimatorSettings(CommonSettings):
    advantage: Kind = setting(
        "group", "the advantage estimator: group is GRPO's, and advantage.py has the rest", section="Older methods"
    )
    beams: int = setting(3, "beam width of the `beam` estimator's baseline caption", least=2)
    completions: int = setting(3, "K, the completions behind each Monte-Carlo estimate of Q", least=1)
    stride: int = setting(4, "tokens between Monte-Carlo estimates of Q", least=1)
    baseline_warmup: int = setting(5, "steps for which a learned baseline trains before the policy does")
    forced_tokens: int = setting(0, "captions start with this many tokens of a reference, learnt by cross-entropy")
    forced_shrink: float = setting(0.0, "tokens by which the forced start shrinks at each step (MIXER)")


def leave_one_out(rewards: Tensor) -> Tensor:
    """r - the mean of the others, which is G / (G - 1) * (r - mean). [B, G] to [B, G]."""
    group_size = rewards.shape[1]
    rewards = rewards - rewards[:, :1]  # so that equal rewards give exactly 0
    return (rewards - rewards.mean(1, keepdim=True)) * group_size / (group_size - 1)


class Estimator:
    def __init__(self, settings: EstimatorSettings, sampler: Sampler, reward: Reward) -> None:
        self.settings = settings
        self.sampler = sampler
        self.reward = reward
        self.baseline = None
        if settings.advantage in ("learned", "monte_carlo"):
            self.baseline = LearnedBaseline(sampler.policy, settings.baseline_warmup, settings.seed)

    def __call__(self, rewards: Tensor, rollout: Rollout, batch: Batch) -> Tensor:
        """[B, G] rewards to advantages that broadcast to [B, G, T]."""
        match self.settings.advantage:
            case "leave_one_out":
                return leave_one_out(rewards)[..., None]
            case "reinforce":
                return rewards[..., None]
            case "batch_mean":
                return (rewards - (ranks.mean(rewards) or 0))[..., None]
            case "greedy":
                greedy = self.sampler.greedy(batch.prompts)
                return (rewards - self.score(greedy.captions, batch))[..., None]
            case "beam":
                best = self.sampler.beam_search(batch.prompts, self.settings.beams)
                return (rewards - self.score(best.captions, batch))[..., None]
            case "learned" if self.baseline:
                return self.baseline.subtract(rewards[..., None], rollout, batch)
            case "monte_carlo" if self.baseline:
                _, after = self.q_values(rewards, rollout, batch, first_span=1)
                return self.baseline.subtract(after, rollout, batch)
            case "q_difference":
                before, after = self.q_values(rewards, rollout, batch, first_span=0)
                return after - before
        raise ValueError(f"no estimator {self.settings.advantage}")

    def score(self, captions: list[list[Caption]], batch: Batch) -> Tensor:
        """The rewards of further captions of the same images."""
        return self.reward(batch.examples, captions).total

    def q_values(self, rewards: Tensor, rollout: Rollout, batch: Batch, first_span: int) -> tuple[Tensor, Tensor]:
        """Q before and after the span of `stride` tokens that each token is in: two of [B, G, T].

        Q is estimated at the start of each span from `first_span` on. At the caption's end it is the caption's reward.
        """
        stride = self.settings.stride
        images, group_size, max_length = rollout.tokens.shape
        lengths = rollout.mask.sum(-1).cpu()  # [B, G]
        longest = max(lengths.flatten().tolist(), default=0)

        q = rewards[..., None].expand(images, group_size, max_length // stride + 2).clone()  # [B, G, J + 1]
        spans = torch.tensor(range(first_span, math.ceil(longest / stride)), dtype=torch.long)
        if len(spans) > 0:
            starts = spans * stride
            inside_caption = starts < lengths[..., None]  # [B, G, spans]
            estimates = self.mean_completion_rewards(rollout, batch, starts)
            q[..., spans] = torch.where(inside_caption, estimates, q[..., spans])
        span_of_token = torch.arange(max_length) // stride
        return q[..., span_of_token], q[..., span_of_token + 1]

    def mean_completion_rewards(self, rollout: Rollout, batch: Batch, starts: Tensor) -> Tensor:
        """[B, G, J]: for each of J lengths, the mean reward of K completions of that much of each caption."""
        images, group_size, max_length = rollout.tokens.shape
        kept_lengths = starts.repeat_interleave(self.settings.completions)  # [J * K]
        kept = torch.arange(max_length) < kept_lengths[:, None]  # [J * K, T]
        kept = kept | rollout.forced.cpu()[:, :, None]  # [B, G, J * K, T]
        forced = torch.where(kept, rollout.tokens.cpu()[:, :, None], FREE)
        past_the_end = kept_lengths >= rollout.mask.sum(-1).cpu()[..., None]  # [B, G, J * K]
        forced[past_the_end] = self.sampler.policy.stop_tokens[0]  # these rows leave the batch at once

        seeds = [derive_seed(seed, "completions") for seed in batch.seeds]
        rows = group_size * len(kept_lengths)
        completions = self.sampler.sample(batch.prompts, rows, seeds, forced.flatten(1, 2)).captions
        for image, row in past_the_end.flatten(1).nonzero().tolist():  # the reward gets no empty caption
            completions[image][row] = rollout.captions[image][row // len(kept_lengths)]
        return self.score(completions, batch).view(images, group_size, len(starts), -1).mean(-1)


class LearnedBaseline:
    """A small network that predicts a token's return from the policy's state before that token."""

    def __init__(self, policy: Model, warmup_steps: int, seed: int) -> None:
        self.policy = policy
        self.warmup_steps = warmup_steps
        # In a family that we do not know, the logits stand in for the hidden state.
        self.reads_logits = not covers(policy.hf.config)
        width = len(policy.banned) if self.reads_logits else policy.hf.lm_head.in_features
        torch.manual_seed(seed)
        self.network = nn.Sequential(
            nn.LayerNorm(width, elementwise_affine=False),
            nn.Linear(width, 64),
            nn.Tanh(),
            nn.Linear(64, 1),
        ).to(policy.device)
        self.optimizer = Optimizer(self.network)

    def subtract(self, returns: Tensor, rollout: Rollout, batch: Batch) -> Tensor:
        """returns - baseline, [B, G, T]. The network then learns from these returns, by squared error."""
        returns = returns.to(rollout.logprobs).expand(rollout.mask.shape)
        advantages = torch.zeros_like(rollout.logprobs)
        sampled_tokens = max(1, ranks.total(int(rollout.sampled.sum())))
        has_sampled_token = rollout.sampled.any(-1, keepdim=True)
        for mask in self.policy.micro_batches(batch.prompts, rollout.mask & has_sampled_token):
            states = self.states(batch.prompts, rollout.tokens, mask)
            predicted = self.network(states.float())[:, 0]  # [N]
            error = (returns[mask] - predicted) * rollout.sampled[mask]
            (error.square().sum() / sampled_tokens).backward()
            advantages[mask] = error.detach()
        self.optimizer.step(lr=1e-3)
        if batch.step < self.warmup_steps:  # the policy waits until the baseline is of some use
            return torch.zeros_like(advantages)
        return advantages

    @torch.no_grad()
    def states(self, prompts: Sequence[Prefix], tokens: Tensor, mask: Tensor) -> Tensor:
        """[N, width]: the policy's state before each token of tokens[mask]."""
        policy = self.policy
        forks = caption_forks(prompts, tokens, mask)
        if policy.engine or self.reads_logits:  # the engine's pass ends at the hidden state, the plain one at logits
            return policy.path.forward(forks)
        states = []
        for fork in forks:
            inputs = padded_batch([fork], policy.hf, side="right")
            hidden = policy.hf.base_model(**inputs, use_cache=False).last_hidden_state
            for row, branch in zip(hidden[:, len(fork.prefix) - 1 :], fork.branches):
                states.append(row[: 1 + len(branch)])
        return torch.cat(states)


def forced_starts(policy: Model, batch: Batch, settings: "Settings") -> Tensor | None:
    """[B, G, T]: the tokens of a reference that each caption must start with, and then FREE.

    Cross-entropy forces the whole reference. MIXER forces a start that shrinks, and samples the rest.
    """
    length = math.ceil(settings.forced_tokens - settings.forced_shrink * batch.step)
    length = min(length, settings.max_new_tokens)
    if length <= 0:
        return None
    forced = torch.full((len(batch.examples), settings.group_size, settings.max_new_tokens), FREE)
    for image, (example, seed) in enumerate(zip(batch.examples, batch.seeds)):
        for member in range(settings.group_size):  # the group's captions take the references in turn
            reference = example.captions[(seed + member) % len(example.captions)]
            tokens = [*policy.prompter.encode_reply(reference), policy.stop_tokens[0]][:length]
            forced[image, member, : len(tokens)] = torch.tensor(tokens)
    return forced
