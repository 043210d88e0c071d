"""Attention over a packed row of prefixes and their branches, with no padding and no dense mask."""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BRANCHES = "caprl_branches"
WINDOWS = "caprl_flash_windows"  # Qwen's towers hand over their window bounds only to a name that holds "flash"


class Segments:
    """Consecutive runs of tokens in a packed row."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        self.bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def has_flash_kernel(query: Tensor) -> bool:
    return query.is_cuda and query.dtype == torch.bfloat16 and query.shape[-1] % 8 == 0


def attend_segments(
    query: Tensor, key: Tensor, value: Tensor, queries: Segments, keys: Segments, scale: float, causal: bool
) -> Tensor:
    """Each segment of queries attends to its segment of keys; if causal, the last query lines up with the last key.

    query: [tokens, heads, D]; key and value: [key tokens, key heads, D]. Returns [tokens, heads, D].
    """
    if has_flash_kernel(query):
        from torch.nn.attention.varlen import varlen_attn  # a second to import, which --help should not wait for

        repeats = query.shape[1] // key.shape[1]  # torch 2.11's varlen_attn has no grouped-query mode
        if repeats > 1:
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        bounds = queries.bounds, keys.bounds, max(queries.lengths), max(keys.lengths)
        output: Any = varlen_attn(query, key, value, *bounds, scale=scale, window_size=(-1, 0 if causal else -1))
        return output
    dtype, outputs = query.dtype, []
    if causal and query.is_cpu:  # a CPU's bf16 attention is slower than its fp32
        query, key, value = query.float(), key.float(), value.float()
    for parts in zip(query.split(queries.lengths), key.split(keys.lengths), value.split(keys.lengths)):
        q, k, v = (part.transpose(0, 1)[None] for part in parts)  # [1, heads, tokens, D]
        extra = k.shape[2] - q.shape[2]
        mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(extra) if causal and extra else None
        output = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal and not extra, scale=scale, enable_gqa=True
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs).to(dtype)


class PackedAttention:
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
        self.queries = Segments(lengths, device)
        self.keys = Segments([len(indices) for indices in visible], device)
        self.key_indices = torch.cat(visible).to(device)
        self.branch_indices = torch.cat(ends).to(device)  # per branch: its prefix's last token, then its own

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))  # [tokens, heads, D]
        key, value = key.index_select(0, self.key_indices), value.index_select(0, self.key_indices)
        return attend_segments(query, key, value, self.queries, self.keys, scale, causal=True)[None]


def branch_attention(
    module: object, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, attend: Any, **_: Any
) -> tuple[Tensor, None]:
    """Hugging Face's hook. `attend` is what we passed to the layer: a PackedAttention, or a layer of the cache."""
    return attend(query, key, value, scaling), None


def window_attention(
    module: object, query: Tensor, key: Tensor, value: Tensor, *, scaling: float, cu_seq_lens_q: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """All the windows of a Qwen vision layer in one call."""
    if not hasattr(cu_seq_lens_q, "segments"):  # the layers share this tensor, so the host reads it once
        cu_seq_lens_q.segments = Segments(cu_seq_lens_q.diff().tolist(), query.device)  # type: ignore[attr-defined]
    windows = cu_seq_lens_q.segments  # type: ignore[attr-defined]
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    return attend_segments(query, key, value, windows, windows, scaling, causal=False)[None], None
