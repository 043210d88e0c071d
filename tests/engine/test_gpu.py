"""What only a GPU can show. Nothing here downloads.

Each test also runs on a CPU, with stand-ins, so that a GPU's time does not go on faults in the tests.
"""

from itertools import cycle

import pytest
import torch
from graphs import use_graphs
from helpers import (
    FAMILIES,
    IMAGES,
    Plain,
    dense_attention,
    gradient,
    load,
    logprobs_of,
    prompts_for,
    random_captions,
    read_rows,
    relative_error,
    run,
    unfreeze,
)

from engine import attention
from engine.graphs import WORKSPACE
from engine.switches import COMPILING, CUDA_GRAPHS, DECODE_KERNEL, ON, switched_off
from rollout import FREE, Sampler
from support.optimizer import Optimizer


@pytest.fixture(autouse=True, params=[pytest.param("cuda", marks=pytest.mark.gpu), "cpu"])
def device(request):
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("models load onto the GPU")
    return torch.device(request.param)


@pytest.mark.parametrize(("causal", "key_heads", "size"), [(True, 2, 128), (False, 16, 80)], ids=["decoder", "tower"])
def test_bf16_attention_equals_a_dense_masks_with_gradients(device, causal, key_heads, size):
    lengths = [150, 20, 141, 37, 3]
    mask = torch.block_diag(*(torch.ones(length, length, device=device) for length in lengths)).bool()
    attend = attention.Windows(lengths, device)
    if causal:
        mask[:311, :150] = mask[311:, 311:348] = True
        mask, attend = mask.tril(), attention.Branches([150, 37], [[20, 0, 141], [3]], device)
    inputs = [torch.randn(351, n, size, device=device).bfloat16().requires_grad_() for n in (16, key_heads, key_heads)]
    direction = torch.randn(351, 16, size, device=device)
    outputs = attend(*inputs, size**-0.5), dense_attention(*(part.float() for part in inputs), size**-0.5, mask)
    for ours, exact in zip(*((out, *torch.autograd.grad((out * direction).sum(), inputs)) for out in outputs)):
        assert relative_error(ours, exact) < 0.02


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_match_eager_decoding_also_after_an_update(tiny, family, monkeypatch):
    use_graphs(monkeypatch)
    policy = load(tiny(family), precision="bf16")
    unfreeze(policy, freeze_vision=False)
    optimizer, sampler, history = Optimizer(policy.hf), Sampler(policy, 24), []
    tokens, mask = random_captions(policy, torch.arange(4, 24).view(2, 10).tolist())
    forced = torch.nn.functional.pad(torch.where(mask, tokens, policy.stop_tokens[0]), (0, 1), value=FREE)
    for _ in range(2):
        replayed = sampler.sample(prompts_for(policy), 10, [1, 2], forced)
        assert len(WORKSPACE.graphs) > 2
        with switched_off(CUDA_GRAPHS, COMPILING, DECODE_KERNEL):
            eager = sampler.sample(prompts_for(policy), 10, [1, 2], forced)
        history.append(replayed.logprobs[replayed.forced])
        assert (history[-1] - eager.logprobs[replayed.forced]).abs().mean() < 0.02
        logprobs_of(policy, prompts_for(policy), tokens, mask, 1.0).sum().backward()
        optimizer.step(1e-2)
    assert (history[0] - history[1]).abs().mean() > 0.1


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_error_on_long_captions_is_at_most_twice_the_plain_computations(tiny, family, monkeypatch):
    spare = cycle([0, 2**50])  # every other layer is recomputed
    monkeypatch.setattr("support.hardware.spare_gpu_bytes", lambda: next(spare))
    policy = load(tiny(family), precision="bf16")
    unfreeze(policy, freeze_vision=False, checkpointing=True)
    tokens, mask = random_captions(policy, [[300, 90, 512], [140, 250, 3]])
    results = []
    for model in (policy, Plain(tiny(family), torch.bfloat16), Plain(tiny(family), torch.float32)):
        if model is policy:
            logprobs = logprobs_of(policy, prompts_for(policy), tokens, mask)
        else:
            logprobs = model.logprobs(IMAGES, tokens, mask, policy.banned)
        logprobs.sum().backward()
        results.append((logprobs, gradient(model.hf)))
    for ours, plain, exact in zip(*results):
        assert relative_error(ours, exact) <= 2 * relative_error(plain, exact)


@pytest.mark.parametrize("family", [*FAMILIES, "qwen2", "t5"])
def test_the_start_up_check_finds_nothing_to_turn_off(tiny, family, device):
    model = load(tiny(family), "policy" if family in FAMILIES else "scorer", precision="bf16")
    if family in FAMILIES:
        unfreeze(model)
    assert model.engine
    assert set(ON.values()) == {device.type == "cuda"}


def test_a_run_saves_and_resumes_under_torchrun(flags, tmp_path, held_out):
    """On a GPU that is NCCL, even with one rank."""
    count = 2 if torch.cuda.device_count() > 1 else 1
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
    for steps in (2, 4):
        finished = run(*torchrun, "train_grpo.py", *flags(steps=steps, precision="bf16", eval_data=held_out))
        assert finished.returncode == 0, finished.stderr
    assert "Resuming" in finished.stdout
    assert [row["step"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == [1, 2, 3, 4]
