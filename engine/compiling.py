"""torch.compile for the few functions that gain from it on a GPU. Every private compiler flag is here."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from engine.switches import COMPILING, ON


def compiled_on_gpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Fuses the function's small kernels, for any number of rows. On a CPU it runs as written, with no compiler."""

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        if torch.compiler.is_compiling() or not ON[COMPILING]:
            return function(*args)
        fused = compiled(function)
        rows = next(arg for arg in args if isinstance(arg, torch.Tensor))
        torch._dynamo.mark_static(rows, list(range(1, rows.dim())))  # a known width lets a kernel load in vectors
        return fused(*args)

    return run


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch._dynamo import config as tracing  # a second to import, which --help should not wait for
    from torch.fx.experimental import _config as shapes

    shapes.use_duck_shape = False  # or sizes that happen to be equal, as 128 rows and a head size are, stay tied
    tracing.recompile_limit = 64  # each width, gradient mode and size of 1 takes one; past the limit it runs eagerly
    return torch.compile(function, dynamic=True, options={"split_reductions": False})  # a softmax in 1 kernel, not 4


def tolerate_failures(tolerate: bool) -> None:
    """The start-up check wants to see the compiler fail. Later, a function that it fails on just runs as written."""
    from torch._dynamo import config as tracing

    tracing.suppress_errors = tolerate
