"""Hugging Face models behind one idea: run a prefix once, and several branches from it.

    [ image + instruction | caption 1 | caption 2 | ... ]     policy and reference
    [ caption             | question 1 | question 2 | ... ]   scorer

They are packed into one row. Each branch continues the prefix's positions and attends to the prefix and to itself, so
it computes what it would alone, gradients included.

Axes: B prefixes, G branches per prefix, T caption tokens, N packed tokens, H hidden size, V vocabulary.
"""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from engine import attention, kernels, layers, t5
from engine.cache import Cache, Caches, LayerCache, Sizes
from engine.compiling import compiled_on_gpu
from support import batching, loading, ranks
from support.errors import if_out_of_memory
from support.prompts import Prompter
from support.settings import ModelSettings

# Families whose decoder layers are those of support/layers.py. Any other model runs unshared.
SHARED_FAMILIES = {"qwen2_5_vl", "qwen3_vl", "idefics3", "smolvlm", "llama", "qwen2", "qwen3"}
LOGITS_PER_CHUNK = 2**27 if torch.cuda.is_available() else 2**26
REMEMBERED_NUMBERS = 2**26  # of a frozen tower's output, kept from step to step


@dataclass
class Prefix:
    inputs: dict[str, Tensor]  # the processor's output: input_ids [1, P], and the pixels if there is an image
    positions: Tensor  # [3, P] for Qwen's time, height and width, otherwise [1, P]
    features: dict[nn.Module, Tensor] = field(default_factory=dict)  # the encoded image, by tower

    def __len__(self) -> int:
        return self.positions.shape[1]

    @property
    def next_position(self) -> int:
        return int(self.positions.max()) + 1  # not the length: Qwen's image tokens share positions

    def followed_by(self, branch: Sequence[int]) -> dict[str, Tensor]:
        """The inputs of the whole, unshared sequence. Per-token inputs, such as token types, go on as they ended."""
        inputs = {
            name: torch.cat([value, value[:, [-1] * len(branch)]], 1) if value.shape[:2] == (1, len(self)) else value
            for name, value in self.inputs.items()
        }
        inputs["input_ids"][0, len(self) :] = torch.tensor(branch, dtype=torch.long)
        return inputs


Fork = tuple[Prefix, list[list[int]]]  # a prefix and its branches


