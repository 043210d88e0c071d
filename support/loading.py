"""Hugging Face models and processors from a hub id or a folder, set up for training, and back to a folder."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import hardware, ranks
from support.errors import UserError, import_extra


@contextmanager
def reading_model(name: str, setting: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty() or ranks.rank() > 0:
        transformers.logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"setting {setting}: cannot load '{name}' as a folder or a hub id: {cause}") from error


def load_pretrained(name: str, setting: str, precision: str, needs_vision: bool) -> tuple[Any, Any]:
    """The model, frozen and with dropout off, and its processor or tokenizer."""
    with reading_model(name, setting):
        config = transformers.AutoConfig.from_pretrained(name)
        has_vision = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if needs_vision and (not has_vision or config.is_encoder_decoder):
            raise UserError(f"setting {setting}: {name} is not a decoder-only image-text model")
        if has_vision:
            loader, processor = transformers.AutoModelForImageTextToText, transformers.AutoProcessor
        elif config.is_encoder_decoder:
            loader, processor = transformers.AutoModelForSeq2SeqLM, transformers.AutoTokenizer
        else:
            loader, processor = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
        # Casting after loading would round the rotary frequencies too.
        model, report = loader.from_pretrained(name, dtype=hardware.dtype_for(precision), output_loading_info=True)
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"setting {setting}: {name} lacks {len(missing)} of its weights, such as {missing[0]}")
        processor = processor.from_pretrained(name)
    if needs_vision and not processor.chat_template:
        raise UserError(f"setting {setting}: {name} has no chat template; use an instruction-tuned model")
    return model.to(hardware.device()).eval().requires_grad_(False), processor


def clear_generation_defaults(model: Any, tokenizer: Any) -> list[int]:
    """Keeps only the stop tokens, and returns them. Qwen's own defaults would make every sample nearly greedy."""
    saved = model.generation_config
    listed = saved.eos_token_id if isinstance(saved.eos_token_id, list) else [saved.eos_token_id]
    stops = [token for token in dict.fromkeys([*listed, tokenizer.eos_token_id]) if token is not None]
    model.generation_config = transformers.GenerationConfig(
        eos_token_id=stops, pad_token_id=stops[0], decoder_start_token_id=saved.decoder_start_token_id
    )
    return stops


def banned_tokens(model: Any, tokenizer: Any) -> torch.Tensor:
    """An image token in a caption would break the next pass, and an id past the tokenizer's end has no text."""
    banned = torch.arange(model.config.get_text_config().vocab_size, device=model.device) >= len(tokenizer)
    for name in ("image_token_id", "video_token_id"):
        if (token := getattr(model.config, name, None)) is not None and token < len(banned):
            banned[token] = True
    return banned


def cap_image_tokens(processor: Any, limit: int) -> int | None:
    """Makes the processor scale images down to `limit` tokens. Returns the most it now gives, if we know its kind."""
    images = processor.image_processor
    if hasattr(images, "merge_size"):  # Qwen: one token per square of pixels
        most = min(images.size["longest_edge"], limit * (images.patch_size * images.merge_size) ** 2)
        images.size = type(images.size)(shortest_edge=min(images.size["shortest_edge"], most // 4), longest_edge=most)
        return limit
    if hasattr(images, "max_image_size") and hasattr(processor, "image_seq_len"):  # Idefics3: n x n tiles and the whole
        tile = images.max_image_size["longest_edge"]
        side = min(math.isqrt(max(limit // processor.image_seq_len - 1, 1)), images.size["longest_edge"] // tile)
        images.do_image_splitting = images.do_image_splitting and side > 1
        images.size = type(images.size)(longest_edge=tile * (side if images.do_image_splitting else 1))
        return max(limit, processor.image_seq_len)
    return None


def checkpoint_layers(model: nn.Module) -> None:
    """Hugging Face's own switch needs train mode, and so dropout."""
    for layer in model.modules():
        if isinstance(layer, transformers.modeling_layers.GradientCheckpointingLayer):
            layer.forward = partial(checkpointed, type(layer).forward, layer)


def checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Keeps none of the call's activations, and makes them again in the backward pass."""
    forward = partial(forward, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False) if torch.is_grad_enabled() else forward(*args)


def add_lora(model: nn.Module, decoder: nn.Module, rank: int, seed: int) -> Any:
    """Puts adapters on the decoder's linear layers, in place, and returns peft's handle on them."""
    peft = import_extra("peft", "lora_rank")
    inside = set(decoder.modules())
    targets = [name for name, layer in model.named_modules() if layer in inside and isinstance(layer, nn.Linear)]
    torch.manual_seed(seed)  # every rank draws the same adapters
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False).eval()


@torch.no_grad()
def save_pretrained(model: Any, processor: Any, folder: Path) -> None:
    """A folder that plain from_pretrained loads. Adapters are merged into a copy, so training goes on unchanged."""
    weights = {key.replace(".base_layer", ""): value for key, value in model.state_dict().items() if "lora_" not in key}
    for name, layer in model.named_modules():
        if hasattr(layer, "get_delta_weight"):
            weights[f"{name}.weight"] = (layer.weight + layer.get_delta_weight("default")).cpu()
    model.save_pretrained(folder, state_dict=weights)
    processor.save_pretrained(folder)
