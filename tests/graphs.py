"""CUDA graphs, acted out on a CPU: a replay runs the captured operations on the captured tensors, and no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine import kv_cache
from engine.switches import CUDA_GRAPHS, ON

# These read a value on the host, or copy one from it, which a capture forbids.
FORBIDDEN = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "equal", "lift_fresh"}


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket.__name__ not in FORBIDDEN
        self.calls.append((operation, args, kwargs or {}, result := operation(*args, **kwargs or {})))
        return result

    def replay(self):
        for operation, args, kwargs, result in self.calls:
            for kept, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs))):
                if kept.data_ptr() != new.data_ptr():  # not a view, nor done in place
                    kept.copy_(new)


def use_small_buckets(monkeypatch):
    for name, value in {"ROW_BUCKET": 4, "TOKEN_BUCKET": 8, "DROP_EVERY": 3}.items():
        monkeypatch.setattr(kv_cache, name, value)


def use_graphs(monkeypatch):
    """Real ones, if there is a GPU."""
    use_small_buckets(monkeypatch)
    monkeypatch.setitem(ON, CUDA_GRAPHS, True)
    if not torch.cuda.is_available():
        monkeypatch.setattr("engine.cpu_kernels.applies_to", lambda _: False)  # a graph would keep the packed weights
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
        monkeypatch.setattr(torch.cuda, "graph", lambda graph, **_: graph)
