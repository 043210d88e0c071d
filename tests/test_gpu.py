"""What only a GPU can show. Nothing here downloads."""

import pytest
import torch
from helpers import (
    FAMILIES,
    IMAGES,
    Plain,
    gradient,
    load,
    prompts_for,
    random_captions,
    read_rows,
    relative_error,
    run,
)

from rollout import Sampler
from support import attention, cache
from support.optimizer import Optimizer

pytestmark = pytest.mark.gpu


def test_the_flash_kernel_equals_the_loop_with_gradients(monkeypatch):
    attend = attention.PackedAttention([150, 37], [[20, 0, 141], [3]], torch.device("cuda"))
    inputs = [torch.randn(1, heads, 351, 128, device="cuda").bfloat16().requires_grad_() for heads in (16, 2, 2)]
    direction = torch.randn(1, 351, 16, 128, device="cuda")

    def compute(dtype):
        output = attend(*(part.to(dtype) for part in inputs), 128**-0.5)
        return output, *torch.autograd.grad((output * direction).sum(), inputs)

    for flash, exact in zip(compute(torch.bfloat16), compute(torch.float32)):
        assert relative_error(flash, exact) < 0.02


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_match_eager_decoding_also_after_an_update(tiny, family, monkeypatch):
    monkeypatch.setattr(cache, "TOKEN_BUCKET", 16)
    policy = load(tiny(family), precision="bf16")
    policy.unfreeze(freeze_vision=False)
    optimizer, sampler, history = Optimizer(policy.hf), Sampler(policy, 48), []
    tokens, mask = random_captions(policy, torch.arange(8, 48).view(2, 20).tolist())
    forced = torch.nn.functional.pad(torch.where(mask, tokens, policy.stop_tokens[0]), (0, 1), value=-1)
    forced[..., -1] = torch.where(mask.all(-1), -1, policy.stop_tokens[0])  # something is left to choose
    for _ in range(2):
        replayed = sampler.sample(prompts_for(policy), 20, [1, 2], forced)
        [kept] = policy.caches.kept.values()
        assert len(kept.graphs) > 2
        with monkeypatch.context() as patch, torch.compiler.set_stance("force_eager"):
            patch.setattr(kept, "pool", None)
            eager = sampler.sample(prompts_for(policy), 20, [1, 2], forced)
        history.append(replayed.logprobs[replayed.forced])
        assert (history[-1] - eager.logprobs[replayed.forced]).abs().mean() < 0.02
        policy.logprobs(prompts_for(policy), tokens, mask, 1.0).sum().backward()
        optimizer.step(1e-2)
    assert (history[0] - history[1]).abs().mean() > 0.1


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_error_on_long_captions_is_at_most_twice_the_plain_computations(tiny, family):
    policy = load(tiny(family), precision="bf16")
    policy.unfreeze(freeze_vision=False)
    tokens, mask = random_captions(policy, [[300, 90, 512], [140, 250, 3]])
    results = []
    for model in (policy, Plain(tiny(family), torch.bfloat16), Plain(tiny(family), torch.float32)):
        inputs = (prompts_for(policy), tokens, mask, 1.0) if model is policy else (IMAGES, tokens, mask, policy.banned)
        (logprobs := model.logprobs(*inputs)).sum().backward()
        results.append((logprobs, gradient(model.hf)))
    for ours, plain, exact in zip(*results):
        assert relative_error(ours, exact) <= 2 * relative_error(plain, exact)


def test_a_run_saves_and_resumes_under_nccl(flags, tmp_path, data):
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={min(2, torch.cuda.device_count())}"]
    for steps in (2, 4):
        finished = run(*torchrun, "train_grpo.py", *flags(steps=steps, precision="bf16", eval_data=data))
        assert finished.returncode == 0, finished.stderr
    assert "Resuming" in finished.stdout
    assert [row["step"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == [1, 2, 3, 4]
