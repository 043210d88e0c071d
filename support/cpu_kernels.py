"""bf16 on a CPU: routes to oneDNN's quickest kernels, which PyTorch does not take by itself. None has a gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TILES = "caprl_tiles"


def applies_to(tensor: Tensor) -> bool:
    on_cpu_in_bf16 = tensor.is_cpu and tensor.dtype == torch.bfloat16
    return on_cpu_in_bf16 and not torch.is_grad_enabled() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def pack(layer: nn.Linear, rows: int) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), rows)


def packed_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor, gelu: bool = False) -> Tensor:
    activation, form = ("gelu", "tanh") if gelu else ("none", "")
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, activation, [], form)


def linear(layer: nn.Linear, inputs: Tensor, gelu: bool = False) -> Tensor:
    """A linear layer, then tanh GELU if asked, on any device. For many rows, packing repays itself at once."""
    if applies_to(inputs) and (rows := inputs.numel() // layer.in_features) >= 256:
        return packed_linear(pack(layer, rows), layer.bias, inputs, gelu)
    outputs = F.linear(inputs, layer.weight, layer.bias)
    return F.gelu(outputs, approximate="tanh") if gelu else outputs


@contextmanager
def packed_weights(*modules: nn.Module) -> Iterator[None]:
    """oneDNN lays a weight out afresh for every product. While decoding, do that once."""
    layers = [layer for module in modules for layer in module.modules() if type(layer) is nn.Linear]
    layers = [layer for layer in layers if applies_to(layer.weight)]
    for layer in layers:
        layer.forward = partial(packed_linear, pack(layer, 16), layer.bias)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def tile_attention(
    module: object, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """Attention within each of Idefics3's image tiles, which are never padded. All are [tiles, heads, patches, D]."""
    if not applies_to(query):
        return F.scaled_dot_product_attention(query, key, value, scale=scaling).transpose(1, 2), None
    tiles = [((q * scaling @ k.mT).softmax(-1) @ v).transpose(0, 1) for q, k, v in zip(query, key, value)]
    return torch.stack(tiles), None
