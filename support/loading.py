"""Hugging Face models and processors from a hub id or a folder."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import nn

from support import hardware, ranks
from support.errors import UserError

ADAPTER = "adapter"  # the subfolder in which a policy that was trained with LoRA has its adapter


@contextmanager
def reading_model(name: str, role: str) -> Iterator[None]:
    """`role` is the setting that names the model."""
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty() or ranks.rank() > 0:
        transformers.logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"setting {role}: cannot load '{name}' as a folder or a hub id: {cause}") from error


def read_config(name: str, role: str) -> Any:
    """It downloads no weights."""
    with reading_model(name, role):
        config = transformers.AutoConfig.from_pretrained(name)
    if needs_vision(role) and (not has_vision(config) or config.is_encoder_decoder):
        raise UserError(f"setting {role}: {name} is not a decoder-only image-text model")
    return config


def needs_vision(role: str) -> bool:
    return role not in ("scorer", "eval_scorer")


def has_vision(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def model_class(config: Any) -> Any:
    if has_vision(config):
        return transformers.AutoModelForImageTextToText
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def dtype_of(name: str, precision: str) -> torch.dtype:
    is_merged_lora = (Path(name) / ADAPTER / "adapter_config.json").is_file()
    if precision == "auto" and is_merged_lora:  # bf16 would round most of what it has learnt away
        return torch.float32
    return hardware.dtype_for(precision)


def load_pretrained(name: str, role: str, precision: str) -> tuple[Any, Any]:
    """The model, frozen and with dropout off, and its processor or tokenizer."""
    config = read_config(name, role)
    with reading_model(name, role):
        processor_class = transformers.AutoProcessor if has_vision(config) else transformers.AutoTokenizer
        processor = processor_class.from_pretrained(name)
        dtype = dtype_of(name, precision)  # casting after loading would round the rotary frequencies too
        model, report = model_class(config).from_pretrained(name, dtype=dtype, output_loading_info=True)
    missing = sorted(report["missing_keys"])
    if missing:
        raise UserError(f"setting {role}: {name} lacks {len(missing)} of its weights, such as {missing[0]}")
    if needs_vision(role) and not processor.chat_template:
        raise UserError(f"setting {role}: {name} has no chat template; use an instruction-tuned model")
    return model.to(hardware.device()).eval().requires_grad_(False), processor


def use_flash_attn_if_usable(model: Any) -> None:
    """For the plain path. transformers tests the package, and leaves the model as it was if that fails."""
    if model.device.type != "cuda" or model.dtype != torch.bfloat16:
        return
    try:
        if transformers.utils.is_flash_attn_2_available() and torch.cuda.is_bf16_supported(including_emulation=False):
            model.set_attn_implementation("flash_attention_2")
    except (ImportError, ValueError, OSError) as error:
        ranks.say(f"Going on without flash-attn: {error}")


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
        token = getattr(model.config, name, None)
        if token is not None and token < len(banned):
            banned[token] = True
    return banned


def vision_modules(model: Any) -> list[nn.Module]:
    """The tower and the projection that follows it."""
    decoder = model.get_decoder()
    return [module for module in model.base_model.children() if decoder not in module.modules()]


def trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())
