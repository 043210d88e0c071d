"""Rollouts: G sampled captions for each image.

Each caption's random numbers are drawn beforehand from its image's seed. So a caption does not depend on its batch or
its rank, and our decoding loop and Hugging Face's `generate` write the same captions, up to rounding.

Axes: B images, G captions per image, T caption tokens, R = B * G rows, V vocabulary.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from model import Model, entropy_of, generate, log_softmax
from support import batching
from support.errors import if_out_of_memory
from support.forks import Fork, Prefix

# Cross-entropy and MIXER give a caption its first tokens (teacher forcing), in `forced_ids`. GRPO never does.
FREE = -1  # in `forced_ids`: the policy chooses this token
GREEDY = -1.0  # in place of a random number: take the likeliest token


class Caption(str):
    """A caption's text. Rewards may also ask how many tokens it took, and whether it stopped by itself."""

    tokens = 0
    finished = True


@dataclass
class Rollout:
    tokens: Tensor  # [B, G, T] caption tokens only, the stop token included
    mask: Tensor  # [B, G, T] true up to each caption's length
    forced: Tensor  # [B, G, T] true where the token was given, not chosen
    logprobs: Tensor  # [B, G, T] as the sampler saw them, to check the trainer's; 0 if every token was forced
    entropy: Tensor  # [B, G, T] for the logs
    captions: list[list[Caption]]  # [B][G]

    @property
    def sampled(self) -> Tensor:
        """[B, G, T]: the tokens that the policy chose. In CapRL that is `mask`."""
        return self.mask & ~self.forced


class Choice(NamedTuple):
    """Each is [R] for one position, or [R, T] for whole captions."""

    tokens: Tensor
    logprobs: Tensor
    entropy: Tensor


def inverse_cdf(probs: Tensor, uniform: Tensor) -> Tensor:
    """Inverse-CDF sampling: torch.multinomial, with the random number given. [R, V] and [R] to [R] tokens."""
    cdf = probs.cumsum(-1, dtype=torch.float64)  # fp32 would lose the rare tokens
    point = uniform[:, None] * cdf[:, -1:]  # the total is 1 only up to rounding
    return (cdf <= point).sum(-1)  # the first token whose cdf is above the point


def choose_token(
    logits: Tensor,
    banned: Tensor,
    temperature: float,
    uniform: Tensor,
    forced_ids: Tensor,
    draw: Callable = inverse_cdf,
) -> Choice:
    """The next token of each row. `logits` is [R, V]; `uniform` and `forced_ids` are [R]."""
    logprobs = log_softmax(logits, banned, temperature)
    tokens = draw(logprobs.exp(), uniform)
    tokens = torch.where(uniform == GREEDY, logprobs.max(-1).indices, tokens)
    tokens = torch.where(forced_ids == FREE, tokens, forced_ids)
    return Choice(tokens, logprobs.gather(-1, tokens[:, None])[:, 0], entropy_of(logprobs))


