"""The KV cache: keys and values for decoding, with each prompt's stored once for all its rows.

Axes: L layers, B prompts, G captions per prompt, R rows still decoding, K key heads, Q query heads per key head,
P prompt tokens, T caption tokens, D head size, H hidden size.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.attention import Branches
from engine.layers import Attend
from engine.switches import DECODE_KERNEL, ON
from support.batching import round_up

if TYPE_CHECKING:
    from engine.shared import Engine

# A CUDA graph serves one shape, so on a GPU the shapes are rounded up to a few. Asking which rows have ended makes the
# host wait for the device, so it is asked seldom.
ROW_BUCKET, TOKEN_BUCKET, DROP_EVERY = (16, 256, 16) if torch.cuda.is_available() else (1, 1, 1)

Step = Callable[[], Tensor]


def row_bucket(rows: int) -> int:
    """The last few captions take most of the steps, so they get a bucket of their own."""
    few = min(ROW_BUCKET, 4)
    return round_up(rows, few if rows <= few else ROW_BUCKET)


def scores(query: Tensor, keys: Tensor) -> Tensor:
    """[X, queries, D] and [X, keys, D] to [X, queries, keys] in fp32: Qwen's scores are too large for bf16."""
    if keys.dtype == torch.float32:
        return torch.bmm(query, keys.mT)
    return torch.bmm(query, keys.mT, out_dtype=torch.float32)


def regroup(x: Tensor, indices: Tensor) -> Tensor:
    """Picks from the first two axes, counted as one."""
    return F.embedding(indices, x.flatten(0, 1))


