"""A GPU's linear layer for a few rows, in one Triton kernel with the norm before it and the gate or residual after it.

The last few captions take most of decoding's steps. A step then only reads the weights, and between two kernels
nothing is read. So this has fewer kernels, and each starts to fetch its weights while the one before it ends.

Axes: R rows, I inputs, O outputs, W warps. Each warp takes its own part of the inputs.
"""

# mypy: disable-error-code="no-untyped-def"

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from engine.overlap import let_next_kernel_start, overlap_options, prefetch, wait_for_last_kernel

MOST_ROWS = 16


class Tile(NamedTuple):
    outputs: int  # of one program
    inputs: int  # at a time
    warps: int
    stages: int


TILES = {
    "qkv": Tile(16, 256, 4, 5),
    "o": Tile(16, 256, 4, 5),
    "gate_up": Tile(64, 128, 4, 4),
    "down": Tile(16, 256, 4, 5),
}
EARLY, AHEAD = False, 512


def product(
    inputs: Tensor, linear: Any, norm: Any = None, gated: bool = False, residual: Tensor | None = None
) -> Tensor:
    """residual + linear(norm(inputs)). If `gated`, the result's halves are a gate and an up, and become silu(gate) * up."""
    rows, width = inputs.shape
    outputs = len(linear.weight) // (1 + gated)
    result = inputs.new_empty(rows, outputs)
    tile = TILES["gate_up" if gated else "qkv" if norm else "o" if width == outputs else "down"]
    scales, epsilon = (norm.weight, norm.variance_epsilon) if norm else (None, 0.0)
    multiply[(triton.cdiv(len(linear.weight), tile.outputs),)](
        inputs, linear.weight, linear.bias, scales, epsilon, residual, result, rows,
        I=width, O=outputs, GATED=gated, PADDED_R=MOST_ROWS, TILE_O=tile.outputs, TILE_I=tile.inputs, W=tile.warps,
        EARLY=EARLY, AHEAD=AHEAD, num_warps=tile.warps, num_stages=tile.stages, **overlap_options(),
    )  # fmt: skip
    return result


@triton.jit(do_not_specialize=["R"])
def multiply(
    inputs, weight, bias, scales, epsilon, residual, result, R,
    I: tl.constexpr, O: tl.constexpr, GATED: tl.constexpr, PADDED_R: tl.constexpr,  # noqa: E741
    TILE_O: tl.constexpr, TILE_I: tl.constexpr, W: tl.constexpr, EARLY: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    r = tl.arange(0, PADDED_R)
    o = tl.program_id(0) * TILE_O + tl.arange(0, TILE_O)
    if GATED:  # gate and up take turns
        is_output = o // 2 < O
        o = o // 2 + o % 2 * O
    else:
        is_output = o < O
    o = tl.where(is_output, o, 0)
    if AHEAD > 0:
        prefetch(weight + o[:, None] * I + (tl.arange(0, AHEAD // TILE_O) * 64 % I)[None, :], OVERLAP)
    wait_for_last_kernel(OVERLAP)
    if EARLY:
        let_next_kernel_start(OVERLAP)

    by_warp = tl.arange(0, W)[:, None] * (TILE_I // W) + tl.arange(0, TILE_I // W)[None, :]
    sums = tl.zeros([W, PADDED_R, TILE_O], tl.float32)
    squares = tl.zeros([W, PADDED_R, TILE_I // W], tl.float32)
    for start in range(0, I, TILE_I):
        i = start + by_warp
        is_input = (r < R)[None, :, None] & (i < I)[:, None, :]
        values = tl.load(inputs + r[None, :, None] * I + i[:, None, :], is_input, other=0)
        weights = tl.load(weight + o[None, None, :] * I + i[:, :, None], (i < I)[:, :, None], other=0)
        if scales is not None:
            squares += values.to(tl.float32) * values.to(tl.float32)
            values *= tl.load(scales + i, i < I, other=0)[:, None, :]
        sums = tl.dot(values, weights, sums, input_precision="ieee")
    let_next_kernel_start(OVERLAP)

    total = tl.sum(sums, 0)  # [R, O]
    if scales is not None:  # the norm divides a row by one number, so that can wait until after the product
        total *= tl.rsqrt(tl.sum(tl.sum(squares, 2), 0) / I + epsilon)[:, None]
    if bias is not None:
        total += tl.load(bias + o)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(total, [PADDED_R, TILE_O // 2, 2]))
        total = gate * tl.sigmoid(gate) * up

    columns = tl.program_id(0) * total.shape[1] + tl.arange(0, total.shape[1])
    place, is_result = r[:, None] * O + columns[None, :], (r < R)[:, None] & (columns < O)[None, :]
    if residual is not None:
        total += tl.load(residual + place, is_result)
    tl.store(result + place, total, is_result)
