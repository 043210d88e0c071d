"""The first token of flan-t5's reply, which is all that a multiple-choice question needs.

With one decoder token, self-attention is the identity, and cross-attention need not project the encoder's states: the
key projection can be applied to the query, and the value projection to the weighted sum.

Axes: B prompts, L prompt tokens, H hidden size, A heads, D head size.
"""

from typing import Any

import torch
from torch import Tensor

from engine.cpu_kernels import linear_gelu, packed_weights
from support.batching import by_length

CPU_TOKENS = 1024  # encoded at once: few enough to stay in a CPU's cache, and to need little padding


def covers(config: Any) -> bool:
    return config.model_type == "t5" and config.feed_forward_proj == "gated-gelu"


def encode(encoder: Any, input_ids: Tensor, padding: Tensor) -> Tensor:
    """[B, L] tokens to [B, L, H]."""
    hidden = encoder.embed_tokens(input_ids)
    length = input_ids.shape[1]
    bias = encoder.block[0].layer[0].SelfAttention.compute_bias(length, length).contiguous() + padding[:, None]
    for block in encoder.block:
        own, feed_forward = block.layer
        attention = own.SelfAttention
        normed = own.layer_norm(hidden)
        by_head = attention.n_heads, -1
        q = attention.q(normed).unflatten(2, by_head).transpose(1, 2)
        k = attention.k(normed).unflatten(2, by_head).transpose(1, 2)
        v = attention.v(normed).unflatten(2, by_head).transpose(1, 2)
        mixed = (q @ k.mT).add_(bias).softmax(-1) @ v  # [B, A, L, D]
        hidden += attention.o(mixed.transpose(1, 2).flatten(2))
        hidden += gated(feed_forward, hidden)
    return encoder.final_layer_norm(hidden)


def first_logits(model: Any, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    """[B, L] prompts, padded on the right, to [B, vocabulary]."""
    by_head = model.config.num_heads, -1
    lengths = attention_mask.sum(1).tolist()
    encoded = model.lm_head.weight.new_zeros(*input_ids.shape, model.config.d_model)  # [B, L, H]
    padding = torch.where(attention_mask.bool(), 0, -torch.inf).to(encoded)[:, None]  # [B, 1, L]
    with packed_weights(model.encoder):
        for rows in by_length(lengths, CPU_TOKENS if input_ids.is_cpu else input_ids.numel()):
            end = lengths[rows[0]]
            encoded[rows, :end] = encode(model.encoder, input_ids[rows, :end], padding[rows, :, :end])

    start = input_ids.new_full([len(input_ids)], model.config.decoder_start_token_id)
    hidden = model.decoder.embed_tokens(start)  # [B, H]
    for block in model.decoder.block:
        own, cross, feed_forward = block.layer
        hidden += own.SelfAttention.o(own.SelfAttention.v(own.layer_norm(hidden)))
        attention = cross.EncDecAttention
        to_key = attention.k.weight.unflatten(0, by_head)  # [A, D, H]
        to_value = attention.v.weight.unflatten(0, by_head)
        q = attention.q(cross.layer_norm(hidden)).unflatten(1, by_head)
        weights = (torch.einsum("bad,adh->bah", q, to_key) @ encoded.mT + padding).softmax(-1)  # [B, A, L]
        hidden += attention.o(torch.einsum("bah,adh->bad", weights @ encoded, to_value).flatten(1))
        hidden += gated(feed_forward, hidden)
    scale = model.config.d_model**-0.5 if model.config.scale_decoder_outputs else 1
    return model.lm_head(model.decoder.final_layer_norm(hidden) * scale)


def gated(feed_forward: Any, hidden: Tensor) -> Tensor:
    layers = feed_forward.DenseReluDense
    normed = feed_forward.layer_norm(hidden)
    return layers.wo(linear_gelu(layers.wi_0, normed).mul_(layers.wi_1(normed)))
