"""Prompts to captions: the sampler.

Each caption's random numbers are drawn beforehand from its image's seed. So a caption does not depend on its batch or
its rank, and our decoding loop and Hugging Face's `generate` write the same captions.

Axes: B images, G captions per image, T caption tokens, R = B * G rows, V vocabulary.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from engine import cpu_kernels
from engine.compiling import compiled_on_gpu
from model import Model, Prefix, log_softmax
from support.errors import if_out_of_memory

FREE = -1  # in `forced`: the policy chooses this token
GREEDY = -1.0  # in place of a random number: take the likeliest token
PAGE = 256  # tokens


class Caption(str):
    """A caption's text. Rewards may also ask how many tokens it took, and whether it stopped by itself."""

    tokens = 0
    finished = True


@dataclass
class Rollout:
    tokens: Tensor  # [B, G, T] caption tokens only, the stop token included
    mask: Tensor  # [B, G, T] true up to each caption's length
    forced: Tensor  # [B, G, T] true where the token was given, not chosen
    logprobs: Tensor  # [B, G, T] as the sampler saw them
    entropy: Tensor  # [B, G, T]
    captions: list[list[Caption]]

    @property
    def sampled(self) -> Tensor:
        return self.mask & ~self.forced


def pick(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Lays each row's weights end to end. Returns the one that `uniform` [R, 1] falls in, and where in it: [R, 1]."""
    ends = weights.cumsum(-1, dtype=torch.float64)  # fp32 would lose the rare tokens
    point = uniform.clamp(0, 1 - 1e-15) * ends[:, -1:]
    index = (ends[:, :-1] <= point).sum(-1, keepdim=True)
    return index, 1 - (ends.gather(-1, index) - point) / weights.gather(-1, index)


def draw(probs: Tensor, uniform: Tensor) -> Tensor:
    """pick(probs), in two short steps: a page of the vocabulary, then a token on it. [R, V] and [R] to [R]."""
    pages = F.pad(probs, (0, -probs.shape[1] % PAGE)).unflatten(1, (-1, PAGE))
    page, within = pick(pages.sum(-1), uniform[:, None])
    token, _ = pick(pages.gather(1, page[..., None].expand(-1, 1, PAGE))[:, 0], within)
    return (page * PAGE + token)[:, 0]


@compiled_on_gpu
def choose(logits: Tensor, banned: Tensor, temperature: float, uniform: Tensor, forced: Tensor) -> Tensor:
    """The next token of each row, with its log-probability and the distribution's entropy: [R, 3]."""
    logprobs = log_softmax(logits, banned, temperature)  # [R, V]
    probs = logprobs.exp()
    token = torch.where(uniform == GREEDY, logprobs.max(-1).indices, draw(probs, uniform))
    token = torch.where(forced == FREE, token, forced)
    entropy = -(probs * logprobs.clamp(min=-1e4)).sum(-1)
    return torch.stack([token, logprobs.gather(-1, token[:, None])[:, 0], entropy], -1)


@dataclass
class Sampler:
    policy: Model
    max_new_tokens: int
    temperature: float = 1.0
    kind: str = "fast"
    token_budget: int = 300_000

    def sample(
        self, prompts: Sequence[Prefix], group_size: int, seeds: Sequence[int], forced: Tensor | None = None
    ) -> Rollout:
        """G captions per prompt. `forced` [B, G, T] gives each the tokens that it must start with, then FREE."""
        uniform = torch.empty(len(prompts), group_size, self.max_new_tokens, dtype=torch.float64)
        for numbers, seed in zip(uniform, seeds):
            numbers.uniform_(generator=torch.Generator().manual_seed(seed))
        return self.run(prompts, uniform, forced)

    def greedy(self, prompts: Sequence[Prefix]) -> Rollout:
        return self.run(prompts, torch.full((len(prompts), 1, self.max_new_tokens), GREEDY, dtype=torch.float64), None)

    def beam_search(self, prompts: Sequence[Prefix], beams: int) -> Rollout:
        forced = torch.full((len(prompts), 1, self.max_new_tokens), FREE)
        banned = self.policy.banned.nonzero()[:, 0].tolist()
        for images, _ in self.blocks(prompts, beams, shared=False, split_groups=False):
            forks = [(prompt, [[]]) for prompt in prompts[images]]  # type: ignore[var-annotated]
            options = {"num_beams": beams, "max_new_tokens": self.max_new_tokens, "suppress_tokens": banned}
            best = self.policy.generate(forks, **options).sequences
            forced[images, 0, : best.shape[1]] = best
        return self.run(prompts, torch.zeros(forced.shape), forced)

    def reference_starts(
        self, references: Sequence[Sequence[str]], group_size: int, seeds: Sequence[int], tokens: int
    ) -> Tensor:
        """`forced` for captions that start with the first `tokens` tokens of their image's references, in turn."""
        forced = torch.full((len(references), group_size, self.max_new_tokens), FREE)
        for image, member in product(range(len(references) if tokens else 0), range(group_size)):
            text = references[image][(seeds[image] + member) % len(references[image])]
            start = [*self.policy.prompter.encode_reply(text), self.policy.stop_tokens[0]]
            start = start[: min(tokens, self.max_new_tokens)]
            forced[image, member, : len(start)] = torch.tensor(start)
        return forced

    # The two ways to decode. Both take uniform and forced as [R, T], and return what `choose` gave: [R, T, 3].

    def decode_with_generate(self, prompts: Sequence[Prefix], uniform: Tensor, forced: Tensor) -> Tensor:
        """The plain way: every row is a sequence of its own, with its own copy of the image."""
        steps: list[Tensor] = []

        def take_over(_: Tensor, logits: Tensor) -> Tensor:
            t = len(steps)
            steps.append(choose(logits, self.policy.banned, self.temperature, uniform[:, t], forced[:, t]))
            return torch.full_like(logits, -torch.inf).scatter(1, steps[t][:, :1].long(), 0.0)  # leave no other choice

        forks = [(prompt, [[]] * (len(uniform) // len(prompts))) for prompt in prompts]  # type: ignore[var-annotated]
        self.policy.generate(forks, logits_processor=[take_over], max_new_tokens=self.max_new_tokens)
        return torch.stack(steps, 1)

    def decode_shared(self, prompts: Sequence[Prefix], uniform: Tensor, forced: Tensor) -> Tensor:
        """The fast way: each prompt is run and stored once, and a row leaves the batch when its caption ends."""
        policy = self.policy
        steps = torch.zeros(*uniform.shape, 3, device=policy.device)
        stop_tokens = torch.tensor(policy.stop_tokens, device=policy.device)
        rows = torch.arange(len(uniform), device=policy.device)  # those still in the batch
        ended = torch.zeros_like(rows, dtype=torch.bool)

        cache, states = policy.prefill(prompts, len(uniform) // len(prompts), self.max_new_tokens)
        with torch.inference_mode():
            for t in range(self.max_new_tokens):
                step = choose(policy.logits(states), policy.banned, self.temperature, uniform[rows, t], forced[rows, t])
                steps[rows, t] = step
                token = step[:, 0].long()
                ended |= (token[:, None] == stop_tokens).any(-1)
                kept = cache.drop(ended)
                rows, token, ended = rows[kept], token[kept], ended[kept]
                if len(rows) == 0 or t == self.max_new_tokens - 1:
                    break
                states = cache.advance(token, policy.decode_step)
        return steps

    @torch.no_grad()
    @if_out_of_memory("lower --sampling_tokens or --max_image_tokens")
    def run(self, prompts: Sequence[Prefix], uniform: Tensor, forced: Tensor | None) -> Rollout:
        device = self.policy.device
        uniform = uniform.to(device)
        forced = torch.full(uniform.shape, FREE, device=device) if forced is None else forced.to(device)
        steps = torch.zeros(*uniform.shape, 3, device=device)
        steps[..., 0] = forced.clamp(min=0)

        shared = self.kind == "fast" and self.policy.shared
        decode = self.decode_shared if shared else self.decode_with_generate
        if (self.until_stop(forced) & (forced == FREE)).any():  # cross-entropy leaves nothing to choose
            for block in self.blocks(prompts, uniform.shape[1], shared):
                with cpu_kernels.packed_weights(self.policy.hf):
                    decoded = decode(prompts[block[0]], uniform[block].flatten(0, 1), forced[block].flatten(0, 1))
                steps[block][:, :, : decoded.shape[1]] = decoded.unflatten(0, uniform[block].shape[:2])

        mask = self.until_stop(steps[..., 0].long())
        tokens, logprobs, entropy = torch.where(mask[..., None], steps, 0).unbind(-1)
        captions = [
            [self.caption(caption[:length].tolist()) for caption, length in zip(group, lengths)]
            for group, lengths in zip(tokens.long().cpu(), mask.sum(-1).tolist())
        ]
        return Rollout(tokens.long(), mask, mask & (forced != FREE), logprobs, entropy, captions)

    def blocks(
        self, prompts: Sequence[Prefix], group_size: int, shared: bool, split_groups: bool = True
    ) -> list[tuple[slice, slice]]:
        """Slices of the B and G axes whose keys and values fit the token budget."""
        prompt = max(map(len, prompts), default=0)
        per_image, per_row = (prompt, self.max_new_tokens) if shared else (0, prompt + self.max_new_tokens)
        rows = min(group_size, max(1, (self.token_budget - per_image) // per_row)) if split_groups else group_size
        images = max(1, self.token_budget // (per_image + rows * per_row))
        starts = product(range(0, len(prompts), images), range(0, group_size, rows))
        return [(slice(image, image + images), slice(row, row + rows)) for image, row in starts]

    def until_stop(self, tokens: Tensor) -> Tensor:
        """True up to and including the first stop token. Padding may be a stop token too, so it cannot tell."""
        stops = torch.isin(tokens, torch.tensor(self.policy.stop_tokens, device=tokens.device)).long()
        return stops.cumsum(-1) - stops == 0

    def caption(self, tokens: list[int]) -> Caption:
        finished = tokens[-1] in self.policy.stop_tokens
        caption = Caption(self.policy.prompter.decode(tokens[:-1] if finished else tokens))
        caption.tokens, caption.finished = len(tokens), finished
        return caption
