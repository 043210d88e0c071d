"""Keys and values for decoding, each prompt's stored once, and the CUDA graphs that replay a step over them.

Axes: L layers, B prompts, G captions per prompt, R rows still decoding, K key heads, Q query heads per key head,
P prompt tokens, T caption tokens, D head size.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.attention import Branches
from engine.layers import Attend
from support.batching import round_up

ON_GPU = torch.cuda.is_available()
# A graph serves one shape, so on a GPU the shapes are rounded up to a few. Asking which rows have ended makes the
# host wait for the device, so it is asked seldom.
ROW_BUCKET, TOKEN_BUCKET, DROP_EVERY = (16, 256, 16) if ON_GPU else (1, 1, 1)
USE_GRAPHS = ON_GPU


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

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """One new token per row. query: [R, K * Q, D]; key and value: [R, K, D]. Returns [R, K * Q, D]."""
        dtype = self.captions.dtype
        self.captions.index_copy_(2, self.step, torch.cat([key, value]).view(2, -1, 1, key.shape[2]).to(dtype))
        (prompt_keys, prompt_values), (keys, values) = self.prompts.unbind(), self.captions.unbind()
        q = query.unflatten(1, (key.shape[1], -1)).flatten(0, 1).to(dtype)  # [R * K, Q, D]
        on_prompt = regroup(scores(regroup(q, self.by_prompt), prompt_keys), self.by_row)  # [R * K, Q, P]
        weights = self.mask.add(torch.cat([on_prompt, scores(q, keys)], -1), alpha=scale).softmax(-1).to(dtype)
        on_prompt, on_own = weights.split_with_sizes([prompt_keys.shape[1], keys.shape[1]], -1)
        from_prompt = regroup(torch.bmm(regroup(on_prompt, self.by_prompt), prompt_values), self.by_row)
        return (from_prompt + torch.bmm(on_own, values)).to(query.dtype).view(query.shape)


class Sizes(NamedTuple):
    layers: int
    key_heads: int
    queries: int  # per key head
    head_size: int
    prompts: int
    group_size: int
    prompt_tokens: int
    new_tokens: int

    def shapes(self) -> tuple[torch.Size, torch.Size]:
        """The prompts' keys and values, [L, 2, B, K, P, D], and the captions', [L, 2, B * G, K, T, D]."""
        shared, own = (
            torch.Size([self.layers, 2, rows, self.key_heads, tokens, self.head_size])
            for rows, tokens in [(self.prompts, self.prompt_tokens), (self.prompts * self.group_size, self.new_tokens)]
        )
        return shared, own


class Cache:
    """Every tensor that a step reads or writes keeps its address, which is what lets a graph be replayed."""

    def __init__(self, sizes: Sizes, storage: Tensor) -> None:
        self.sizes, rows, device = sizes, sizes.prompts * sizes.group_size, storage.device
        shared, own = sizes.shapes()
        self.prompt_states = storage[: shared.numel()].view(shared)
        self.states = storage[shared.numel() :][: own.numel()].view(own)
        self.row_data = torch.zeros(5, rows, dtype=torch.long, device=device)
        self.tokens, self.first_position, self.prompt_length, self.prompt, self.member = self.row_data
        self.step = torch.zeros(1, dtype=torch.long, device=device)
        self.graphs: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self.pool = torch.cuda.graph_pool_handle() if USE_GRAPHS else None
        self.rows = self.written = 0

    def start(self, prompt_lengths: list[int], first_positions: list[int]) -> None:
        self.rows, self.written = self.row_data.shape[1], 0
        row = torch.arange(self.rows)
        prompt, member = row // self.sizes.group_size, row % self.sizes.group_size
        per_prompt = torch.tensor([first_positions, prompt_lengths])
        self.row_data[1:] = torch.stack([*per_prompt[:, prompt], prompt, member])

    def recorders(self, attend: Branches, first: int) -> list[Attend]:
        """Per layer: attention over a packed row of prompts `first`, `first + 1`, ..., which keeps keys and values."""
        device = self.step.device
        prompt = (first + torch.repeat_interleave(torch.tensor(attend.lengths))).to(device)  # [N]
        place = torch.cat([torch.arange(length) for length in attend.lengths]).to(device)

        def record(states: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            states[:, prompt, :, place] = torch.stack([key, value], 1).to(states.dtype)
            return attend(query, key, value, scale)

        return [partial(record, states) for states in self.prompt_states]

    def drop(self, ended: Tensor) -> Tensor | slice:
        """Removes ended rows, as far as the buckets allow, and returns the places of those that stay."""
        if self.written % DROP_EVERY:
            return slice(None)
        rows = min(self.rows, round_up(int((~ended).sum()), ROW_BUCKET))
        if rows == self.rows:
            return slice(None)
        kept = ended.int().argsort(stable=True)[:rows]
        self.row_data[:, :rows] = self.row_data[:, kept]
        for states in self.states[..., : self.written, :]:  # layer by layer, to keep the copy small
            states[:, :rows] = states[:, kept]
        self.rows = rows
        return kept

    def advance(self, tokens: Tensor, run: Callable[[Tensor, Tensor, list[LayerCache]], Tensor]) -> Tensor:
        """Appends one token per row. `run` takes tokens [R], their positions [R] and the layers' caches."""
        self.tokens[: self.rows] = tokens
        self.step.fill_(self.written)
        self.written += 1
        shape = self.rows, min(round_up(self.written, TOKEN_BUCKET), self.states.shape[4])
        if self.pool is None:
            return run(*self.inputs(*shape))
        if shape not in self.graphs:
            run(*self.inputs(*shape))  # compiles; running a step twice only writes the same keys again
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):
                self.graphs[shape] = graph, run(*self.inputs(*shape))
        graph, output = self.graphs[shape]
        graph.replay()
        return output

    def inputs(self, rows: int, span: int) -> tuple[Tensor, Tensor, list[LayerCache]]:
        tokens, first_position, prompt_length, prompt, member = self.row_data[:, :rows]
        _, heads, queries, _, prompts, members, longest, _ = self.sizes
        count = partial(torch.arange, device=tokens.device)
        places = count(prompts * heads * members * queries).view(prompts, heads, members, queries)
        by_row = places[prompt, :, member].flatten(0, 1)
        # The place of a row that has left takes query 0, and its result is never read.
        by_prompt = places.new_zeros(places.numel()).scatter_(0, by_row.flatten(), count(by_row.numel()))
        by_prompt = by_prompt.view(prompts * heads, -1)
        padding, future = count(longest) >= prompt_length[:, None], count(span) > self.step
        mask = torch.where(torch.cat([padding, future.expand(rows, -1)], 1), -torch.inf, 0.0)  # [R, P + T]
        mask = mask[:, None, None].expand(-1, heads, -1, -1).flatten(0, 1)
        by_layer = zip(self.prompt_states.flatten(2, 3), self.states[:, :, :rows, :, :span].flatten(2, 3))
        layers = [LayerCache(shared, own, self.step, by_prompt, by_row, mask) for shared, own in by_layer]
        return tokens, first_position + self.step, layers


class Caches:
    """On a GPU the newest caches are kept with their graphs. One is in use at a time, so they share memory."""

    def __init__(self) -> None:
        self.kept: dict[Sizes, Cache] = {}
        self.storage = torch.zeros(0)

    def get(self, sizes: Sizes, dtype: torch.dtype, device: torch.device) -> Cache:
        sizes = sizes._replace(prompt_tokens=round_up(sizes.prompt_tokens, TOKEN_BUCKET))
        needed = sum(shape.numel() for shape in sizes.shapes())
        dtype = torch.float32 if device.type == "cpu" else dtype  # a CPU is slow at small bf16 products
        if not USE_GRAPHS:  # shapes are exact, so only the prompts' padding is ever read before it is written
            cache = Cache(sizes, torch.empty(needed, dtype=dtype, device=device))
            cache.prompt_states.zero_()
            return cache
        if len(self.storage) < needed:
            self.kept, self.storage = {}, torch.zeros(0)  # frees the old before the new is made
            self.storage = torch.zeros(needed, dtype=dtype, device=device)
        cache = self.kept.pop(sizes) if sizes in self.kept else Cache(sizes, self.storage)
        self.kept = dict([*self.kept.items(), (sizes, cache)][-4:])
        return cache
