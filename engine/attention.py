"""Attention over a packed row of tokens, with no dense mask.

Axes: N tokens, A query heads, K key heads, D head size.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property, partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from support.batching import round_up


def has_flash_kernel(query: Tensor) -> bool:
    return query.is_cuda and query.dtype == torch.bfloat16 and query.shape[-1] % 8 == 0


@cache
def flash_kernel() -> Callable:
    from torch.nn.attention.varlen import varlen_attn  # a second to import, which --help should not wait for

    # The kernel has always taken fewer key heads than query heads. Releases after torch 2.11 want to be told.
    has_switch = "enable_gqa" in inspect.signature(varlen_attn).parameters
    return partial(varlen_attn, enable_gqa=True) if has_switch else varlen_attn


class Segments:
    """The row is cut into segments, and each sees its own list of tokens, which ends with itself."""

    def __init__(self, lengths: list[int], visible: list[Tensor], causal: bool, device: torch.device) -> None:
        self.lengths, self.visible, self.causal, self.device = lengths, visible, causal, device
        counts = lengths, [len(indices) for indices in visible]  # of queries and of keys
        self.bounds = [torch.tensor([0, *accumulate(each)], dtype=torch.int32, device=device) for each in counts]
        self.longest = [max(each) for each in counts]
        self.key_indices = torch.cat(visible).to(device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """query: [N, A, D]; key and value: [N, K, D]. Returns [N, A, D]."""
        if not has_flash_kernel(query):
            return self.in_batches(query, key, value, scale)
        if len(self.key_indices) > len(key):
            key, value = key.index_select(0, self.key_indices), value.index_select(0, self.key_indices)
        window = (-1, 0 if self.causal else -1)  # lines the last query up with the last key
        return flash_kernel()(query, key, value, *self.bounds, *self.longest, scale=scale, window_size=window)

    def in_batches(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Without the flash kernel: one call for all the segments of a like shape."""
        dtype, outputs, (batches, places) = query.dtype, [], self.batches
        if query.is_cpu:  # a CPU's bf16 attention is slower than its fp32
            query, key, value = query.float(), key.float(), value.float()
        for queries, keys in batches:
            q, k, v = (
                tokens.index_select(0, indices.flatten()).unflatten(0, indices.shape).transpose(1, 2)
                for tokens, indices in [(query, queries), (key, keys), (value, keys)]
            )  # [segments, heads, tokens, D]
            before = keys.shape[1] - queries.shape[1]
            mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(before) if self.causal and before else None
            output = F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=self.causal and not before, scale=scale, enable_gqa=True
            )
            outputs.append(output.transpose(1, 2).flatten(0, 1).to(dtype))
        return torch.cat(outputs).index_select(0, places)

    @cached_property
    def batches(self) -> tuple[list[list[Tensor]], Tensor]:
        """Each batch's indices of queries and keys, [segments, tokens], and each token's place among the outputs."""
        alike = defaultdict(list)
        for length, keys in zip(self.lengths, self.visible):  # a causal segment never sees the padding after it
            alike[len(keys) - length, round_up(length, 16 if self.causal else 1)].append((keys[-length:], keys))
        padded = [[pad_sequence(list(side), True, -1) for side in zip(*pairs)] for pairs in alike.values()]
        places = torch.cat([queries.flatten() for queries, _ in padded]).argsort()[-sum(self.lengths) :]
        return [[indices.clamp(min=0).to(self.device) for indices in pair] for pair in padded], places.to(self.device)


class Windows(Segments):
    """Each window of an image sees all of itself."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        super().__init__(lengths, list(torch.arange(sum(lengths)).split(lengths)), False, device)


class Branches(Segments):
    """For a row [prefix, branch, branch, ..., prefix, branch, ...]: a branch sees its prefix and itself."""

    def __init__(self, prefix_lengths: list[int], branch_lengths: list[list[int]], device: torch.device) -> None:
        lengths, visible, ends = [], [], []
        start = 0
        for prefix_length, branches in zip(prefix_lengths, branch_lengths):
            prefix = torch.arange(start, start := start + prefix_length)
            lengths.append(prefix_length)
            visible.append(prefix)
            for length in branches:
                branch = torch.arange(start, start := start + length)
                ends.append(torch.cat([prefix[-1:], branch]))
                if length:
                    lengths.append(length)
                    visible.append(torch.cat([prefix, branch]))
        super().__init__(lengths, visible, True, device)
        self.branch_indices = torch.cat(ends).to(device)  # per branch: its prefix's last token, then its own