class Model:
    """A policy, reference, scorer or judge. It is frozen until `unfreeze`."""

    def __init__(self, name: str, role: str, limits: ModelSettings) -> None:
        self.name, self.micro_batch_tokens = name, limits.micro_batch_tokens
        self.hf, processor = loading.load_pretrained(name, role, limits.precision, needs_vision=role != "scorer")
        self.device, config = self.hf.device, self.hf.config
        self.prompter = Prompter(processor, limits.max_image_tokens)
        self.stop_tokens = loading.clear_generation_defaults(self.hf, self.prompter.tokenizer)
        self.banned = loading.banned_tokens(self.hf, self.prompter.tokenizer)  # [V] true where never sampled
        self.adapters: Any = None
        self.switch: Callable[[], AbstractContextManager] = nullcontext  # LoRA's reference switches the adapters off
        self.caches = Caches()
        self.known_images: dict[Hashable, dict[nn.Module, Tensor]] = {}
        self.room_for_images = 0
        self.run_layer: Callable[..., Tensor] = layers.decoder_layer

        kernels.install(self.hf)
        text = config.get_text_config()
        self.shared = {config.model_type, text.model_type.removesuffix("_text")} <= SHARED_FAMILIES
        self.shared &= not getattr(text, "use_sliding_window", False)
        if not self.shared and not config.is_encoder_decoder:
            ranks.say(f"{name} ({config.model_type}) has no shared-prefix path, so it runs unshared, which is slower.")

    @property
    def decoder(self) -> Any:
        return self.hf.get_decoder()

    @property
    def vision(self) -> list[nn.Module]:
        """The tower and the projection that follows it."""
        return [module for module in self.hf.base_model.children() if self.decoder not in module.modules()]

    @property
    def state_size(self) -> int:
        return self.hf.lm_head.in_features if self.shared else len(self.banned)

    def unfreeze(self, freeze_vision: bool, checkpointing: bool = False, lora_rank: int = 0, seed: int = 0) -> None:
        if lora_rank:
            self.adapters = loading.add_lora(self.hf, self.decoder, lora_rank, seed)
        else:
            self.hf.requires_grad_(True)
            for module in self.vision:
                module.requires_grad_(not freeze_vision)
        if not any(map(trains, self.vision)):
            self.room_for_images = REMEMBERED_NUMBERS // (self.prompter.max_image_tokens or 2**31) // self.state_size
        if checkpointing:
            loading.checkpoint_layers(self.hf)
            self.run_layer = partial(loading.checkpointed, layers.decoder_layer)

    def as_reference(self) -> "Model":
        """The model as it is now, for the KL penalty. Weights that never change are not copied."""
        reference = copy.copy(self)
        if self.adapters:
            reference.switch = self.adapters.disable_adapter
        else:
            frozen = {id(module): module for module in self.vision if not trains(module)}
            reference.hf = copy.deepcopy(self.hf, frozen).requires_grad_(False)
        return reference

    # Prompts

    def prefix(self, image: Image, text: str, reply: str = "") -> Prefix:
        inputs = self.prompter.with_image(self.prompter.render(text, with_image=True, reply=reply), image)
        if self.shared and "image_grid_thw" in inputs:
            return Prefix(inputs, self.hf.model.get_rope_index(**inputs)[0][:, 0])
        return Prefix(inputs, torch.arange(inputs["input_ids"].shape[1])[None])

    def remember(self, image: Hashable, prefix: Prefix) -> Prefix:
        """A frozen tower need not encode an image again in a later epoch or evaluation, as far as there is room."""
        if image in self.known_images or len(self.known_images) < self.room_for_images:
            prefix.features = self.known_images.setdefault(image, prefix.features)
        return prefix

    def fork(self, image: Image | None, texts: Sequence[str], reply: str = "") -> Fork:
        """Several prompts, as the tokens that they share and the rest of each."""
        common, branches = self.prompter.split([self.prompter.render(text, bool(image), reply) for text in texts])
        if image is None:
            ids = torch.tensor([common], dtype=torch.long)
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            return Prefix(inputs, torch.arange(len(common))[None]), branches
        first = self.prefix(image, texts[0], reply)
        end, per_token = len(first) - len(branches[0]), (1, len(first))
        inputs = {
            name: value[:, :end] if value.shape[:2] == per_token else value for name, value in first.inputs.items()
        }
        return Prefix(inputs, first.positions[:, :end]), branches

    # The shared pass

    def states(self, forks: Sequence[Fork]) -> Tensor:
        """[N, H]: for each branch in turn, the state after its prefix and then after each of its tokens."""
        if not self.shared:
            return torch.cat([self.unshared_logits(*fork) for fork in forks])
        layout = self.layout(forks)
        return self.run_packed(forks, [layout] * len(self.decoder.layers)).index_select(0, layout.branch_indices)

    def layout(self, forks: Sequence[Fork]) -> attention.Branches:
        lengths = [[len(branch) for branch in branches] for _, branches in forks]
        return attention.Branches([len(prefix) for prefix, _ in forks], lengths, self.device)

    def run_packed(self, forks: Sequence[Fork], attend_by_layer: Sequence[layers.Attend]) -> Tensor:
        tokens, positions = [], []
        for prefix, branches in forks:
            tokens += [prefix.inputs["input_ids"][0], *(torch.tensor(branch, dtype=torch.long) for branch in branches)]
            after = [prefix.next_position + torch.arange(len(branch)) for branch in branches]
            positions += [prefix.positions, *(steps.expand(len(prefix.positions), -1) for steps in after)]
        ids = torch.cat(tokens)  # [N]
        hidden = self.decoder.embed_tokens(ids.to(self.device))  # [N, H]
        rotation = self.rotation(hidden, torch.cat(positions, 1).to(self.device))

        features: Sequence[Tensor] = []  # the image's embeddings, then what Qwen3-VL adds after its first layers
        if images := [self.encode_image(prefix) for prefix, _ in forks if "pixel_values" in prefix.inputs]:
            image_slots = (ids == self.hf.config.image_token_id).nonzero()[:, 0].to(self.device)
            embeddings, *features = torch.cat(images, 1)
            hidden = hidden.index_copy(0, image_slots, embeddings)
        for depth, (layer, attend) in enumerate(zip(self.decoder.layers, attend_by_layer)):
            hidden = self.run_layer(layer, hidden, rotation, attend)
            if depth < len(features):
                hidden = hidden.index_add(0, image_slots, features[depth])
        return self.decoder.norm(hidden)

    def rotation(self, hidden: Tensor, positions: Tensor) -> layers.Rotation:
        """Rotary cosines and sines for positions [1 or 3, N]."""
        if hasattr(self.hf.base_model, "get_rope_index"):
            positions = positions.expand(3, -1)[:, None]
        cos, sin = self.decoder.rotary_emb(hidden, positions)
        return layers.rotation(cos[0], sin[0])

    def encode_image(self, prefix: Prefix) -> Tensor:
        """[1 + deep layers, image tokens, H]. Computed once per step, and once more if a gradient must reach it."""
        tower = self.vision[0]
        needs_gradient = torch.is_grad_enabled() and trains(tower)
        if tower in prefix.features and not needs_gradient:
            return prefix.features[tower]
        pixels = {name: value.to(self.device) for name, value in prefix.inputs.items()}
        if "image_grid_thw" in pixels:
            output = tower(pixels["pixel_values"], grid_thw=pixels["image_grid_thw"])
            features = torch.stack([output.pooler_output, *output.get("deepstack_features", [])])
        else:
            output = self.hf.model.get_image_features(pixels["pixel_values"], pixels.get("pixel_attention_mask"))
            features = torch.cat(list(output.pooler_output))[None]
        prefix.features[tower] = features.detach()
        return features

    def unshared_logits(self, prefix: Prefix, branches: list[list[int]]) -> Tensor:
        """The plain way: one whole sequence per branch. Logits stand in for states, since a model may rescale them."""
        logits = self.hf(**self.batch([(prefix, branches)], pad_left=False), use_cache=False).logits
        return torch.cat([row[len(prefix) - 1 : len(prefix) + len(branch)] for row, branch in zip(logits, branches)])

    def batch(self, forks: Sequence[Fork], pad_left: bool) -> dict[str, Tensor]:
        rows = [prefix.followed_by(branch) for prefix, branches in forks for branch in branches]
        return {
            name: value.to(self.device, self.hf.dtype if value.is_floating_point() else None)
            for name, value in batching.collate(rows, pad_left).items()
        }

    def logits(self, states: Tensor) -> Tensor:
        return self.hf.lm_head(states) if self.shared else states

    # Log-probabilities of captions

    def micro_batches(self, prompts: Sequence[Prefix], mask: Tensor) -> Iterator[Tensor]:
        """Splits a [B, G, T] mask into masks of whole captions, each of which fits one pass."""
        lengths = [len(prompt) for prompt in prompts]
        for captions in batching.pack(lengths, mask.sum(-1).tolist(), self.micro_batch_tokens, self.shared):
            chosen = torch.zeros(mask.shape[:2], dtype=torch.bool)
            chosen[tuple(zip(*captions))] = True
            yield mask & chosen[..., None].to(mask.device)

    def caption_states(self, prompts: Sequence[Prefix], tokens: Tensor, mask: Tensor) -> Tensor:
        """[N, H]: the state before each token of tokens[mask]. This is the only shift by one."""
        forks = [
            (prompt, [caption[: length - 1].tolist() for caption, length in zip(group, lengths) if length])
            for prompt, group, lengths in zip(prompts, tokens.cpu(), mask.sum(-1).tolist())
            if any(lengths)
        ]
        with self.switch():
            return self.states(forks)

    def logprobs(self, prompts: Sequence[Prefix], tokens: Tensor, mask: Tensor, temperature: float) -> Tensor:
        """[N]: the log-probability of each token of tokens[mask]."""

        def head(states: Tensor, targets: Tensor) -> Tensor:
            return chosen_logprobs(self.logits(states), self.banned, temperature, targets)

        # [N, V] logits would outweigh all the other activations, so they are made in chunks, and again in backward.
        rows = max(1, LOGITS_PER_CHUNK // len(self.banned))
        *chunks, last = zip(self.caption_states(prompts, tokens, mask).split(rows), tokens[mask].split(rows))
        return torch.cat([*(loading.checkpointed(head, *chunk) for chunk in chunks), head(*last)])

    # Choosing among labels

    @torch.no_grad()
    @if_out_of_memory("lower --micro_batch_tokens")
    def label_logits(self, forks: Sequence[Fork], labels: Sequence[str], use_generate: bool = False) -> Tensor:
        """[branches, labels]: the logit of each one-token label as the token that follows each branch."""
        tokens = torch.tensor(self.prompter.label_tokens(labels), device=self.device)  # [labels, spellings]
        pairs = [(index, member) for index, (_, branches) in enumerate(forks) for member in range(len(branches))]
        prefix_lengths = [len(prefix) for prefix, _ in forks]
        lengths = [[len(branch) for branch in branches] for _, branches in forks]
        padded = use_generate or self.hf.config.is_encoder_decoder  # an encoder's prefix depends on what follows it
        if padded:
            whole = [prefix_lengths[index] + lengths[index][member] for index, member in pairs]
            passes = [[pairs[row] for row in rows] for rows in batching.by_length(whole, self.micro_batch_tokens)]
        else:
            passes = list(batching.pack(prefix_lengths, lengths, self.micro_batch_tokens, self.shared))

        results: dict[tuple[int, int], Tensor] = {}
        for chosen in passes:
            part = [
                (forks[index][0], [forks[index][1][member] for _, member in members])
                for index, members in groupby(chosen, key=lambda pair: pair[0])
            ]
            if t5.covers(self.hf.config) and not use_generate:
                logits = t5.first_logits(self.hf, **self.batch(part, pad_left=False))
            elif padded:
                logits = self.generate(part, max_new_tokens=1, output_logits=True).logits[0]
            else:
                last = torch.tensor([lengths[index][member] + 1 for index, member in chosen]).cumsum(0) - 1
                logits = self.logits(self.states(part)[last])
            results.update(zip(chosen, logits[:, tokens].amax(-1).float().cpu()))
        return torch.stack([results[pair] for pair in pairs]) if pairs else torch.zeros(0, len(labels))

    # Decoding

    def prefill(self, prompts: Sequence[Prefix], group_size: int, max_new_tokens: int) -> tuple[Cache, Tensor]:
        """Runs each prompt once. Returns the cache, and the state [B * G, H] that gives each row's first token."""
        lengths, heads = [len(prompt) for prompt in prompts], self.decoder.layers[0].self_attn
        shape = len(self.decoder.layers), heads.config.num_key_value_heads, heads.num_key_value_groups, heads.head_dim
        sizes = Sizes(*shape, len(prompts), group_size, max(lengths), max_new_tokens)
        cache = self.caches.get(sizes, self.hf.dtype, self.device)
        cache.start(lengths, [prompt.next_position for prompt in prompts])
        states = []
        for chosen in batching.pack(lengths, [[1]] * len(prompts), self.micro_batch_tokens):
            forks: list[Fork] = [(prompts[index], [[]]) for index, _ in chosen]
            layout = self.layout(forks)
            states.append(self.run_packed(forks, cache.recorders(layout, chosen[0][0]))[layout.branch_indices])
        return cache, torch.cat(states).repeat_interleave(group_size, 0)

    def decode_step(self, tokens: Tensor, positions: Tensor, caches: list[LayerCache]) -> Tensor:
        """[rows] tokens to [rows, H] states. Nothing here waits for the host, so a CUDA graph can replay it."""
        hidden = self.decoder.embed_tokens(tokens)
        rotation = self.rotation(hidden, positions[None])
        for layer, cache in zip(self.decoder.layers, caches):
            hidden = decode_layer(layer, hidden, rotation, cache)
        return self.decoder.norm(hidden)

    def generate(self, forks: Sequence[Fork], **options: Any) -> Any:
        """Hugging Face's generate on every branch. Greedy unless told otherwise."""
        is_seq2seq = self.hf.config.is_encoder_decoder
        batch = self.batch(forks, pad_left=not is_seq2seq)
        output = self.hf.generate(**batch, **options, use_cache=True, return_dict_in_generate=True)
        output.sequences = output.sequences[:, 1 if is_seq2seq else batch["input_ids"].shape[1] :]  # new tokens only
        return output


def trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def log_softmax(logits: Tensor, banned: Tensor, temperature: float) -> Tensor:
    """The policy's distribution, [rows, V]. The sampler and the loss both get it here, so they cannot disagree."""
    return torch.where(banned, -torch.inf, 0.0).add(logits, alpha=1 / temperature).log_softmax(-1)  # in fp32


@compiled_on_gpu
def chosen_logprobs(logits: Tensor, banned: Tensor, temperature: float, tokens: Tensor) -> Tensor:
    return log_softmax(logits, banned, temperature).gather(-1, tokens[:, None])[:, 0]


decode_layer = compiled_on_gpu(layers.decoder_layer)  # once, for all the layers
