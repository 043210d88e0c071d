"""Faster stand-ins for a few Hugging Face modules. Each computes the same function."""

from functools import partial
from typing import Any

import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from support import attention, cpu_kernels, loading

RMS_NORMS = {"LlamaRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "Qwen2_5_VLRMSNorm", "Qwen3VLTextRMSNorm", "T5LayerNorm"}
PATCH_EMBEDDINGS = {"Qwen2_5_VisionPatchEmbed", "Qwen3VLVisionPatchEmbed"}


def install(model: Any) -> None:
    transformers.AttentionInterface.register(attention.BRANCHES, attention.branch_attention)
    transformers.AttentionInterface.register(attention.WINDOWS, attention.window_attention)
    transformers.AttentionInterface.register(cpu_kernels.TILES, cpu_kernels.tile_attention)
    for module in list(model.modules()):
        kind = type(module).__name__
        if kind in RMS_NORMS:
            module.__class__ = FusedRMSNorm
        elif kind == "Idefics3VisionMLP" and module.config.hidden_act == "gelu_pytorch_tanh":
            module.fc1.forward = partial(cpu_kernels.linear, module.fc1, gelu=True)
            module.fc2.forward = partial(cpu_kernels.linear, module.fc2)
            module.activation_fn = nn.Identity()
            module.config._attn_implementation = cpu_kernels.TILES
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
