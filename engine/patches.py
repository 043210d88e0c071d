"""Puts faster stand-ins in place of a few Hugging Face modules. Each computes the same function."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from engine import cpu_kernels, layers

RMS_NORMS = {"LlamaRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "Qwen2_5_VLRMSNorm", "Qwen3VLTextRMSNorm", "T5LayerNorm"}


def install(model: nn.Module) -> Callable[[], None]:
    """Returns a function that takes every patch off again."""
    undo = ExitStack()

    def replace(owner: Any, name: str, value: object) -> None:
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def replace_forward(module: Any, forward: Callable[..., Tensor]) -> None:
        undo.callback(delattr, module, "forward")
        module.forward = partial(forward, module)

    transformers.AttentionInterface.register(cpu_kernels.TILES, cpu_kernels.tile_attention)
    module: Any
    for module in model.modules():
        match type(module).__name__:
            case kind if kind in RMS_NORMS:
                replace(module, "__class__", FusedRMSNorm)
            case "Qwen2_5_VisionPatchEmbed" | "Qwen3VLVisionPatchEmbed":
                replace_forward(module, layers.embed_patches)
            case "Qwen2_5_VLVisionAttention" | "Qwen3VLVisionAttention":
                replace_forward(module, layers.tower_attention)
            case "Qwen2_5_VLVisionBlock":
                replace_forward(module.mlp, layers.tower_mlp)
            case "Idefics3VisionEmbeddings":  # its output is transposed, which would slow every residual sum
                undo.enter_context(module.register_forward_hook(lambda _, __, output: output.contiguous()))
            case "Idefics3VisionMLP" if module.config.hidden_act == "gelu_pytorch_tanh":
                replace_forward(module, cpu_kernels.tile_mlp)
                replace(module.config, "_attn_implementation", cpu_kernels.TILES)
    return undo.close


class FusedRMSNorm(nn.Module):
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden: Tensor) -> Tensor:
        return F.rms_norm(hidden, self.weight.shape, self.weight, self.variance_epsilon)
