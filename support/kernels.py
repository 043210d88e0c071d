"""Faster stand-ins for a few Hugging Face modules. Each computes the same function."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from support import attention, loading

RMS_NORMS = {"LlamaRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "Qwen2_5_VLRMSNorm", "Qwen3VLTextRMSNorm", "T5LayerNorm"}
PATCH_EMBEDDINGS = {"Qwen2_5_VisionPatchEmbed", "Qwen3VLVisionPatchEmbed"}


def install(model: Any) -> None:
    transformers.AttentionInterface.register(attention.BRANCHES, attention.branch_attention)
    transformers.AttentionInterface.register(attention.WINDOWS, attention.window_attention)
    for module in model.modules():
        kind = type(module).__name__
        if kind in RMS_NORMS:
            module.__class__ = FusedRMSNorm
        elif kind == "NewGELUActivation":  # T5's, written out as eight passes over the tensor
            module.forward = partial(F.gelu, approximate="tanh")
        elif kind in PATCH_EMBEDDINGS:
            module.forward = partial(embed_patches, module.proj)
            stock = loading.stock_attention(model)
            model.config.vision_config._attn_implementation = attention.WINDOWS if stock == "sdpa" else stock


class FusedRMSNorm(nn.Module):
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden: Tensor) -> Tensor:
        return F.rms_norm(hidden, self.weight.shape, self.weight, self.variance_epsilon)


def embed_patches(convolution: nn.Conv3d, patches: Tensor) -> Tensor:
    """A convolution whose kernel covers its input is a linear layer, which has no slow paths."""
    return F.linear(patches.to(convolution.weight.dtype), convolution.weight.flatten(1), convolution.bias)


@contextmanager
def packed_weights(*modules: nn.Module) -> Iterator[None]:
    """On a CPU, oneDNN lays a bf16 weight out afresh for every product. While decoding, do that once."""
    layers = [
        layer
        for module in modules
        for layer in module.modules()
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.bfloat16
    ]
    layers = layers if layers and torch.ops.mkldnn._is_mkldnn_bf16_supported() else []
    for layer in layers:
        packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 16)
        layer.forward = partial(packed_linear, packed, layer.bias)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def packed_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
