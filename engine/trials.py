"""What the start-up check runs: small passes whose right result is known. Each raises if it gets another.

Axes: N tokens, T caption tokens, V vocabulary.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import call
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from engine import attention, layers, towers
from engine.kv_cache import KVCache
from engine.shared import Engine
from engine.switches import COMPILING, DECODE_KERNEL, switched_off
from support.forks import Fork, Prefix
from support.loading import needs_vision
from support.training.checkpointing import recomputed

if TYPE_CHECKING:
    from engine.any_family import AnyFamilyPath
    from model import Model, PlainPath

CAPTIONS = ["A red circle lies to the left of a square.", "Two shapes on a pale background, side by side."]
KERNEL_LIMIT = 0.02  # relative error of one bf16 kernel; rounding gives about 0.003
NOISE_FACTOR = 4  # the engine may differ from the plain path by this many times what rounding does to the plain path
LEAST_LIMIT = 2e-3  # a GPU's fp32 convolutions round to 10 bits


class Disagreement(Exception):
    """Its text completes a sentence about the mechanism."""


def relative_error(ours: Tensor, right: Tensor) -> float:
    return float((ours.float() - right.float()).norm() / right.float().norm())


def require_close(ours: Tensor, right: Tensor, limit: float, what: str) -> None:
    error = relative_error(ours, right)
    if not error <= limit:  # NaN fails too
        raise Disagreement(f"got {what} wrong by {error:.2%}, where rounding explains {limit:.2%}")


# Single kernels, forward and backward


def require_same_function(ours: Callable, right: Callable, shapes: Sequence[tuple[int, ...]], hf: Any) -> None:
    """On random inputs of the model's precision. `right` gets them in fp32."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(hf.device, hf.dtype).requires_grad_() for shape in shapes]
    direction = torch.randn(shapes[0], generator=generator).to(hf.device)
    with torch.enable_grad():
        outputs = ours(*inputs), right(*(part.float() for part in inputs))
        gradients = [torch.autograd.grad((output * direction).sum(), inputs) for output in outputs]
    require_close(outputs[0].detach(), outputs[1].detach(), KERNEL_LIMIT, "its output")
    for gradient, right_gradient in zip(*gradients):
        require_close(gradient, right_gradient, KERNEL_LIMIT, "a gradient")


def compiled_gate(hf: Any) -> None:
    def eager(gate: Tensor, up: Tensor) -> Tensor:
        with switched_off(COMPILING):
            return layers.gated(F.silu, gate, up)

    require_same_function(lambda gate, up: layers.gated(F.silu, gate, up), eager, [(33, 256)] * 2, hf)


