"""Before any weights are downloaded: whether the memory and the disk can hold a job, and if not, what would fit."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import transformers

from engine.startup import switched_on
from model import Model, PlainPath
from support import hardware, ranks
from support.errors import UserError
from support.settings import ModelSettings
from support.sizes import Shape, cache_bytes, disk_bytes, shapes_of, training_memory

if TYPE_CHECKING:
    from train_grpo import Settings

AnySettings = TypeVar("AnySettings", bound=ModelSettings)
SPARE = 0.1  # of the room, which advice leaves free, since the estimates err low


def ways_to_train_in_less(settings: "Settings") -> Iterator[dict[str, Any]]:
    """Those that change the result least come first."""
    one_group = settings.max_image_tokens + settings.group_size * settings.max_new_tokens
    for method in ({}, {"freeze_vision": True}, {"lora_rank": settings.lora_rank or 16}):
        yield {**method, "checkpointing": True}
        for divisor in (2, 4):
            micro_batch_tokens = settings.micro_batch_tokens // divisor
            sampling_tokens = max(settings.sampling_tokens // divisor, min(one_group, settings.sampling_tokens))
            budgets = {"micro_batch_tokens": micro_batch_tokens, "sampling_tokens": sampling_tokens}
            yield {**method, "checkpointing": True, **budgets}


def require_memory(
    settings: AnySettings, memory: Callable[[AnySettings], dict[str, float]], ways: Iterator[dict[str, Any]], last: str
) -> None:
    """`ways` are changes of settings that take less. `last` is the advice that needs no such change."""
    on_gpu = torch.cuda.is_available()
    room = hardware.memory_bytes() / (1 if on_gpu else ranks.count())
    parts = memory(settings)
    if sum(parts.values()) <= room:
        return
    advice = f"Use {last}"
    for way in ways:
        if sum(memory(replace(settings, **way)).values()) <= (1 - SPARE) * room:
            flags = [
                f"--{name} {str(value).lower()}" for name, value in way.items() if value != getattr(settings, name)
            ]
            advice = f"It would fit with {' '.join(flags)}, or with {last}"
            break
    itemised = ", ".join(f"{gigabytes(size)} of {name}" for name, size in parts.items())
    raise UserError(
        f"this job needs about {gigabytes(sum(parts.values()))} {'on each GPU' if on_gpu else 'of RAM for each rank'} "
        f"({itemised}), and there are {gigabytes(room)}. {advice}. --check_room false tries it anyway"
    )


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def require_disk(policy: Shape, settings: "Settings") -> None:
    out = Path(settings.out).resolve()
    nearest_folder = next(folder for folder in (out, *out.parents) if folder.exists())
    room = shutil.disk_usage(nearest_folder).free
    room += sum(path.stat().st_size for path in out.glob("checkpoints/**/*.safetensors"))  # these count in the need
    needed = disk_bytes(policy, settings)
    if needed <= room:
        return
    advice = "Choose an --out on a larger disk"
    ways: dict[str, Any] = {"keep_checkpoints": 1, "save_every": 0, "lora_rank": 16}
    for name, value in ways.items():
        smaller = disk_bytes(policy, replace(settings, **{name: value}))
        if smaller <= (1 - SPARE) * room:
            advice += f", or --{name} {value}, which needs {gigabytes(smaller)}"
            break
    raise UserError(f"checkpoints will need {gigabytes(needed)} in {out}, and there are {gigabytes(room)}. {advice}")


# What the scripts call, on every rank


def check_training(settings: "Settings", models: Mapping[str, str]) -> None:
    def check() -> None:
        shapes = shapes_of(models, settings.precision)
        last = "smaller models"
        for gpus in (8, 4, 2) if torch.cuda.is_available() else ():
            if sum(training_memory(shapes, settings, gpus).values()) <= (1 - SPARE) * hardware.memory_bytes():
                last = f"{gpus} such GPUs"
        ways = ways_to_train_in_less(settings)
        require_memory(settings, lambda changed: training_memory(shapes, changed, ranks.count()), ways, last)
        require_disk(shapes["policy"], settings)

    if settings.check_room:
        ranks.on_first(check)


def check_inference(settings: ModelSettings, models: Mapping[str, str], rows: int = 0, new_tokens: int = 0) -> None:
    """For evaluation and curation. The first of `models` writes `rows` replies of `new_tokens` at a time."""

    def check() -> None:
        shapes = list(shapes_of(models, settings.precision).values())

        def memory(changed: ModelSettings) -> dict[str, float]:
            parts: dict[str, float] = {"weights": sum(shape.weight_bytes for shape in shapes)}
            if rows and torch.cuda.is_available():
                parts["KV cache"] = cache_bytes(shapes[0], changed, rows, 1, new_tokens)
            return parts

        ways = ({"sampling_tokens": settings.sampling_tokens // divisor} for divisor in (2, 4, 8, 16, 32))
        require_memory(settings, memory, ways, "smaller models")

    if settings.check_room and models:
        ranks.on_first(check)


def say_what_is_on(*models: Model | None) -> None:
    """One line, once the start-up check has seen each model."""
    loaded = [model for model in models if model]
    if not loaded:
        return
    dtype = loaded[0].hf.dtype
    with_engine = dict.fromkeys(model.role for model in loaded if model.engine)
    on = [f"the engine for {' and '.join(with_engine)}", *switched_on(dtype)] if with_engine else []
    sharing = dict.fromkeys(model.role for model in loaded if not isinstance(model.hf_path, PlainPath))
    if sharing:
        on.append(f"a shared KV cache for {' and '.join(sharing)}")
    ranks.say(
        f"{hardware.device_name()}, {'bf16' if dtype == torch.bfloat16 else 'fp32'}, {ranks.count()} "
        f"rank{'s' if ranks.count() > 1 else ''}, torch {torch.__version__}, transformers {transformers.__version__}. "
        f"On: {', '.join(on) or 'the plain path'}."
    )
