"""Linear layers that read the same input, as one product. Their weights lie side by side, so none is kept twice."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Joined(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def project(hidden: Tensor, linears: Sequence[Any], joined: Joined | None) -> Sequence[Tensor]:
    """Each layer's output."""
    if joined is None:
        return [linear(hidden) for linear in linears]
    return F.linear(hidden, joined.weight, joined.bias).split([linear.out_features for linear in linears], -1)


def join(linears: Sequence[Any]) -> Joined | None:
    """It has no gradient. None if the layers must stay apart, as those with LoRA or a CPU's packed weights must."""
    if any(type(linear) is not nn.Linear or "forward" in vars(linear) for linear in linears):
        return None
    weight = side_by_side([linear.weight for linear in linears])
    has_bias = linears[0].bias is not None
    bias = side_by_side([linear.bias for linear in linears]) if has_bias else None
    if weight is None or (has_bias and bias is None):
        return None
    return Joined(weight, bias)


def side_by_side(parts: Sequence[Tensor]) -> Tensor | None:
    """torch.cat, as a view. Frozen weights are moved to make that possible; the optimizer lays out its own."""
    sizes = [len(part) for part in parts]
    if not all(follows(*pair) for pair in pairwise(parts)):
        if any(part.requires_grad for part in parts):
            return None
        for part, moved in zip(parts, torch.cat(list(parts)).split(sizes)):
            part.data = moved
    first = parts[0].detach()
    whole = first.as_strided((sum(sizes), *first.shape[1:]), first.stride())
    return nn.Parameter(whole, requires_grad=False)  # the compiler takes a parameter's shape as fixed


def follows(first: Tensor, second: Tensor) -> bool:
    share_storage = first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    return share_storage and bool(second.storage_offset() == first.storage_offset() + first.numel())
