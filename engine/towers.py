"""The vision tower's output for a prompt's image, computed as seldom as it can be."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from support.forks import Prefix
from support.loading import trains, vision_modules

REMEMBERED_BYTES = 2**27  # of a frozen tower's output, kept from step to step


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

    def __call__(self, prefix: Prefix) -> Tensor:
        """[1 + deep layers, image tokens, H]. Computed once per step, and once more if a gradient must reach it."""
        if prefix.image in self.remembered:
            prefix.computed[self.tower] = self.remembered[prefix.image]
        needs_gradient = torch.is_grad_enabled() and trains(self.tower)
        if self.tower in prefix.computed and not needs_gradient:
            return prefix.computed[self.tower]
        features = self.encode(prefix)
        prefix.computed[self.tower] = features.detach()
        if prefix.image is not None and features.nbytes <= self.room:
            self.remembered[prefix.image] = features.detach()
            self.room -= features.nbytes
        return features

    def encode(self, prefix: Prefix) -> Tensor:
        inputs = {name: value.to(self.hf.device) for name, value in prefix.inputs.items()}
        if "image_grid_thw" in inputs:  # Qwen
            output = self.tower(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])
            return torch.stack([output.pooler_output, *output.get("deepstack_features", [])])
        output = self.hf.model.get_image_features(inputs["pixel_values"], inputs.get("pixel_attention_mask"))
        return torch.cat(list(output.pooler_output))[None]
