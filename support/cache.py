"""Keys and values for decoding, each prompt's stored once, and the CUDA graphs that replay a step over them.

Axes: L layers, B prompts, G captions per prompt, R rows still decoding, K key heads, Q query heads per key head,
P prompt tokens, T caption tokens, D head size.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from support.attention import PackedAttention

ON_GPU = torch.cuda.is_available()
# A graph serves one shape, so on a GPU the shapes are rounded up to a few. Asking which rows have ended makes the
# host wait for the device, so it is asked seldom.
ROW_BUCKET, TOKEN_BUCKET, DROP_EVERY = (16, 256, 16) if ON_GPU else (1, 1, 1)
KEEP_CACHES = ON_GPU


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def scores(query: Tensor, keys: Tensor) -> Tensor:
    """[..., queries, D] and [..., keys, D] to [..., queries, keys] in fp32: Qwen's scores are too large for bf16."""
    if keys.dtype == torch.float32:
        return query @ keys.mT
    product = torch.bmm(query.flatten(0, 1), keys.flatten(0, 1).mT, out_dtype=torch.float32)
    return product.unflatten(0, query.shape[:2])


class LayerCache(NamedTuple):
    prompt_keys: Tensor  # [B, K, P, D]
    prompt_values: Tensor
    keys: Tensor  # [R, K, T, D]
    values: Tensor
    step: Tensor  # [1] where this token's key goes
    prompt: Tensor  # [R] which prompt a row continues
    member: Tensor  # [R] its place in that prompt's group
    mask: Tensor  # [R, 1, 1, P + T] 0 or -inf
    group_size: int

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """One new token per row. query: [R, K * Q, 1, D]; key and value: [R, K, 1, D]. Returns [R, 1, K * Q, D]."""
        dtype, (rows, key_heads, _, size) = self.keys.dtype, self.keys.shape
        self.keys.index_copy_(2, self.step, key.to(dtype))
        self.values.index_copy_(2, self.step, value.to(dtype))
        q = query.reshape(rows, key_heads, -1, size).to(dtype)  # [R, K, Q, D]
        on_prompt = self.by_row(scores(self.by_prompt(q), self.prompt_keys))  # [R, K, Q, P]
        weights = (torch.cat([on_prompt, scores(q, self.keys)], -1) * scale + self.mask).softmax(-1).to(dtype)
        on_prompt, on_own = weights.split([on_prompt.shape[-1], self.keys.shape[2]], -1)
        output = self.by_row(self.by_prompt(on_prompt) @ self.prompt_values) + on_own @ self.values
        return output.to(query.dtype).reshape(rows, 1, -1, size)

    def by_prompt(self, rows: Tensor) -> Tensor:
        """[R, K, Q, X] to [B, K, G * Q, X], so that a group reads its prompt's keys in one product."""
        grid = rows.new_zeros(*self.prompt_keys.shape[:2], self.group_size, *rows.shape[2:])
        grid[self.prompt, :, self.member] = rows
        return grid.flatten(2, 3)

    def by_row(self, grid: Tensor) -> Tensor:
        return grid.unflatten(2, (self.group_size, -1))[self.prompt, :, self.member]


class Sizes(NamedTuple):
    layers: int
    key_heads: int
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
        self.group_size, rows, device = sizes.group_size, sizes.prompts * sizes.group_size, storage.device
        shared, own = sizes.shapes()
        self.prompt_states = storage[: shared.numel()].view(shared)
        self.states = storage[shared.numel() :][: own.numel()].view(own)
        self.row_data = torch.zeros(5, rows, dtype=torch.long, device=device)
        self.tokens, self.first_position, self.prompt_length, self.prompt, self.member = self.row_data
        self.step = torch.zeros(1, dtype=torch.long, device=device)
        self.graphs: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self.pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self.rows = self.written = 0

    def start(self, prompt_lengths: list[int], first_positions: list[int]) -> None:
        self.rows, self.written = self.row_data.shape[1], 0
        row = torch.arange(self.rows)
        prompt, member = row // self.group_size, row % self.group_size
        per_prompt = torch.tensor([first_positions, prompt_lengths])
        self.row_data[1:] = torch.stack([*per_prompt[:, prompt], prompt, member])

    def record(
        self, attend: PackedAttention, layer: int, first: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        """Attention over a packed row of prompts `first`, `first + 1`, ..., which keeps their keys and values."""
        for index, states in enumerate(torch.cat([key, value]).split(attend.queries.lengths, 2), first):
            self.prompt_states[layer, :, index, :, : states.shape[2]] = states
        return attend(query, key, value, scale)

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
        padding = torch.arange(self.prompt_states.shape[4], device=tokens.device) >= prompt_length[:, None]
        future = torch.arange(span, device=tokens.device) > self.step
        mask = torch.where(torch.cat([padding, future.expand(rows, -1)], 1), -torch.inf, 0.0)[:, None, None]
        layers = [
            LayerCache(shared[0], shared[1], own[0], own[1], self.step, prompt, member, mask, self.group_size)
            for shared, own in zip(self.prompt_states, self.states[:, :, :rows, :, :span])
        ]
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
        if not KEEP_CACHES:  # shapes are exact, so only the prompts' padding is ever read before it is written
            cache = Cache(sizes, torch.empty(needed, dtype=dtype, device=device))
            cache.prompt_states.zero_()
            return cache
        if len(self.storage) < needed:
            self.kept, self.storage = {}, torch.zeros(0)  # frees the old before the new is made
            self.storage = torch.zeros(needed, dtype=dtype, device=device)
        cache = self.kept.pop(sizes) if sizes in self.kept else Cache(sizes, self.storage)
        self.kept = dict([*self.kept.items(), (sizes, cache)][-4:])
        return cache
