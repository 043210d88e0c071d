"""Before any weights are downloaded: whether the memory and the disk can hold a job, worked out from the configs.

The figures are estimates that err low, so what is refused could not have worked. Advice must fit with a tenth to spare.
"""

import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
import transformers
from torch import nn

from engine.startup import switched_on
from model import Model
from support import hardware, loading, lora, ranks
from support.errors import UserError
from support.settings import ModelSettings

if TYPE_CHECKING:
    from train_grpo import Settings

AnySettings = TypeVar("AnySettings", bound=ModelSettings)
SPARE = 0.1
LOGIT_BYTES = 12 * 2**27  # a chunk of logits, with its softmax and gradient


class Shape(NamedTuple):
    """A model's sizes, in numbers."""

    bytes_each: int
    parameters: int
    vision_parameters: int
    lora_parameters: int  # at rank 1
    adapted_parameters: int  # in the layers that LoRA changes
    layers: int
    hidden: int
    cache_per_token: int
    activations_per_token: int  # in one layer

    @property
    def weight_bytes(self) -> int:
        return self.parameters * self.bytes_each


def shape_of(name: str, role: str, precision: str) -> Shape:
    config = loading.read_config(name, role)
    with torch.device("meta"):
        model = loading.model_class(config).from_config(config)
    text = config.get_text_config()
    heads, hidden, layers = text.num_attention_heads, text.hidden_size, text.num_hidden_layers
    key_heads = getattr(text, "num_key_value_heads", None) or heads
    head_size = getattr(text, "head_dim", None) or hidden // heads
    adapted = lora.adapted_layers(model).values()
    return Shape(
        bytes_each=loading.dtype_of(name, precision).itemsize,
        parameters=count(model),
        vision_parameters=sum(map(count, loading.vision_modules(model))) if role == "policy" else 0,
        lora_parameters=sum(layer.in_features + layer.out_features for layer in adapted),
        adapted_parameters=sum(map(count, adapted)),
        layers=layers,
        hidden=hidden,
        cache_per_token=2 * layers * key_heads * head_size,
        activations_per_token=7 * hidden + 3 * getattr(text, "intermediate_size", 4 * hidden),
    )


def count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def shapes_of(models: Mapping[str, str], precision: str) -> dict[str, Shape]:
    return {role: shape_of(name, role, precision) for role, name in models.items()}


# Memory


def trained_parameters(policy: Shape, settings: "Settings") -> int:
    if settings.lora_rank:
        return settings.lora_rank * policy.lora_parameters
    return policy.parameters - (policy.vision_parameters if settings.freeze_vision else 0)


def cache_bytes(writer: Shape, settings: ModelSettings, images: int, group_size: int, new_tokens: int) -> int:
    tokens = images * (settings.max_image_tokens + group_size * new_tokens)
    return min(tokens, settings.sampling_tokens) * writer.cache_per_token * writer.bytes_each


def training_memory(shapes: Mapping[str, Shape], settings: "Settings", rank_count: int) -> dict[str, float]:
    """Bytes on one rank, by what they hold."""
    policy = shapes["policy"]
    trained = trained_parameters(policy, settings)
    state_bytes = 8 if policy.bytes_each == 4 else 12  # Adam's moments, and the fp32 masters of bf16 weights
    parts: dict[str, float] = {"weights": sum(shape.weight_bytes for shape in shapes.values())}
    judges_itself = "judge" in shapes and settings.judge in ("", settings.policy)
    if judges_itself:
        parts["weights"] -= policy.weight_bytes
    if (settings.kl_coef > 0 or judges_itself) and not settings.lora_rank:
        parts["weights"] += trained * policy.bytes_each  # the reference, which is also that judge
    parts["gradient and optimizer"] = trained * (4 + state_bytes / rank_count)
    if not torch.cuda.is_available():  # RAM is taken only as it is used, so the rest depends on the captions
        return parts

    images = math.ceil(settings.images_per_step / rank_count)
    parts["KV cache"] = cache_bytes(policy, settings, images, settings.group_size, settings.max_new_tokens)
    tokens = images * (settings.max_image_tokens + settings.group_size * settings.max_new_tokens)
    one_caption = settings.max_image_tokens + settings.max_new_tokens
    tokens = min(tokens, max(settings.micro_batch_tokens, one_caption))
    per_token = policy.layers * policy.activations_per_token
    if settings.checkpointing:  # each layer's input, and one layer with its gradients
        per_token = policy.layers * policy.hidden + 2 * policy.activations_per_token
    parts["activations"] = tokens * per_token * policy.bytes_each + LOGIT_BYTES
    return parts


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


# The disk


def disk_bytes(policy: Shape, settings: "Settings") -> int:
    """The most that `out` holds at once: a new checkpoint is whole before an old one goes."""
    weights = policy.weight_bytes
    if settings.lora_rank:  # merged weights are saved in fp32
        weights += policy.adapted_parameters * (4 - policy.bytes_each)
    checkpoint = weights + 12 * trained_parameters(policy, settings)
    saves = math.ceil(settings.steps / (settings.save_every or settings.steps))
    best = 2 * weights if settings.eval_data or settings.hold_out else 0  # and the one before it
    if saves > settings.keep_checkpoints:
        return (settings.keep_checkpoints + 1) * checkpoint + best
    return saves * checkpoint + weights + best  # with final/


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
    on = [f"the engine for {' and '.join(with_engine)}", *switched_on(dtype)] if with_engine else ["the plain path"]
    ranks.say(
        f"{hardware.device_name()}, {'bf16' if dtype == torch.bfloat16 else 'fp32'}, {ranks.count()} "
        f"rank{'s' if ranks.count() > 1 else ''}, torch {torch.__version__}, transformers {transformers.__version__}. "
        f"On: {', '.join(on)}."
    )
