"""Decoding's joined products, and the tower's joined images."""

import pytest
import torch
from helpers import FAMILIES, gradient, load, logprobs_of, prompts_for, random_captions, relative_error, tower, unfreeze

from engine.joining import project
from engine.layers import JoinedLayer
from support.optimizer import Optimizer


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("trains", [False, True])
def test_joined_weights_are_the_layers_own_and_give_their_outputs(tiny, family, trains, monkeypatch):
    monkeypatch.setattr("support.optimizer.ALIGNMENT", 16)  # a tiny model's biases are shorter than the real one
    policy = load(tiny(family))
    if trains:
        Optimizer(unfreeze(policy).hf)
    layer = policy.engine.decoder.layers[1]
    heads, mlp = layer.self_attn, layer.mlp
    groups = [heads.q_proj, heads.k_proj, heads.v_proj], [mlp.gate_proj, mlp.up_proj]
    hidden = torch.randn(5, heads.q_proj.in_features, device=policy.device)
    for linears, joined in zip(groups, JoinedLayer.of(layer)):
        assert joined
        for weight in linears[-1].parameters():
            weight.data += 0.5  # a copy would not see this
        for ours, linear in zip(project(hidden, linears, joined), linears, strict=True):
            assert relative_error(ours, linear(hidden)) < 1e-6


def test_layers_with_adapters_stay_apart(tiny):
    policy = unfreeze(load(tiny("qwen2_5_vl")), lora_rank=2)
    assert JoinedLayer.of(policy.engine.decoder.layers[0]) == (None, None)


@pytest.mark.parametrize("family", FAMILIES)
def test_one_tower_call_for_all_images_equals_one_for_each(tiny, family, monkeypatch):
    policy, calls, results = unfreeze(load(tiny(family)), freeze_vision=False), [], []
    tower(policy).register_forward_hook(lambda *_: calls.append(1))
    captions = random_captions(policy, [[5, 3], [2, 7]])
    for images_per_call, expected_calls in ((1, 2), (64, 1)):
        monkeypatch.setattr("engine.towers.IMAGES_PER_CALL", images_per_call)
        calls.clear()
        policy.hf.zero_grad()
        logprobs = logprobs_of(policy, prompts_for(policy), *captions)
        logprobs.sum().backward()
        assert len(calls) == expected_calls
        results.append((logprobs, gradient(policy.hf)))
    for apart, together in zip(*results):
        assert relative_error(together, apart) < 1e-4
