"""LoRA: adapters on the decoder's linear layers, and a saved form that loses nothing of what they have learnt."""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from support.errors import import_extra
from support.loading import ADAPTER


def adapted_layers(model: Any) -> dict[str, nn.Linear]:
    in_decoder = set(model.get_decoder().modules())
    return {
        name: layer for name, layer in model.named_modules() if layer in in_decoder and isinstance(layer, nn.Linear)
    }


def add_adapters(model: Any, rank: int, seed: int) -> Any:
    """In place. Returns peft's handle on them."""
    peft = import_extra("peft", "lora_rank")
    torch.manual_seed(seed)  # every rank draws the same adapters
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(adapted_layers(model)))
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False).eval()


@torch.no_grad()
def save_merged(model: Any, folder: Path) -> None:
    """A folder for plain from_pretrained, with the adapter in a subfolder. The model itself does not change.

    An update is far smaller than its weight, so their sum is kept in fp32, and the config says to load it so.
    """
    weights, adapter = {}, {}
    for key, value in model.state_dict().items():
        if "lora_" in key:
            adapter["base_model.model." + key.replace(".default", "")] = value.cpu().clone()  # peft's own names
        else:
            weights[key.replace(".base_layer", "")] = value
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_A"):
            down, up = layer.lora_A["default"].weight.float(), layer.lora_B["default"].weight.float()
            weights[f"{name}.weight"] = (layer.weight + layer.scaling["default"] * up @ down).cpu()
    model.save_pretrained(folder, state_dict=weights)

    config = copy.deepcopy(model.config)
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        part.dtype = torch.float32
    config.save_pretrained(folder)
    model.peft_config["default"].save_pretrained(folder / ADAPTER)
    save_file(adapter, folder / ADAPTER / "adapter_model.safetensors")
