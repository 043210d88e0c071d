"""The vision tower's output for a prompt's image, computed as seldom as it can be."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from engine.cpu_kernels import packed_weights
from support.batching import chunks
from support.forks import Prefix
from support.loading import trains, vision_modules

REMEMBERED_BYTES = 2**27  # of a frozen tower's output, kept from step to step
IMAGES_PER_CALL = 64 if torch.cuda.is_available() else 1  # a GPU waits for each call's launches; a CPU gains nothing


class ImageEncoder:
    def __init__(self, hf: Any) -> None:
        self.hf = hf
        self.tower = vision_modules(hf)[0]
        self.remembered: dict[Hashable, Tensor] = {}
        self.room = 0  # bytes

    def remember_from_now_on(self) -> None:
        """A frozen tower need not encode an image again in a later epoch or evaluation, as far as there is room."""
        if not any(trains(module) for module in vision_modules(self.hf)):
            self.room = REMEMBERED_BYTES

    def __call__(self, prefixes: Sequence[Prefix]) -> list[Tensor]:
        """Each [1 + deep layers, image tokens, H]. Computed once per step, and again if a gradient must reach it."""
        for prefix in prefixes:
            if prefix.image in self.remembered:
                prefix.computed[self.tower] = self.remembered[prefix.image]
        needs_gradient = torch.is_grad_enabled() and trains(self.tower)
        wanted = [prefix for prefix in prefixes if needs_gradient or self.tower not in prefix.computed]
        fresh = {}
        with packed_weights(self.tower):
            for batch in chunks(wanted, IMAGES_PER_CALL):
                for prefix, features in zip(batch, self.encode(batch)):
                    fresh[id(prefix)] = features
                    self.keep(prefix, features.detach())
        return [fresh.get(id(prefix), prefix.computed[self.tower]) for prefix in prefixes]

    def keep(self, prefix: Prefix, features: Tensor) -> None:
        prefix.computed[self.tower] = features
        if prefix.image is not None and features.nbytes <= self.room:
            self.remembered[prefix.image] = features
            self.room -= features.nbytes

    def encode(self, prefixes: Sequence[Prefix]) -> Sequence[Tensor]:
        def joined(name: str, axis: int) -> Tensor:
            return torch.cat([self.on_device(prefix, name) for prefix in prefixes], axis)

        if "image_grid_thw" in prefixes[0].inputs:  # Qwen
            output = self.tower(joined("pixel_values", 0), grid_thw=joined("image_grid_thw", 0))
            features = torch.stack([output.pooler_output, *output.get("deepstack_features", [])])
        else:  # Idefics3, whose tiles all have one size
            mask = joined("pixel_attention_mask", 1) if "pixel_attention_mask" in prefixes[0].inputs else None
            output = self.hf.model.get_image_features(joined("pixel_values", 1), mask)
            features = torch.cat(list(output.pooler_output))[None]
        image_token = self.hf.config.image_token_id
        return features.split([int((prefix.inputs["input_ids"] == image_token).sum()) for prefix in prefixes], 1)

    def on_device(self, prefix: Prefix, name: str) -> Tensor:
        """Sent once for the sampler, the reference and the update."""
        if name not in prefix.computed:
            value = prefix.inputs[name].to(self.hf.device)
            prefix.computed[name] = value.to(self.hf.dtype) if value.is_floating_point() else value
        return prefix.computed[name]
