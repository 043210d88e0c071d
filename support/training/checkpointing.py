"""Gradient checkpointing: a layer keeps none of its activations, and makes them again in the backward pass.

That costs a second forward pass, so on a GPU a layer does it only when memory is short. The gradient is the same.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from support import hardware
from support.loading import trains

# The room that a layer leaves, as a multiple of its input: about 25 for its activations, twice that for the backward
# pass of another, and the inputs of the rest.
ROOM = 100


def checkpoint_layers(hf: nn.Module, reserve: float) -> None:
    """`reserve` is the bytes that a pass needs if every decoder layer is recomputed."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    for layer in hf.modules():
        if isinstance(layer, GradientCheckpointingLayer) and trains(layer):
            layer.checkpointed = partial(recomputed_if_short, reserve)  # the engine calls this with its own function
            layer.forward = partial(layer.checkpointed, layer.forward)


def recomputed_if_short(reserve: float, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    hidden = next(arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor))
    if not torch.is_grad_enabled() or hardware.spare_gpu_bytes() > reserve + ROOM * hidden.nbytes:
        return function(*args, **kwargs)
    return recomputed(partial(function, **kwargs), *args)


def recomputed(function: Callable[..., Any], *args: Any) -> Any:
    if torch.is_grad_enabled():
        return checkpoint(function, *args, use_reentrant=False)
    return function(*args)
