"""Puts faster stand-ins in place of a few Hugging Face modules. Each computes the same function."""

import importlib.util
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from engine import cpu_kernels, layers

RMS_NORMS = {"LlamaRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "Qwen2_5_VLRMSNorm", "Qwen3VLTextRMSNorm", "T5LayerNorm"}


def has_flash_attn(model: Any) -> bool:
    fits = model.device.type == "cuda" and model.dtype == torch.bfloat16 and model._supports_flash_attn
    return fits and importlib.util.find_spec("flash_attn") is not None


def use_flash_attn_if_installed(model: Any) -> None:
    if has_flash_attn(model):
        model.set_attn_implementation("flash_attention_2")


def install(model: Any) -> None:
    use_flash_attn_if_installed(model)
    transformers.AttentionInterface.register(cpu_kernels.TILES, cpu_kernels.tile_attention)
    for module in model.modules():
        match type(module).__name__:
            case kind if kind in RMS_NORMS:
                module.__class__ = FusedRMSNorm
            case "Qwen2_5_VisionPatchEmbed" | "Qwen3VLVisionPatchEmbed":
                module.forward = partial(layers.embed_patches, module)
            case "Qwen2_5_VLVisionAttention" | "Qwen3VLVisionAttention" if not has_flash_attn(model):
                module.forward = partial(layers.tower_attention, module)
            case "Qwen2_5_VLVisionBlock":
                module.mlp.forward = partial(layers.tower_mlp, module.mlp)
            case "Idefics3VisionEmbeddings":  # its output is transposed, which would slow every residual sum
                module.register_forward_hook(lambda _, __, output: output.contiguous())
            case "Idefics3VisionMLP" if module.config.hidden_act == "gelu_pytorch_tanh":
                module.forward = partial(cpu_kernels.tile_mlp, module)
                module.config._attn_implementation = cpu_kernels.TILES


class FusedRMSNorm(nn.Module):
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden: Tensor) -> Tensor:
        return F.rms_norm(hidden, self.weight.shape, self.weight, self.variance_epsilon)
