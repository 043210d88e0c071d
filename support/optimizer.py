"""AdamW on fp32 master weights, with the masters and moments sharded over the ranks (ZeRO-1).

bf16 has 8 bits of precision, so a step of 1e-6 on a bf16 weight would be rounded away. The model's weights become views
into one flat tensor; a step reduce-scatters the gradient, updates this rank's slice and all-gathers the weights.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim.adamw import adamw

from support import ranks
from support.batching import round_up
from support.errors import UserError

ALIGNMENT = 64  # elements; matrix kernels are fastest on aligned weights
MOST_SKIPS_IN_A_ROW = 5
# Renamed since torch 2.11.
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class Optimizer:
    def __init__(self, model: nn.Module, max_grad_norm: float = 0.0) -> None:
        self.max_grad_norm = max_grad_norm or math.inf
        self.updates = 0
        self.skips_in_a_row = 0
        self.steps_begun = 0  # in this process; it tells whether an error came before or after the weights changed
        # Matrices first, so that the engine finds q, k and v side by side, and their biases too.
        in_order = sorted(model.named_parameters(), key=lambda named: named[1].dim() < 2)
        parameters = {name: weight for name, weight in in_order if weight.requires_grad}
        self.spans, size = {}, 0
        for name, weight in parameters.items():
            self.spans[name] = slice(size, size + weight.numel())
            size += round_up(weight.numel(), ALIGNMENT)
        shard_size = round_up(size, ALIGNMENT * ranks.count()) // ranks.count()
        self.shard = slice(ranks.rank() * shard_size, (ranks.rank() + 1) * shard_size)

        self.weights = next(iter(parameters.values())).new_zeros(shard_size * ranks.count())
        for name, weight in parameters.items():
            weight.data = self.weights[self.spans[name]].view_as(weight).copy_(weight.data)
        self.gradient = torch.zeros_like(self.weights, dtype=torch.float32)
        self.gradients: dict[Tensor, Tensor] = {
            weight: self.gradient[self.spans[name]].view_as(weight) for name, weight in parameters.items()
        }
        self.stale: set[Tensor] = set()  # weights whose gradient is still the last step's
        for weight in parameters.values():
            weight.register_post_accumulate_grad_hook(self.accumulate)
        master = self.weights[self.shard].float()
        self.state = {"master": master, "mean": torch.zeros_like(master), "variance": torch.zeros_like(master)}

    def accumulate(self, weight: Tensor) -> None:
        """Micro-batches add up in fp32."""
        assert weight.grad is not None
        if weight in self.stale:  # overwriting is quicker than zeroing and adding
            self.gradients[weight].copy_(weight.grad)
            self.stale.remove(weight)
        else:
            self.gradients[weight] += weight.grad
        weight.grad = None

    def reduced_gradient(self) -> Tensor:
        """This rank's slice of the sum of every rank's gradient."""
        for weight in self.stale:
            self.gradients[weight].zero_()
        if dist.is_initialized():
            reduce_scatter(self.gradient[self.shard], self.gradient)
        return self.gradient[self.shard]

    @torch.no_grad()
    def step(self, lr: float) -> float | None:
        """Returns the gradient's norm before clipping, or None if it was not finite and the step was skipped."""
        ranks.barrier()  # so that a dead rank is an error here, and not a wait inside NCCL
        self.steps_begun += 1
        gradient = self.reduced_gradient()
        squares = torch.stack([part.dot(part) for part in gradient.split(2**22)])  # one long fp32 sum would drift
        norm = math.sqrt(ranks.total(squares.double().sum().item()))
        if math.isfinite(norm):
            self.adamw(gradient, lr, divisor=max(1.0, norm / self.max_grad_norm))
            self.share_weights()
            self.updates, self.skips_in_a_row = self.updates + 1, 0
        else:
            self.skips_in_a_row += 1
            ranks.say("The gradient is not finite, so this update is skipped.")
            if self.skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
                raise UserError(f"{self.skips_in_a_row} gradients in a row were not finite; try a lower --lr")
        self.stale = set(self.gradients)
        return norm if math.isfinite(norm) else None

    def adamw(self, gradient: Tensor, lr: float, divisor: float) -> None:
        def in_parts(flat: Tensor) -> list[Tensor]:
            return list(flat.split(2**28))

        master, mean, variance = map(in_parts, self.state.values())
        gradients = in_parts(gradient)
        counts = [gradient.new_tensor(self.updates) for _ in master]
        options: dict[str, Any] = {"beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "weight_decay": 0.0, "lr": lr}
        options |= {"grad_scale": gradient.new_tensor(divisor)}  # clips in the same pass
        adamw(master, gradients, mean, variance, [], counts, fused=True, amsgrad=False, maximize=False, **options)

    def share_weights(self) -> None:
        self.weights[self.shard] = self.state["master"]
        if dist.is_initialized():
            all_gather(self.weights, self.weights[self.shard])

    # Saved state is keyed by parameter name and offset, so that any number of ranks can read it.

    def pieces(self) -> Iterator[tuple[str, int, slice]]:
        """For each parameter that reaches into this rank's slice: its name, the offset into it, and the place here."""
        for name, span in self.spans.items():
            start, stop = max(span.start, self.shard.start), min(span.stop, self.shard.stop)
            if start < stop:
                yield name, start - span.start, slice(start - self.shard.start, stop - self.shard.start)

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        tensors = {}
        for name, offset, place in self.pieces():
            for kind, flat in self.state.items():
                tensors[f"{kind}:{name}:{offset}"] = flat[place]
        counts = {"updates": str(self.updates), "skips_in_a_row": str(self.skips_in_a_row)}
        save_file(tensors, folder / f"rank-{ranks.rank()}.safetensors", counts)

    def load(self, folder: Path) -> None:
        wanted = {name: (offset, place) for name, offset, place in self.pieces()}
        missing = len(self.state) * sum(place.stop - place.start for _, place in wanted.values())
        for path in folder.glob("rank-*.safetensors"):
            with safe_open(path, "pt") as file:
                self.updates = int(file.metadata()["updates"])
                self.skips_in_a_row = int(file.metadata()["skips_in_a_row"])
                for key in file.keys():  # noqa: SIM118
                    kind, name, saved_offset = key.split(":")
                    if name not in wanted:
                        continue
                    offset, place = wanted[name]
                    saved, here = file.get_slice(key), self.state[kind][place]
                    shift = int(saved_offset) - offset  # where the saved piece starts, counted from the start of ours
                    start = max(shift, 0)
                    stop = min(shift + saved.get_shape()[0], len(here))
                    if start < stop:
                        here[start:stop] = saved[start - shift : stop - shift]
                        missing -= stop - start
        if missing:
            raise UserError(f"{folder} does not hold the state of every weight that is being trained")
