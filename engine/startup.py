"""The start-up check: this machine proves each fast mechanism, on the user's own weights, before a job depends on it.

A mechanism that raises or disagrees on any rank is turned off on all of them, with one line, and the job goes on.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from engine import compiling, patches, trials
from engine.graphs import WORKSPACE
from engine.shared import Engine, covers
from engine.switches import COMPILING, CUDA_GRAPHS, DECODE_KERNEL, FLASH_ATTENTION, ON, switched_off
from support import ranks
from support.loading import needs_vision

if TYPE_CHECKING:
    from engine.any_family import AnyFamilyPath
    from model import Model, PlainPath


def start_engine(model: "Model", plain: "PlainPath") -> Engine | None:
    """The engine for this model, or None if it must do without. Every rank calls this."""
    slower = f"{model.name} runs on Hugging Face's own layers, which is slower"
    if not covers(model.hf.config):
        ranks.say(f"{slower}: the engine does not know its family, {model.hf.config.model_type}.")
        return None

    trial = trials.Trial(model, plain)  # Hugging Face's own numbers, from before any patch
    unpatch = patches.install(model.hf)
    engine = Engine(model.hf, plain.token_budget)

    # Each is tried with those after it off, so that a fault is laid at the right door.
    prove(FLASH_ATTENTION, lambda: trials.flash_attention(model.hf))
    if trial.decodes:
        prove(DECODE_KERNEL, lambda: trials.decode_kernel(engine))
    with switched_off(COMPILING, CUDA_GRAPHS):
        fault = first_fault(lambda: trial.repeat_on(engine))
    if fault:
        unpatch()
        ranks.say(f"{slower}: the engine {fault}.")
        return None

    with switched_off(CUDA_GRAPHS):
        prove_compiling(lambda: trials.compiled_gate(model.hf))
        prove_compiling(lambda: trial.repeat_on(engine))
    prove(CUDA_GRAPHS, lambda: trial.decode_twice_on(engine))
    WORKSPACE.clear()  # the optimizer will move the weights that these graphs read
    return engine


def start_any_family(model: "Model", plain: "PlainPath") -> "AnyFamilyPath | None":
    """The next best for a model without the engine, or None if it must take the plain path. Every rank calls this."""
    from engine.any_family import AnyFamilyPath  # a second to import, which --help should not wait for

    if not needs_vision(model.role):
        return None
    trial = trials.Trial(model, plain)
    path = AnyFamilyPath(plain)
    fault = first_fault(lambda: trial.repeat_on_any_family(path))
    if fault:
        ranks.say(f"{model.name} reads an image again for each caption: sharing its KV cache {fault}.")
        return None
    return path


def start_training(engine: Engine) -> None:
    """Every rank calls this, once it is known which weights train."""
    prove_compiling(lambda: trials.compiled_gradient(engine))
    engine.encode_images.remember_from_now_on()


def prove_compiling(check: Callable[[], None]) -> None:
    if ON[COMPILING]:
        compiling.tolerate_failures(False)
        prove(COMPILING, check)
        compiling.tolerate_failures(True)


def prove(mechanism: str, check: Callable[[], None]) -> None:
    if not ON[mechanism]:
        return
    fault = first_fault(check)
    if fault:
        ON[mechanism] = False
        ranks.say(f"Going on without {mechanism}, which {fault}.")


def first_fault(check: Callable[[], None]) -> str:
    """What went wrong on the first rank where anything did, or an empty string."""
    fault = ""
    try:
        check()
    except torch.OutOfMemoryError:
        raise
    except trials.Disagreement as error:
        fault = str(error)
    except Exception as error:  # a compiler, a kernel or a driver may raise anything
        cause = " ".join(str(error).split())[:200]
        fault = f"raised {type(error).__name__}: {cause}"
    return next(filter(None, ranks.gather(fault)), "")


def switched_on(dtype: torch.dtype) -> list[str]:
    """The GPU mechanisms that the engine will use."""
    return [name for name in ON if ON[name] and (name != FLASH_ATTENTION or dtype == torch.bfloat16)]
