"""A second device, acted out on a CPU: each tensor remembers where it is, and mixing the two fails as on a GPU."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)
MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "view_as", "expand_as"}


def tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def is_there(tensor):
    return getattr(tensor.untyped_storage(), "is_there", False)


def destination(name, args, kwargs):
    """Whether the call asks for its result on the second device; None if it does not say."""
    if name == "cpu":
        return False
    for value in (kwargs.get("device"), *(args[1:] if name in ("to", "type_as") else ())):
        if isinstance(value, Tensor):
            return is_there(value)
        if isinstance(value, str | torch.device):
            return torch.device(value) == DEVICE
    return None


class SecondDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        inputs, there = tensors(args, kwargs), destination(name, args, kwargs)
        if function == Tensor.device.__get__ and is_there(args[0]):
            return DEVICE
        if there is None:
            there = any(map(is_there, inputs))
            must_match = inputs
            if name in ("__getitem__", "__setitem__"):  # indices may stay on the host, and a slice takes any value
                there, indices = is_there(args[0]), tensors(args[1])
                must_match = [*filter(is_there, indices), *(tensors(args[2:]) if indices else ())]
            if name in MAY_MIX:
                there, must_match = is_there(args[0]), []
            assert all(is_there(x) == there for x in must_match if x.dim()), f"{name} mixes two devices"
        assert not there or (name not in ("numpy", "__array__") and not kwargs.get("generator")), f"{name} needs a CPU"
        result = function(*args, **kwargs)
        if name in ("to", "cpu", "type_as", "as_tensor") and inputs and is_there(inputs[0]) != there:
            result = result.clone()
        for tensor in tensors(result):
            tensor.untyped_storage().is_there = there
        return result
