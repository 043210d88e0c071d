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

from engine.switches import FLASH_ATTENTION, ON
from support.batching import round_up


def has_flash_kernel(dtype: torch.dtype, head_size: int) -> bool:
    return ON[FLASH_ATTENTION] and dtype == torch.bfloat16 and head_size % 8 == 0


@cache
def flash_kernel() -> Callable:
    from torch.nn.attention.varlen import varlen_attn  # a second to import, which --help should not wait for

    # The kernel has always taken fewer key heads than query heads. Releases after torch 2.11 want to be told.
    has_switch = "enable_gqa" in inspect.signature(varlen_attn).parameters
    return partial(varlen_attn, enable_gqa=True) if has_switch else varlen_attn


class Segments:
    """The row is cut into segments, and each sees its own list of tokens, which ends with itself."""

    def __init__(self, lengths: list[int], visible: list[Tensor], causal: bool, device: torch.device) -> None:
        self.lengths = lengths
        self.visible = visible
        self.causal = causal
        self.device = device
        key_counts = [len(indices) for indices in visible]
        self.query_bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        self.key_bounds = torch.tensor([0, *accumulate(key_counts)], dtype=torch.int32, device=device)
        self.most_queries = max(lengths)
        self.most_keys = max(key_counts)
        self.key_indices = torch.cat(visible).to(device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """query: [N, A, D]; key and value: [N, K, D]. Returns [N, A, D]."""
        if has_flash_kernel(query.dtype, query.shape[-1]):
            return self.with_flash(query, key, value, scale)
        return self.in_batches(query, key, value, scale)

    def with_flash(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if len(self.key_indices) > len(key):  # each branch gets a copy of its prefix's keys
            key = key.index_select(0, self.key_indices)
            value = value.index_select(0, self.key_indices)
        # The causal window lines the last query up with the last key. The other is as wide as no window at all, for
        # which an H100 would take flash forward and cuDNN backward (pytorch#193631).
        window = (-1, 0) if self.causal else (self.most_keys, self.most_keys)
        layout = self.query_bounds, self.key_bounds, self.most_queries, self.most_keys
        return flash_kernel()(query, key, value, *layout, scale=scale, window_size=window)

    def in_batches(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Without the flash kernel: one call for all the segments of a like shape."""
        dtype = query.dtype
        if query.is_cpu:  # a CPU's bf16 attention is slower than its fp32
            query, key, value = query.float(), key.float(), value.float()
        batches, places = self.batches
        outputs = []
        for queries, keys in batches:
            q, k, v = by_segment(query, queries), by_segment(key, keys), by_segment(value, keys)
            prefix_length = keys.shape[1] - queries.shape[1]
            mask = None
            if self.causal and prefix_length > 0:
                mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(prefix_length)
            is_causal = self.causal and mask is None
            output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=True)
            outputs.append(output.transpose(1, 2).flatten(0, 1).to(dtype))
        return torch.cat(outputs).index_select(0, places)

    @cached_property
    def batches(self) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        """Each batch's indices of queries and keys, [segments, tokens], and each token's place among the outputs."""
        alike = defaultdict(list)
        for length, keys in zip(self.lengths, self.visible):
            padded_length = round_up(length, 16) if self.causal else length  # a causal one never sees its padding
            alike[len(keys) - length, padded_length].append((keys[-length:], keys))
        batches, output_order = [], []
        for segments in alike.values():
            queries = pad_sequence([queries for queries, _ in segments], batch_first=True, padding_value=-1)
            keys = pad_sequence([keys for _, keys in segments], batch_first=True, padding_value=-1)
            batches.append((queries.clamp(min=0).to(self.device), keys.clamp(min=0).to(self.device)))
            output_order.append(queries.flatten())
        places = torch.cat(output_order).argsort()[-sum(self.lengths) :]  # the padding sorts first
        return batches, places.to(self.device)


def by_segment(tokens: Tensor, indices: Tensor) -> Tensor:
    """[N, heads, D] to [segments, heads, tokens, D]."""
    return tokens.index_select(0, indices.flatten()).unflatten(0, indices.shape).transpose(1, 2)


class Windows(Segments):
    """Each window of an image sees all of itself."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        super().__init__(lengths, list(torch.arange(sum(lengths)).split(lengths)), False, device)


class Branches(Segments):
    """For a row [prefix, branch, branch, ..., prefix, branch, ...]: a branch sees its prefix and itself."""

    def __init__(self, prefix_lengths: list[int], branch_lengths: list[list[int]], device: torch.device) -> None:
        lengths, visible, outputs = [], [], []
        start = 0
        for prefix_length, branches in zip(prefix_lengths, branch_lengths):
            prefix = torch.arange(start, start + prefix_length)
            start += prefix_length
            lengths.append(prefix_length)
            visible.append(prefix)
            for length in branches:
                branch = torch.arange(start, start + length)
                start += length
                outputs.append(torch.cat([prefix[-1:], branch]))
                if length > 0:
                    lengths.append(length)
                    visible.append(torch.cat([prefix, branch]))
        super().__init__(lengths, visible, True, device)
        self.branch_indices = torch.cat(outputs).to(device)  # per branch: its prefix's last token, then its own