@dataclass
class Sampler:
    policy: Model
    max_new_tokens: int
    temperature: float = 1.0

    def sample(
        self, prompts: Sequence[Prefix], group_size: int, seeds: Sequence[int], forced_ids: Tensor | None = None
    ) -> Rollout:
        """G captions for each prompt."""
        uniform = torch.empty(len(prompts), group_size, self.max_new_tokens, dtype=torch.float64)  # [B, G, T]
        for image, seed in enumerate(seeds):
            uniform[image].uniform_(generator=torch.Generator().manual_seed(seed))
        return self.roll_out(prompts, uniform, forced_ids)

    @torch.no_grad()
    @if_out_of_memory("lower --sampling_tokens or --max_image_tokens")
    def roll_out(self, prompts: Sequence[Prefix], uniform: Tensor, forced_ids: Tensor | None = None) -> Rollout:
        """The captions that these [B, G, T] random numbers give."""
        device = self.policy.device
        if forced_ids is None:
            forced_ids = torch.full(uniform.shape, FREE)
        uniform, forced_ids = uniform.to(device), forced_ids.to(device)
        tokens = forced_ids.clamp(min=0)
        logprobs = torch.zeros(uniform.shape, device=device)
        entropy = torch.zeros(uniform.shape, device=device)

        has_free_tokens = (
            self.until_stop(forced_ids) & (forced_ids == FREE)
        ).any()  # under cross-entropy there are none
        if has_free_tokens:
            decode = self.decode_with_engine if self.policy.engine else self.decode_with_generate
            for images, members in self.blocks(prompts, group_size=uniform.shape[1]):
                block = images, members
                choice = decode(prompts[images], uniform[block].flatten(0, 1), forced_ids[block].flatten(0, 1))
                tokens[block], logprobs[block], entropy[block] = (part.view_as(uniform[block]) for part in choice)

        mask = self.until_stop(tokens)
        return Rollout(
            tokens=torch.where(mask, tokens, 0),
            mask=mask,
            forced=mask & (forced_ids != FREE),
            logprobs=torch.where(mask, logprobs, 0),
            entropy=torch.where(mask, entropy, 0),
            captions=self.as_text(tokens, mask),
        )

    # Two ways to decode, with the same result. `uniform` and `forced_ids` are [R, T].

    def decode_with_generate(self, prompts: Sequence[Prefix], uniform: Tensor, forced_ids: Tensor) -> Choice:
        """Hugging Face runs the loop, and calls us for each token. On the plain path, each row has its own image."""
        tokens, logprobs, entropy = blank_choice(uniform)
        positions = iter(range(self.max_new_tokens))

        def logits_processor(_: Tensor, logits: Tensor) -> Tensor:
            t = next(positions)
            choice = choose_token(logits, self.policy.banned, self.temperature, uniform[:, t], forced_ids[:, t])
            tokens[:, t], logprobs[:, t], entropy[:, t] = choice
            return torch.full_like(logits, -torch.inf).scatter(1, choice.tokens[:, None], 0.0)  # leaves it no other

        group_size = len(uniform) // len(prompts)
        forks = [Fork(prompt, [[]] * group_size) for prompt in prompts]  # G branches that are empty so far
        self.policy.hf_path.generate(forks, logits_processor=[logits_processor], max_new_tokens=self.max_new_tokens)
        return Choice(tokens, logprobs, entropy)

    def decode_with_engine(self, prompts: Sequence[Prefix], uniform: Tensor, forced_ids: Tensor) -> Choice:
        """The same loop by hand. A prompt is in the KV cache once for its G rows, and a row leaves when it ends."""
        policy, engine = self.policy, self.policy.engine
        assert engine
        tokens, logprobs, entropy = blank_choice(uniform)
        ended = torch.zeros(len(uniform), dtype=torch.bool, device=policy.device)
        stop_tokens = torch.tensor(policy.stop_tokens, device=policy.device)
        choose = engine.faster(choose_token)

        with engine.prefill(prompts, len(uniform) // len(prompts), self.max_new_tokens) as cache:
            for t in range(self.max_new_tokens):
                rows = cache.rows  # those that are still being written
                choice = choose(cache.logits(), policy.banned, self.temperature, uniform[rows, t], forced_ids[rows, t])
                tokens[rows, t], logprobs[rows, t], entropy[rows, t] = choice
                ended[rows] |= (choice.tokens[:, None] == stop_tokens).any(-1)
                cache.drop(ended)
                if len(cache.rows) == 0 or t == self.max_new_tokens - 1:
                    break
                cache.append(tokens[cache.rows, t])  # one forward pass, of one token a row
        return Choice(tokens, logprobs, entropy)

    def blocks(self, prompts: Sequence[Prefix], group_size: int) -> list[tuple[slice, slice]]:
        """Slices of the B and G axes, each few enough rows for the KV cache. Usually one holds them all."""
        longest_prompt = max(len(prompt) for prompt in prompts)
        if self.policy.engine:
            per_image, per_row = longest_prompt, self.max_new_tokens
        else:
            per_image, per_row = 0, longest_prompt + self.max_new_tokens
        return batching.blocks(len(prompts), group_size, per_image, per_row, self.policy.settings.sampling_tokens)

    def until_stop(self, tokens: Tensor) -> Tensor:
        """True up to and including each caption's first stop token."""
        is_stop = torch.isin(tokens, torch.tensor(self.policy.stop_tokens, device=tokens.device)).long()
        stops_before = is_stop.cumsum(-1) - is_stop
        return stops_before == 0

    def as_text(self, tokens: Tensor, mask: Tensor) -> list[list[Caption]]:
        captions = []
        for group, lengths in zip(tokens.cpu(), mask.sum(-1).tolist()):
            captions.append([self.caption(row[:length].tolist()) for row, length in zip(group, lengths)])
        return captions

    def caption(self, tokens: list[int]) -> Caption:
        finished = tokens[-1] in self.policy.stop_tokens
        caption = Caption(self.policy.prompter.decode(tokens[:-1] if finished else tokens))
        caption.tokens = len(tokens)
        caption.finished = finished
        return caption

    # One caption per prompt and no randomness, for evaluation and SCST.

    def greedy(self, prompts: Sequence[Prefix]) -> Rollout:
        return self.roll_out(prompts, torch.full((len(prompts), 1, self.max_new_tokens), GREEDY, dtype=torch.float64))

    def beam_search(self, prompts: Sequence[Prefix], beams: int) -> Rollout:
        best = torch.full((len(prompts), 1, self.max_new_tokens), FREE)
        banned = self.policy.banned.nonzero()[:, 0].tolist()
        per_image = beams * (max(map(len, prompts), default=0) + self.max_new_tokens)
        for images, _ in batching.blocks(len(prompts), 1, 0, per_image, self.policy.settings.sampling_tokens):
            forks = [Fork(prompt, [[]]) for prompt in prompts[images]]
            found, _ = generate(
                self.policy.hf, forks, num_beams=beams, max_new_tokens=self.max_new_tokens, suppress_tokens=banned
            )
            best[images, 0, : found.shape[1]] = found
        return self.roll_out(prompts, torch.zeros(best.shape), forced_ids=best)


def blank_choice(like: Tensor) -> Choice:
    zeros = torch.zeros_like(like, dtype=torch.float32)
    return Choice(zeros.long(), zeros, zeros.clone())
