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
from operator import call
from typing import Any

import torch
from torch import Tensor

from engine import attention, layers, t5
from engine.compiling import compiled_on_gpu
from engine.cpu_kernels import packed_weights
from engine.drawing import paged_inverse_cdf
from engine.graphs import WORKSPACE
from engine.kv_cache import KVCache, Sizes
from engine.towers import ImageEncoder
from support import batching
from support.forks import Fork, Prefix, map_by_length, padded_batch
from support.training.checkpointing import recomputed

# Families whose decoder layers are those of engine/layers.py. engine/any_family.py serves the others.
SHARED_FAMILIES = {"qwen2_5_vl", "qwen3_vl", "idefics3", "smolvlm", "llama", "qwen2", "qwen3"}
LOGITS_PER_CHUNK = 2**27 if torch.cuda.is_available() else 2**26
FP32_CPU_TOKENS = 256  # from here on a pass is no quicker for each token, and only takes more memory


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
        self.joined: list[layers.JoinedLayer] = []  # while it decodes

    @cached_property
    def encode_images(self) -> ImageEncoder:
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
        is_fp32_cpu = self.device.type == "cpu" and self.hf.dtype == torch.float32
        enough = FP32_CPU_TOKENS if is_fp32_cpu else self.token_budget
        return batching.pack_forks(prefix_lengths, branch_lengths, self.token_budget, enough)

    def next_token_logits(self, forks: Sequence[Fork], candidates: Tensor) -> Tensor:
        """[branches, *candidates.shape]: the logits of those tokens after each branch."""
        if t5.covers(self.hf.config):  # an encoder's prefix depends on what follows it, so nothing is shared

            def one_batch(batch: list[Fork]) -> Tensor:
                return t5.first_logits(self.hf, **padded_batch(batch, self.hf, side="right"))[:, candidates]

            return torch.stack(map_by_length(one_batch, forks, self.token_budget))

        logits = []
        for one_pass in batching.pack_forks(*lengths_of(forks), self.token_budget):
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
        lengths = [len(prompt) for prompt in prompts]
        sizes = self.cache_sizes(len(prompts), group_size, max(lengths), max_new_tokens)
        with packed_weights(self.decoder), packed_weights(self.hf.lm_head):
            self.joined = [layers.JoinedLayer.of(layer) for layer in self.decoder.layers]
            cache = WORKSPACE.cache_for(self, sizes)
            states = []
            for one_pass in batching.pack_forks(lengths, [[1]] * len(prompts), self.token_budget):
                forks = [Fork(prompts[index], [[]]) for index, _ in one_pass]
                layout = self.layout(forks)
                hidden = self.run_packed(forks, cache.recorders(layout, first_prompt=one_pass[0][0]))
                states.append(hidden[layout.branch_indices])
            cache.start(torch.cat(states), lengths, [self.next_position(prompt) for prompt in prompts])
            with torch.inference_mode():
                yield cache
            self.joined = []  # or they would keep weights alive that the optimizer has moved

    def cache_sizes(self, prompts: int, group_size: int, prompt_tokens: int, new_tokens: int) -> Sizes:
        heads = self.decoder.layers[0].self_attn
        shape = len(self.decoder.layers), heads.config.num_key_value_heads, heads.num_key_value_groups, heads.head_dim
        return Sizes(*shape, prompts, group_size, prompt_tokens, new_tokens)

    def decode_step(self, tokens: Tensor, positions: Tensor, caches: Sequence[layers.Attend]) -> Tensor:
        """[R] tokens to [R, H] states. Nothing here waits for the host, so a CUDA graph can replay it."""
        hidden = self.decoder.embed_tokens(tokens)
        rotation = self.rotation(hidden, positions[None])
        for layer, cache, joined in zip(self.decoder.layers, caches, self.joined, strict=True):
            hidden = layers.decoder_layer(layer, hidden, rotation, cache, joined)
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
        images = [prefix for prefix, _ in forks if "pixel_values" in prefix.inputs]
        if images:
            image_slots = (ids == self.hf.config.image_token_id).nonzero()[:, 0].to(self.device)
            embeddings, *deep_features = torch.cat(self.encode_images(images), 1)
            hidden = hidden.index_copy(0, image_slots, embeddings)
        for depth, (layer, attend) in enumerate(zip(self.decoder.layers, attend_by_layer)):
            run = getattr(layer, "checkpointed", call)
            hidden = run(layers.decoder_layer, layer, hidden, rotation, attend)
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
