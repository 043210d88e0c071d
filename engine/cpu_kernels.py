"""On a CPU: routes to oneDNN's quickest kernels, which PyTorch does not take by itself. None has a gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TILES = "caprl_tiles"


def applies_to(tensor: Tensor) -> bool:
    if not tensor.is_cpu or torch.is_grad_enabled() or not torch.backends.mkldnn.is_available():
        return False
    if tensor.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return tensor.dtype == torch.float32


class PackedLinear:
    def __init__(self, layer: nn.Linear) -> None:
        self.plain = layer.weight
        self.bias = layer.bias

    @cached_property
    def weight(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.plain.detach(), 16)

    def __call__(self, inputs: Tensor, activation: str = "none", form: str = "") -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(inputs, self.weight, self.bias, activation, [], form)


@contextmanager
def packed_weights(model: nn.Module) -> Iterator[None]:
    """oneDNN and MKL lay a weight out afresh for every product. Inside this, each is laid out once."""
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear and applies_to(layer.weight)]
    for layer in layers:
        layer.forward = PackedLinear(layer)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def linear_gelu(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """A linear layer and then tanh GELU, on any device."""
    if isinstance(layer.forward, PackedLinear):
        return layer.forward(inputs, "gelu", "tanh")
    return F.gelu(layer(inputs), approximate="tanh")


def tile_mlp(mlp: Any, hidden: Tensor) -> Tensor:
    return mlp.fc2(linear_gelu(mlp.fc1, hidden))


def tile_attention(
    module: object, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """Attention within each of Idefics3's image tiles, which are never padded. All are [tiles, heads, patches, D]."""
    if query.dtype != torch.bfloat16 or not applies_to(query):  # a CPU's own is slow only in bf16
        return F.scaled_dot_product_attention(query, key, value, scale=scaling).transpose(1, 2), None
    tiles = []
    for q, k, v in zip(query, key, value):
        weights = (q * scaling @ k.mT).softmax(-1)
        tiles.append((weights @ v).transpose(0, 1))
    return torch.stack(tiles), None