@torch.enable_grad()
def compiled_gradient(engine: Engine) -> None:
    """Both halves of a decoder layer, with attention left out: it would magnify their rounding."""
    layer = engine.decoder.layers[-1]
    generator = torch.Generator().manual_seed(0)
    width = layer.input_layernorm.weight.numel()
    hidden, direction = torch.randn(2, 33, width, generator=generator).to(engine.device, engine.hf.dtype)
    rotation = engine.rotation(hidden, torch.arange(33, device=engine.device)[None])
    inputs = [hidden.requires_grad_(), *(weight for weight in layer.parameters() if weight.requires_grad)]

    def gradients(run: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        output = run(layers.decoder_layer, layer, hidden, rotation, lambda q, k, v, _: q + (k + v).sum(1, keepdim=True))
        of_input, *of_weights = torch.autograd.grad((output * direction).sum(), inputs)
        return of_input, torch.cat([part.flatten() for part in of_weights])

    with switched_off(COMPILING):
        right = gradients(call)
    for run in (call, recomputed):  # with checkpointing, the free memory decides which a layer takes
        for gradient, right_gradient in zip(gradients(run), right):
            require_close(gradient, right_gradient, 2 * KERNEL_LIMIT, "a gradient")  # both sides are rounded


def flash_attention(hf: Any) -> None:
    """At the model's own head sizes. The segments are long enough to reach the kernels that long ones take."""
    if hf.config.is_encoder_decoder:
        return
    heads = hf.get_decoder().layers[0].self_attn
    branches = attention.Branches([150, 37], [[20, 141], [3]], hf.device)
    flash_at(branches, heads.config.num_attention_heads, heads.config.num_key_value_heads, heads.head_dim, hf)
    if hasattr(hf.base_model, "visual"):  # Qwen's tower
        tower = hf.base_model.visual.blocks[0].attn
        windows = attention.Windows([200, 64, 64, 23], hf.device)
        flash_at(windows, tower.num_heads, tower.num_heads, tower.qkv.in_features // tower.num_heads, hf)


def flash_at(layout: attention.Segments, query_heads: int, key_heads: int, head_size: int, hf: Any) -> None:
    if attention.has_flash_kernel(hf.dtype, head_size):
        shapes = [(sum(layout.lengths), heads, head_size) for heads in (query_heads, key_heads, key_heads)]
        scale = head_size**-0.5
        ours, right = partial(layout.with_flash, scale=scale), partial(layout.in_batches, scale=scale)
        require_same_function(ours, right, shapes, hf)


def decode_kernel(engine: Engine) -> None:
    """In a short caption each key counts. A long one takes several blocks of keys in each part."""
    for written in (3, 2100):
        decode_kernel_after(written, engine)


def decode_kernel_after(written: int, engine: Engine) -> None:
    """One layer's attention and the cache that it leaves, at the model's head sizes, with rows of unlike lengths."""
    sizes = engine.cache_sizes(2, 3, 300, written + 9)._replace(layers=1)
    rows = 5  # one of the six has left
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(engine.device, engine.hf.dtype)

    storage = random(sizes.numbers)
    query = 3 * random(rows, sizes.key_heads * sizes.queries, sizes.head_size)  # so that single keys matter
    key, value = random(2, rows, sizes.key_heads, sizes.head_size)

    def attend() -> tuple[Tensor, Tensor]:
        cache = KVCache(engine, sizes, storage.clone(), run=lambda _, step: step())
        cache.start(random(2, 1), [300, 77], [0, 0])
        cache.step.fill_(written)
        _, _, [layer] = cache.inputs(rows, sizes.new_tokens)
        return layer(query, key, value, sizes.head_size**-0.5), cache.caption_states

    output, states = attend()
    with switched_off(DECODE_KERNEL):
        right_output, right_states = attend()
    require_close(output, right_output, KERNEL_LIMIT, "its output")
    require_close(states, right_states, 0, "the cache")


# The whole model


class Trial:
    """One image and two short captions, with the logits that Hugging Face's plain forward pass gives them."""

    @torch.no_grad()
    def __init__(self, model: "Model", plain: "PlainPath") -> None:
        self.hf = model.hf
        self.decodes = needs_vision(model.role)
        prompter = model.prompter
        if self.decodes:
            captions = [prompter.encode_reply(caption)[:8] for caption in CAPTIONS]
            self.fork = Fork(prompter.prefix(drawn_image(), "Describe this image."), captions)
        else:
            self.fork = prompter.fork(None, [f"Is this a caption? {caption}" for caption in CAPTIONS])
        self.right = self.logits(plain, [self.fork])
        self.limit = LEAST_LIMIT
        if self.hf.dtype != torch.float32:
            self.limit = max(LEAST_LIMIT, NOISE_FACTOR * self.rounding_noise(plain))

    def logits(self, path: "PlainPath | AnyFamilyPath | Engine", forks: list[Fork]) -> Tensor:
        """[N, V]"""
        if self.hf.config.is_encoder_decoder:
            vocabulary = torch.arange(self.hf.config.vocab_size, device=self.hf.device)
            return centred(path.next_token_logits(forks, vocabulary))
        outputs = path.forward(forks)
        return centred(self.hf.lm_head(outputs) if isinstance(path, Engine) else outputs)

    def rounding_noise(self, plain: "PlainPath") -> float:
        """How far the plain logits move when the inputs move by one rounding error. Models differ much in this."""
        nudge = 1 + torch.finfo(self.hf.dtype).eps
        inputs = dict(self.fork.prefix.inputs)
        if "pixel_values" in inputs:
            inputs["pixel_values"] = inputs["pixel_values"] * nudge
        reader = self.hf.get_encoder() if self.hf.config.is_encoder_decoder else self.hf
        with reader.get_input_embeddings().register_forward_hook(lambda _, __, embeddings: embeddings * nudge):
            nudged = self.logits(plain, [Fork(Prefix(inputs), self.fork.branches[:1])])
        return relative_error(nudged, self.right[: len(nudged)])

    @torch.no_grad()
    def repeat_on(self, engine: Engine) -> None:
        self.fork.prefix.computed.clear()  # so that the tower runs again
        forks, inputs = [self.fork], self.fork.prefix.inputs
        if self.decodes and towers.IMAGES_PER_CALL > 1:  # another image in the tower's call must change nothing
            forks.insert(0, Fork(Prefix(inputs | {"pixel_values": -inputs["pixel_values"]}), [[]]))
        ours = self.logits(engine, forks)[-len(self.right) :]
        require_close(ours, self.right, self.limit, "Hugging Face's logits")
        if self.decodes:
            self.decode_on(engine, order=[0, 1])

    @torch.no_grad()
    def repeat_on_any_family(self, path: "AnyFamilyPath") -> None:
        require_close(self.logits(path, [self.fork]), self.right, self.limit, "Hugging Face's logits")
        ends = torch.tensor([1 + len(branch) for branch in self.fork.branches]).cumsum(0) - 1
        last = path.next_token_logits([self.fork], torch.arange(self.right.shape[1], device=self.hf.device))
        require_close(centred(last), self.right[ends], self.limit, "the next token's logits")

        captions, right = self.right_decoding([0, 1] * 2)
        steps = []

        def give_captions(_: Tensor, logits: Tensor) -> Tensor:
            steps.append(logits)
            return F.one_hot(captions[:, len(steps) - 1], logits.shape[1]).log()

        forks = [Fork(self.fork.prefix, [[], []])] * 2
        path.generate(forks, logits_processor=[give_captions], max_new_tokens=captions.shape[1])
        require_close(centred(torch.stack(steps, 1)), right[:, :-1], self.limit, "the logits of decoding")

    def decode_twice_on(self, engine: Engine) -> None:
        """The second time replays the graphs of the first, on other data."""
        if self.decodes:
            self.decode_on(engine, order=[0, 1])
            self.decode_on(engine, order=[1, 0])

    @torch.no_grad()
    def decode_on(self, engine: Engine, order: list[int]) -> None:
        """Token by token through the KV cache. There are two prompts, since a size of 1 would compile other code."""
        captions, right = self.right_decoding(order * 2)
        length = captions.shape[1]
        prompts = [self.fork.prefix] * 2
        with engine.prefill(prompts, group_size=2, max_new_tokens=2 * length) as cache:
            steps = [cache.logits()]
            for t in range(length):
                cache.append(captions[:, t])
                steps.append(cache.logits())
        require_close(centred(torch.stack(steps, 1)), right, self.limit, "the logits of decoding")

    def right_decoding(self, order: list[int]) -> tuple[Tensor, Tensor]:
        """The captions in this order, [rows, T], and the logits before and after each token, [rows, 1 + T, V]."""
        length = min(map(len, self.fork.branches))
        captions = torch.tensor([self.fork.branches[index][:length] for index in order], device=self.hf.device)
        by_caption = self.right.split([1 + len(branch) for branch in self.fork.branches])
        return captions, torch.stack([by_caption[index][: 1 + length] for index in order])


def centred(logits: Tensor) -> Tensor:
    """Adding a constant to logits changes nothing, so it must not count for or against them."""
    return logits.float() - logits.float().mean(-1, keepdim=True)


def drawn_image() -> Image.Image:
    """Not square, and several attention windows wide, so that it shows faults in positions."""
    image = Image.new("RGB", (340, 120), "beige")
    pen = ImageDraw.Draw(image)
    pen.ellipse((20, 15, 110, 105), "red")
    pen.rectangle((220, 30, 300, 110), "blue")
    return image