class LayerCache(NamedTuple):
    prompts: Tensor  # [2, B * K, P, D] keys and values
    captions: Tensor  # [2, R * K, T, D]
    step: Tensor  # [1] where this token's key goes
    by_prompt: Tensor  # [B * K, G * Q] gathers a group's queries, so that they read its prompt in one product
    by_row: Tensor  # [R * K, Q] the way back
    mask: Tensor  # [R * K, 1, P + T] 0 or -inf

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Attention for one new token per row. query: [R, K * Q, D]; key and value: [R, K, D]."""
        dtype = self.captions.dtype
        new_entry = torch.cat([key, value]).view(2, -1, 1, key.shape[2])
        self.captions.index_copy_(2, self.step, new_entry.to(dtype))
        prompt_keys, prompt_values = self.prompts.unbind()
        keys, values = self.captions.unbind()

        q = query.unflatten(1, (key.shape[1], -1)).flatten(0, 1).to(dtype)  # [R * K, Q, D]
        on_prompt = regroup(scores(regroup(q, self.by_prompt), prompt_keys), self.by_row)  # [R * K, Q, P]
        on_both = torch.cat([on_prompt, scores(q, keys)], -1)
        weights = self.mask.add(on_both, alpha=scale).softmax(-1).to(dtype)
        on_prompt, on_caption = weights.split_with_sizes([prompt_keys.shape[1], keys.shape[1]], -1)

        from_prompt = regroup(torch.bmm(regroup(on_prompt, self.by_prompt), prompt_values), self.by_row)
        from_caption = torch.bmm(on_caption, values)
        return (from_prompt + from_caption).to(query.dtype).view(query.shape)


class Sizes(NamedTuple):
    layers: int
    key_heads: int
    queries: int  # per key head
    head_size: int
    prompts: int
    group_size: int
    prompt_tokens: int
    new_tokens: int

    @property
    def prompt_shape(self) -> torch.Size:
        """[L, 2, B, K, P, D]"""
        return torch.Size([self.layers, 2, self.prompts, self.key_heads, self.prompt_tokens, self.head_size])

    @property
    def caption_shape(self) -> torch.Size:
        """[L, 2, B * G, K, T, D]"""
        rows = self.prompts * self.group_size
        return torch.Size([self.layers, 2, rows, self.key_heads, self.new_tokens, self.head_size])

    @property
    def numbers(self) -> int:
        return self.prompt_shape.numel() + self.caption_shape.numel()


class KVCache:
    """Every tensor that a step reads or writes keeps its address, which is what lets a CUDA graph replay it."""

    def __init__(self, engine: "Engine", sizes: Sizes, storage: Tensor, run: Callable[[object, Step], Tensor]) -> None:
        """`run` takes a step's shape and the step, and runs it or replays it."""
        self.engine = engine
        self.sizes = sizes
        self.run = run
        prompt_part, caption_part = storage[: sizes.numbers].tensor_split([sizes.prompt_shape.numel()])
        self.prompt_states = prompt_part.view(sizes.prompt_shape)
        self.caption_states = caption_part.view(sizes.caption_shape)
        # For each row: its newest token, its first position, its prompt's length, its prompt, its place in the group.
        self.row_data = torch.zeros(5, sizes.prompts * sizes.group_size, dtype=torch.long, device=storage.device)
        self.step = torch.zeros(1, dtype=torch.long, device=storage.device)  # `written`, where a graph can read it

    def recorders(self, attend: Branches, first_prompt: int) -> list[Attend]:
        """Per layer: attention over a packed row of prompts, from `first_prompt` on, that keeps keys and values."""
        device = self.step.device
        prompt = (first_prompt + torch.repeat_interleave(torch.tensor(attend.lengths))).to(device)  # [N]
        place = torch.cat([torch.arange(length) for length in attend.lengths]).to(device)

        def record(states: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            states[:, prompt, :, place] = torch.stack([key, value], 1).to(states.dtype)
            return attend(query, key, value, scale)

        return [partial(record, states) for states in self.prompt_states]

    def start(self, prompt_ends: Tensor, prompt_lengths: list[int], first_positions: list[int]) -> None:
        """`prompt_ends` is [B, H]: the state that gives the first token of each prompt's captions."""
        group_size = self.sizes.group_size
        rows = torch.arange(self.row_data.shape[1])
        prompt, member = rows // group_size, rows % group_size
        first_position = torch.tensor(first_positions)[prompt]
        prompt_length = torch.tensor(prompt_lengths)[prompt]
        self.row_data[1:] = torch.stack([first_position, prompt_length, prompt, member])
        self.rows = rows.to(self.step.device)  # [R] which of the B * G are still here
        self.hidden = prompt_ends.repeat_interleave(group_size, 0)  # [R, H]
        self.written = 0  # caption tokens in each row

    def logits(self) -> Tensor:
        """[R, V], for each row's next token."""
        return self.engine.hf.lm_head(self.hidden)

    def drop(self, ended: Tensor) -> None:
        """Removes the rows that have ended, as far as the buckets allow. `ended` is [B * G]."""
        if self.written % DROP_EVERY != 0:
            return
        ended = ended[self.rows]
        count = row_bucket(int((~ended).sum()))
        if count >= len(self.rows):
            return
        kept = ended.int().argsort(stable=True)[:count]
        self.rows = self.rows[kept]
        self.row_data[:, :count] = self.row_data[:, kept]
        for states in self.caption_states[..., : self.written, :]:  # layer by layer, to keep the copy small
            states[:, :count] = states[:, kept]

    def append(self, tokens: Tensor) -> None:
        """Runs one more token for each row."""
        rows = len(self.rows)
        self.row_data[0, :rows] = tokens
        self.step.fill_(self.written)
        self.written += 1
        span = self.sizes.new_tokens  # the kernel finds the end itself, so that one graph serves every length
        if not ON[DECODE_KERNEL]:
            span = min(round_up(self.written, TOKEN_BUCKET), span)
        self.hidden = self.run((self.sizes, rows, span), lambda: self.engine.decode_step(*self.inputs(rows, span)))

    def inputs(self, rows: int, span: int) -> tuple[Tensor, Tensor, list[Attend]]:
        """A step's tokens, their positions and each layer's cache, for the first `rows` rows and `span` tokens."""
        tokens, first_position, prompt_length, prompt, member = self.row_data[:, :rows]
        positions = first_position + self.step
        if ON[DECODE_KERNEL]:
            from engine.decode_kernel import attend  # only a GPU's build of torch has Triton

            whereabouts = self.step, prompt, prompt_length
            by_layer = zip(self.prompt_states, self.caption_states)
            return tokens, positions, [partial(attend, *states, *whereabouts) for states in by_layer]

        sizes = self.sizes
        arange = partial(torch.arange, device=tokens.device)

        queries_by_prompt = torch.Size([sizes.prompts, sizes.key_heads, sizes.group_size, sizes.queries])
        places = arange(queries_by_prompt.numel()).view(queries_by_prompt)
        by_row = places[prompt, :, member].flatten(0, 1)
        # The place of a row that has left takes query 0, and its result is never read.
        by_prompt = places.new_zeros(places.numel()).scatter_(0, by_row.flatten(), arange(by_row.numel()))
        by_prompt = by_prompt.view(sizes.prompts * sizes.key_heads, -1)

        padding = arange(sizes.prompt_tokens) >= prompt_length[:, None]
        future = (arange(span) > self.step).expand(rows, -1)
        mask = torch.where(torch.cat([padding, future], 1), -torch.inf, 0.0)  # [R, P + T]
        mask = mask[:, None, None].expand(-1, sizes.key_heads, -1, -1).flatten(0, 1)

        layers: list[Attend] = []
        in_use = self.caption_states[:, :, :rows, :, :span]
        for prompts, captions in zip(self.prompt_states.flatten(2, 3), in_use.flatten(2, 3)):
            layers.append(LayerCache(prompts, captions, self.step, by_prompt, by_row, mask).attend)
        return tokens, positions, layers
