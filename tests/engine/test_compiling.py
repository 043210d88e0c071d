"""The functions that a GPU compiles, compiled here."""

import shutil
from functools import partial

import pytest
import torch
from graphs import use_small_buckets
from helpers import FAMILIES, gradient, logprobs_of, prompts_for, relative_error, stopping_policy, unfreeze

from engine import compiling
from engine.switches import COMPILING, CUDA_GRAPHS, ON
from rollout import Sampler


@pytest.fixture
def compile_with(monkeypatch):
    """Turns compiling on, with no graph break allowed: a break is a wait for the host."""

    def switch(**options):
        stock = partial(torch.compile, fullgraph=True, **options)
        monkeypatch.setattr(torch, "compile", stock)
        monkeypatch.setitem(ON, COMPILING, True)

    use_small_buckets(monkeypatch)
    monkeypatch.setattr("engine.cpu_kernels.applies_to", lambda _: False)  # a GPU has no packed weights
    monkeypatch.setitem(ON, COMPILING, False)
    monkeypatch.setitem(ON, CUDA_GRAPHS, False)
    yield switch
    torch.compiler.reset()
    compiling.compiled.cache_clear()


def sample_and_train(policy, group_size=6, max_new_tokens=20):
    prompts = prompts_for(policy)
    sampled = Sampler(policy, max_new_tokens, 0.7).sample(prompts, group_size, [1, 2])
    policy.hf.zero_grad()
    logprobs_of(policy, prompts, sampled.tokens, sampled.mask, 0.7).sum().backward()
    return sampled.tokens, sampled.logprobs, gradient(policy.hf)


@pytest.mark.parametrize(("family", "lora_rank"), [*((family, 0) for family in FAMILIES), ("qwen2_5_vl", 4)])
def test_each_traces_whole_and_not_again_for_new_sizes(tiny, family, lora_rank, compile_with):
    policy, graphs = stopping_policy(tiny(family)), []
    unfreeze(policy, freeze_vision=False, checkpointing=True, lora_rank=lora_rank)
    tokens, _, eager = sample_and_train(policy, group_size=8)  # 16 rows, which is also the head size
    compile_with(backend=lambda graph, _, **__: graphs.append(graph) or graph)
    traced_tokens, _, traced = sample_and_train(policy, group_size=8)
    assert torch.equal(traced_tokens, tokens)
    assert relative_error(traced, eager) < 1e-5
    count = len(graphs)
    sample_and_train(policy, group_size=10, max_new_tokens=28)
    assert 5 <= count == len(graphs) <= 20


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a compiler")
def test_inductors_kernels_equal_eager_in_both_directions(tiny, compile_with, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))  # its cache may hold code for another vector width
    policy = stopping_policy(tiny("qwen2_5_vl"))
    unfreeze(policy, freeze_vision=False, checkpointing=True)
    monkeypatch.setattr("engine.shared.LOGITS_PER_CHUNK", 40 * len(policy.banned))
    eager = sample_and_train(policy)
    compile_with()
    for fused, plain in zip(sample_and_train(policy), eager):
        assert relative_error(fused, plain) < 1e-5
    assert not torch.equal(gradient(policy.hf), eager[2])  # other kernels round differently, so they did run
