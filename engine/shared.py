"""The engine: the methods of model.PlainPath, with each prefix run once for all its branches.

    [ prefix | branch 1 | branch 2 | ... | next prefix | ... ]

They are packed into one row. Each branch continues its prefix's positions and attends to the prefix and to itself, so
it computes what it would alone, gradients included.

Axes: B prefixes, G branches per prefix, N packed tokens, R rows, H hidden size, V vocabulary.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from engine import attention, cpu_kernels, layers, t5
from engine.compiling import compiled_on_gpu
from engine.drawing import paged_inverse_cdf
from engine.graphs import WORKSPACE
from engine.kv_cache import KVCache, LayerCache, Sizes
from engine.towers import ImageEncoder
from support import batching
from support.forks import Fork, Prefix, map_by_length, padded_batch

# Families whose decoder layers are those of engine/layers.py. Any other model takes the plain path.
SHARED_FAMILIES = {"qwen2_5_vl", "qwen3_vl", "idefics3", "smolvlm", "llama", "qwen2", "qwen3"}
LOGITS_PER_CHUNK = 2**27 if torch.cuda.is_available() else 2**26

decode_layer = compiled_on_gpu(layers.decoder_layer)  # compiled once, for all the layers


def covers(config: Any) -> bool:
    text = config.get_text_config()
    families = {config.model_type, text.model_type.removesuffix("_text")}
    return t5.covers(config) or (families <= SHARED_FAMILIES and not getattr(text, "use_sliding_window", False))


class Engine:
    def __init__(self, hf: Any, token_budget: int) -> None:
        self.hf = hf
        self.token_budget = token_budget
        self.device = hf.device
        self.decoder = hf.get_decoder()

    @cached_property
    def encode_image(self) -> ImageEncoder:
        return ImageEncoder(self.hf)

    # The plain path's methods

    def forward(self, forks: Sequence[Fork]) -> Tensor:
        """[N, H]: for each branch in turn, the state after its prefix and then after each of its tokens."""
        layout = self.layout(forks)
        hidden = self.run_packed(forks, [layout] * len(self.decoder.layers))
        return hidden.index_select(0, layout.branch_indices)

    def on_logits(
        self, function: Callable[..., Tensor], states: Tensor, banned: Tensor, temperature: float, tokens: Tensor
    ) -> Tensor:
        """[N, V] logits would outweigh all the other activations, so they are made in chunks, and again in backward."""

        def head(states: Tensor, tokens: Tensor) -> Tensor:
            return compiled_on_gpu(function)(self.hf.lm_head(states), banned, temperature, tokens)

        rows = max(1, LOGITS_PER_CHUNK // len(banned))
        *chunks, last = zip(states.split(rows), tokens.split(rows))
        return torch.cat([*(recomputed(head, *chunk) for chunk in chunks), head(*last)])

    def split_into_passes(self, prefix_lengths: list[int], branch_lengths: list[list[int]]) -> list[batching.Pass]:
        return batching.pack_forks(prefix_lengths, branch_lengths, self.token_budget)

    def next_token_logits(self, forks: Sequence[Fork], candidates: Tensor) -> Tensor:
        """[branches, *candidates.shape]: the logits of those tokens after each branch."""
        if t5.covers(self.hf.config):  # an encoder's prefix depends on what follows it, so nothing is shared

            def one_batch(batch: list[Fork]) -> Tensor:
                return t5.first_logits(self.hf, **padded_batch(batch, self.hf, side="right"))[:, candidates]

            return torch.stack(map_by_length(one_batch, forks, self.token_budget))

        logits = []
        for one_pass in self.split_into_passes(*lengths_of(forks)):
            part = []
            for index, members in groupby(one_pass, key=lambda pair: pair[0]):
                prefix, branches = forks[index]
                part.append(Fork(prefix, [branches[member] for _, member in members]))
            outputs = torch.tensor([1 + len(forks[index].branches[member]) for index, member in one_pass])
            last_states = self.forward(part)[outputs.cumsum(0) - 1]
            logits.append(self.hf.lm_head(last_states)[:, candidates])
        return torch.cat(logits)

    # Decoding

    @contextmanager
    def prefill(self, prompts: Sequence[Prefix], group_size: int, max_new_tokens: int) -> Iterator[KVCache]:
        """Runs each prompt once, and gives a KV cache with G rows for each, ready for their first tokens."""
        heads = self.decoder.layers[0].self_attn
        lengths = [len(prompt) for prompt in prompts]
        sizes = Sizes(
            layers=len(self.decoder.layers),
            key_heads=heads.config.num_key_value_heads,
            queries=heads.num_key_value_groups,
            head_size=heads.head_dim,
            prompts=len(prompts),
            group_size=group_size,
            prompt_tokens=max(lengths),
            new_tokens=max_new_tokens,
        )
        with cpu_kernels.packed_weights(self.hf):
            cache = WORKSPACE.cache_for(self, sizes)
            states = []
            for one_pass in self.split_into_passes(lengths, [[1]] * len(prompts)):
                forks = [Fork(prompts[index], [[]]) for index, _ in one_pass]
                layout = self.layout(forks)
                hidden = self.run_packed(forks, cache.recorders(layout, first_prompt=one_pass[0][0]))
                states.append(hidden[layout.branch_indices])
            cache.start(torch.cat(states), lengths, [self.next_position(prompt) for prompt in prompts])
            with torch.inference_mode():
                yield cache

    def decode_step(self, tokens: Tensor, positions: Tensor, caches: list[LayerCache]) -> Tensor:
        """[R] tokens to [R, H] states. Nothing here waits for the host, so a CUDA graph can replay it."""
        hidden = self.decoder.embed_tokens(tokens)
        rotation = self.rotation(hidden, positions[None])
        for layer, cache in zip(self.decoder.layers, caches):
            hidden = decode_layer(layer, hidden, rotation, cache)
        return self.decoder.norm(hidden)

    def faster(self, choose_token: Callable[..., Any]) -> Callable[..., Any]:
        """rollout.choose_token, compiled, and with a quicker way to draw the same token."""
        return lambda *arguments: compiled_on_gpu(choose_token)(*arguments, paged_inverse_cdf)

    # The packed row

    def layout(self, forks: Sequence[Fork]) -> attention.Branches:
        return attention.Branches(*lengths_of(forks), self.device)

    def run_packed(self, forks: Sequence[Fork], attend_by_layer: Sequence[layers.Attend]) -> Tensor:
        """[N, H]: the state after every token of the row."""
        tokens, positions = [], []
        for prefix, branches in forks:
            tokens.append(prefix.inputs["input_ids"][0])
            positions.append(self.positions(prefix))
            first_position = self.next_position(prefix)
            for branch in branches:
                tokens.append(torch.tensor(branch, dtype=torch.long))
                positions.append((first_position + torch.arange(len(branch))).expand(len(positions[-1]), -1))
        ids = torch.cat(tokens)  # [N]
        hidden = self.decoder.embed_tokens(ids.to(self.device))  # [N, H]
        rotation = self.rotation(hidden, torch.cat(positions, 1).to(self.device))

        deep_features: Sequence[Tensor] = []  # what Qwen3-VL adds to the image's tokens after its first layers
        images = [self.encode_image(prefix) for prefix, _ in forks if "pixel_values" in prefix.inputs]
        if images:
            image_slots = (ids == self.hf.config.image_token_id).nonzero()[:, 0].to(self.device)
            embeddings, *deep_features = torch.cat(images, 1)
            hidden = hidden.index_copy(0, image_slots, embeddings)
        for depth, (layer, attend) in enumerate(zip(self.decoder.layers, attend_by_layer)):
            if layer.gradient_checkpointing:
                hidden = recomputed(layers.decoder_layer, layer, hidden, rotation, attend)
            else:
                hidden = layers.decoder_layer(layer, hidden, rotation, attend)
            if depth < len(deep_features):
                hidden = hidden.index_add(0, image_slots, deep_features[depth])
        return self.decoder.norm(hidden)

    def positions(self, prefix: Prefix) -> Tensor:
        """[3, P] for Qwen's time, height and width, and otherwise [1, P]."""
        if "image_grid_thw" not in prefix.inputs:
            return torch.arange(len(prefix))[None]
        if "positions" not in prefix.computed:
            prefix.computed["positions"] = self.hf.model.get_rope_index(**prefix.inputs)[0][:, 0]
        return prefix.computed["positions"]

    def next_position(self, prefix: Prefix) -> int:
        return int(self.positions(prefix).max()) + 1  # not the length: Qwen's image tokens share positions

    def rotation(self, hidden: Tensor, positions: Tensor) -> layers.Rotation:
        """Rotary cosines and sines for positions [1 or 3, N]."""
        if hasattr(self.hf.base_model, "get_rope_index"):
            positions = positions.expand(3, -1)[:, None]
        cos, sin = self.decoder.rotary_emb(hidden, positions)
        return layers.rotation(cos[0], sin[0])


def lengths_of(forks: Sequence[Fork]) -> tuple[list[int], list[list[int]]]:
    """Of each prefix, and of each of its branches."""
    return [len(fork.prefix) for fork in forks], [list(map(len, fork.branches)) for fork in forks]


def recomputed(function: Callable[..., Any], *args: Any) -> Any:
    """Gradient checkpointing: keeps none of the call's activations, and makes them again in the backward pass."""
    if torch.is_grad_enabled():
        return checkpoint(function, *args, use_reentrant=False)
    return function(*args)
