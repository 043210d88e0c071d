"""The memory and the disk that a job takes, worked out from its models' configs. The estimates err low."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn

from support import loading, lora
from support.settings import ModelSettings

if TYPE_CHECKING:
    from train_grpo import Settings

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
    hidden, layers = text.hidden_size, text.num_hidden_layers
    heads = getattr(text, "num_attention_heads", None) or 1
    is_quantised = hasattr(config, "quantization_config")
    key_heads = getattr(text, "num_key_value_heads", None) or heads
    head_size = getattr(text, "head_dim", None) or hidden // heads
    adapted = lora.adapted_layers(model).values()
    return Shape(
        bytes_each=loading.dtype_of(name, precision).itemsize,
        parameters=count(model) // (4 if is_quantised else 1),  # at 4 bits, the least that is usual
        vision_parameters=sum(map(count, loading.vision_modules(model))) if role == "policy" else 0,
        lora_parameters=sum(layer.in_features + layer.out_features for layer in adapted),
        adapted_parameters=sum(map(count, adapted)),
        layers=layers,
        hidden=hidden,
        cache_per_token=2 * layers * key_heads * head_size,
        activations_per_token=7 * hidden + 3 * (getattr(text, "intermediate_size", None) or 4 * hidden),
    )


def count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def shapes_of(models: Mapping[str, str], precision: str) -> dict[str, Shape]:
    return {role: shape_of(name, role, precision) for role, name in models.items()}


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
    parts["activations"] = activation_bytes(policy, settings, rank_count)
    return parts


def activation_bytes(policy: Shape, settings: "Settings", rank_count: int) -> int:
    images = math.ceil(settings.images_per_step / rank_count)
    tokens = images * (settings.max_image_tokens + settings.group_size * settings.max_new_tokens)
    one_caption = settings.max_image_tokens + settings.max_new_tokens
    tokens = min(tokens, max(settings.micro_batch_tokens, one_caption))
    per_token = policy.layers * policy.activations_per_token
    if settings.checkpointing:  # each layer's input, and one layer with its gradients
        per_token = policy.layers * policy.hidden + 2 * policy.activations_per_token
    return tokens * per_token * policy.bytes_each + LOGIT_BYTES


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
