"""Transformer layers over a packed row of tokens, on Hugging Face's own modules and weights.

Axes: N tokens, H hidden size, A query heads, K key heads, D head size.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine import attention
from engine.compiling import compiled_on_gpu
from engine.joining import Joined, join, project

Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]  # queries [N, A, D], keys, values [N, K, D], the scale
Rotation = tuple[Tensor, Tensor]


class JoinedLayer(NamedTuple):
    """For decoding, where a product is so short that each launch counts."""

    qkv: Joined | None = None
    gate_up: Joined | None = None

    @classmethod
    def of(cls, layer: Any) -> "JoinedLayer":
        heads, mlp = layer.self_attn, layer.mlp
        return cls(join([heads.q_proj, heads.k_proj, heads.v_proj]), join([mlp.gate_proj, mlp.up_proj]))


APART = JoinedLayer()


def decoder_layer(
    layer: Any, hidden: Tensor, rotation: Rotation, attend: Attend, joined: JoinedLayer = APART
) -> Tensor:
    """Llama's and Qwen's layer, [N, H] to [N, H]. `attend` decides what each token sees: a packed row, or the cache."""
    query, key, value = before_attention(layer, hidden, rotation, joined.qkv)
    mixed = attend(query, key, value, layer.self_attn.scaling)
    return after_attention(layer, hidden, mixed.flatten(1), joined.gate_up)


@compiled_on_gpu
def before_attention(layer: Any, hidden: Tensor, rotation: Rotation, joined: Joined | None) -> Sequence[Tensor]:
    heads = layer.self_attn
    projected = project(layer.input_layernorm(hidden), [heads.q_proj, heads.k_proj, heads.v_proj], joined)
    query, key, value = (part.unflatten(1, (-1, heads.head_dim)) for part in projected)
    if hasattr(heads, "q_norm"):  # Qwen3
        query, key = heads.q_norm(query), heads.k_norm(key)
    both = rotate(torch.cat([query, key], 1), *rotation)
    query, key = both.split([query.shape[1], key.shape[1]], 1)
    return query, key, value


@compiled_on_gpu
def after_attention(layer: Any, hidden: Tensor, mixed: Tensor, joined: Joined | None) -> Tensor:
    mlp = layer.mlp
    hidden = hidden + layer.self_attn.o_proj(mixed)
    gate, up = project(layer.post_attention_layernorm(hidden), [mlp.gate_proj, mlp.up_proj], joined)
    return hidden + mlp.down_proj(gated(mlp.act_fn, gate, up))


def rotation(cos: Tensor, sin: Tensor) -> Rotation:
    """Hugging Face's tables, [N, D], as `rotate` takes them: [N, 1, D], with the minus sign already in the sines."""
    first, second = sin.chunk(2, -1)
    return cos[:, None], torch.cat([-first, second], -1)[:, None]


@compiled_on_gpu
def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    swapped = heads.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return torch.addcmul(heads * cos, swapped, sin).to(heads.dtype)


@compiled_on_gpu
def gated(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up


# Qwen's vision towers


def tower_attention(heads: Any, hidden: Tensor, cu_seqlens: Any, position_embeddings: Rotation, **_: Any) -> Tensor:
    """All the windows of a layer in one call."""
    if not hasattr(cu_seqlens, "attend"):  # the layers share this tensor, so the host reads it once
        cu_seqlens.attend = attention.Windows(cu_seqlens.diff().tolist(), hidden.device)
    query, key, value = heads.qkv(hidden).unflatten(1, (3, heads.num_heads, -1)).unbind(1)
    turn = rotation(*position_embeddings)
    return heads.proj(cu_seqlens.attend(rotate(query, *turn), rotate(key, *turn), value, heads.scaling).flatten(1))


def tower_mlp(mlp: Any, hidden: Tensor) -> Tensor:
    """Qwen2.5-VL's is 3,420 wide, and an H100's fast products need a multiple of 8. Zeros make up the difference."""
    extra = -mlp.intermediate_size % 8

    def widened(layer: Any) -> Tensor:
        return F.linear(hidden, F.pad(layer.weight, (0, 0, 0, extra)), F.pad(layer.bias, (0, extra)))

    inner = gated(mlp.act_fn, widened(mlp.gate_proj), widened(mlp.up_proj))
    return F.linear(inner, F.pad(mlp.down_proj.weight, (0, extra)), mlp.down_proj.bias)


def embed_patches(embedding: Any, patches: Tensor) -> Tensor:
    """A convolution whose kernel covers its input is a linear layer, which has no slow paths."""
    weight = embedding.proj.weight
    return F.linear(patches.to(weight.dtype), weight.flatten(1), embedding.proj.bias)
