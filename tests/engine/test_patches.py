"""Each patch lands. One that misses, after a class is renamed, would only be slower, and no other test would notice."""

import pytest
import torch
from helpers import load, logprobs_of, needs_onednn, prompts_for, random_captions, relative_error

from engine import cpu_kernels, layers, patches

QWEN = {layers.embed_patches, layers.tower_attention}
FORWARDS = {
    "qwen2_5_vl": {*QWEN, layers.tower_mlp},
    "qwen3_vl": QWEN,
    "idefics3": {cpu_kernels.tile_mlp},
    **{family: set() for family in ("qwen2", "qwen3", "llama", "t5")},
}


def forwards(model):
    return {module.forward.func for module in model.hf.modules() if "forward" in vars(module)}


def norms(model):
    names = {type(module).__name__ for module in model.hf.modules()}
    return {name for name in names if name.endswith(("RMSNorm", "T5LayerNorm"))}


@pytest.mark.parametrize("family", FORWARDS)
def test_each_patch_lands_on_the_fast_path_and_none_on_the_plain_one(tiny, family):
    fast, plain = (load(tiny(family), "scorer", sampler=kind) for kind in ("fast", "generate"))
    assert (forwards(fast), norms(fast)) == (FORWARDS[family], {patches.FusedRMSNorm.__name__})
    assert forwards(plain) == set()
    assert norms(plain) <= patches.RMS_NORMS


def test_the_tile_towers_attention_and_layout_are_ours(tiny):
    policy, contiguous = load(tiny("idefics3")), []
    tower = policy.hf.model.vision_model
    tower.embeddings.register_forward_hook(lambda _, __, output: contiguous.append(output.is_contiguous()))
    logprobs_of(policy, prompts_for(policy), *random_captions(policy, [[1], [1]]))
    assert contiguous == [True, True]
    assert tower.encoder.layers[0].self_attn.config._attn_implementation == cpu_kernels.TILES


@pytest.mark.parametrize(
    ("dtype", "limit"), [pytest.param(torch.bfloat16, 0.01, marks=needs_onednn), (torch.float32, 1e-5)]
)
@torch.no_grad()
def test_onednns_kernels_equal_the_plain_ones(dtype, limit):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(48, 40, dtype=dtype), torch.randn(3, 7, 48, dtype=dtype)
    plain = layer(inputs), cpu_kernels.linear_gelu(layer, inputs)
    with cpu_kernels.packed_weights(layer):
        assert isinstance(layer.forward, cpu_kernels.PackedLinear)
        packed = layer(inputs), cpu_kernels.linear_gelu(layer, inputs)
    assert max(map(relative_error, packed, plain)) < limit

    heads = torch.randn(3, 2, 4, 16, 8, dtype=dtype)
    ours, _ = cpu_kernels.tile_attention(None, *heads, None, scaling=0.3)
    theirs = torch.nn.functional.scaled_dot_product_attention(*heads.float(), scale=0.3).transpose(1, 2)
    assert relative_error(ours, theirs) < 2 * limit
