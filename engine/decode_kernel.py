"""A GPU's attention for one new token per row, in two Triton kernels. It equals kv_cache.LayerCache.attend.

The keys of a row are its prompt's and then its caption's. They are cut into parts, so that a few long rows still fill
the GPU, and the parts' softmaxes are then joined (flash-decoding, Dao et al. 2023).

Axes: R rows, K key heads, Q query heads per key head, S parts, B prompts, P prompt tokens, T caption tokens,
D head size.
"""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

PROGRAMS = 512  # about four for each of an H100's multiprocessors
MOST_PARTS = 32
BLOCK = 64  # keys at a time


def attend(
    prompts: Tensor, captions: Tensor, step: Tensor, prompt: Tensor, prompt_length: Tensor,
    query: Tensor, key: Tensor, value: Tensor, scale: float,
) -> Tensor:  # fmt: skip
    """prompts: [2, B, K, P, D]; captions: [2, R, K, T, D]; step: [1]; prompt and prompt_length: [R].

    query: [R, K * Q, D]; key and value: [R, K, D], which are also written to the cache. Returns [R, K * Q, D].
    """
    rows, key_heads, size = key.shape
    queries = query.shape[1] // key_heads
    parts = min(MOST_PARTS, triton.next_power_of_2(triton.cdiv(PROGRAMS, rows * key_heads)))
    sums = query.new_empty(rows, key_heads, queries, parts, size, dtype=torch.float32)
    tops, totals = query.new_empty(2, rows, key_heads, queries, parts, dtype=torch.float32)
    output = query.new_empty(query.shape)
    shape = {"D": size, "PADDED_D": max(16, triton.next_power_of_2(size))}

    attend_to_part[rows, key_heads, parts](
        query, key, value, query.stride(0), key.stride(0), value.stride(0),
        prompts[0], prompts[1], prompts.shape[3], prompt, prompt_length,
        captions[0], captions[1], captions.shape[3], step,
        sums, tops, totals, scale,
        Q=queries, PADDED_Q=max(16, triton.next_power_of_2(queries)), BLOCK=BLOCK, **shape,
        num_stages=2,
    )  # fmt: skip
    join_parts[(rows * key_heads * queries,)](sums, tops, totals, output, parts, PADDED_S=MOST_PARTS, **shape)
    return output


@triton.jit
def attend_to_part(
    query, key, value, query_stride, key_stride, value_stride,
    prompt_keys, prompt_values, P, prompt_of_row, prompt_lengths,
    caption_keys, caption_values, T, step,
    sums, tops, totals, scale,
    Q: tl.constexpr, PADDED_Q: tl.constexpr, D: tl.constexpr, PADDED_D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """For each query: its top score, the total of exp(score - top), and the sum of the values so weighted."""
    row, head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    K, S = tl.num_programs(1), tl.num_programs(2)
    q, d = tl.arange(0, PADDED_Q), tl.arange(0, PADDED_D)
    is_query = (q < Q)[:, None] & (d < D)[None, :]
    queries = tl.load(query + row * query_stride + (head * Q + q)[:, None] * D + d[None, :], is_query, other=0)
    new_key = tl.load(key + row * key_stride + head * D + d, d < D, other=0)
    new_value = tl.load(value + row * value_stride + head * D + d, d < D, other=0)

    written, prompt_length = tl.load(step), tl.load(prompt_lengths + row)
    prompt_start = (tl.load(prompt_of_row + row) * K + head) * P
    caption_start = (row * K + head).to(tl.int64) * T

    # The first part stores the new token, and counts it.
    tl.store(caption_keys + (caption_start + written) * D + d, new_key, (d < D) & (part == 0))
    tl.store(caption_values + (caption_start + written) * D + d, new_value, (d < D) & (part == 0))
    top = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale  # [Q]
    total = tl.zeros([PADDED_Q], tl.float32) + (part == 0).to(tl.float32)
    weighted = total[:, None] * new_value.to(tl.float32)[None, :]  # [Q, D]

    length = (prompt_length + written).to(tl.int32)
    part_length = tl.cdiv(length, S * BLOCK) * BLOCK
    for start in range(part * part_length, tl.minimum((part + 1) * part_length, length), BLOCK):
        place = start + tl.arange(0, BLOCK)
        in_prompt = place < prompt_length
        offset = tl.where(in_prompt, prompt_start + place, caption_start + place - prompt_length) * D
        is_key = (place < length)[:, None] & (d < D)[None, :]
        key_rows = tl.where(in_prompt, prompt_keys + offset, caption_keys + offset)
        value_rows = tl.where(in_prompt, prompt_values + offset, caption_values + offset)
        keys = tl.load(key_rows[:, None] + d[None, :], is_key, other=0)
        values = tl.load(value_rows[:, None] + d[None, :], is_key, other=0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale  # [Q, BLOCK]
        scores = tl.where((place < length)[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * fade + tl.sum(weights, 1)
        weighted = weighted * fade[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        top = new_top

    result = ((row * K + head) * Q + q) * S + part
    tl.store(tops + result, top, q < Q)
    tl.store(totals + result, total, q < Q)
    tl.store(sums + result[:, None] * D + d[None, :], weighted, is_query)


@triton.jit
def join_parts(sums, tops, totals, output, S, PADDED_S: tl.constexpr, D: tl.constexpr, PADDED_D: tl.constexpr):
    query, s, d = tl.program_id(0), tl.arange(0, PADDED_S), tl.arange(0, PADDED_D)
    part = query * S + s
    top = tl.load(tops + part, s < S, other=float("-inf"))
    fade = tl.exp(top - tl.max(top, 0))
    total = tl.sum(fade * tl.load(totals + part, s < S, other=0), 0)
    weighted = tl.load(sums + part[:, None] * D + d[None, :], (s < S)[:, None] & (d < D)[None, :], other=0)
    tl.store(output + query * D + d, tl.sum(fade[:, None] * weighted, 0) / total, d < D)
