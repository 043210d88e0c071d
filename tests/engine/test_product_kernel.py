"""The Triton kernel against plain layers. Without a GPU, Triton's interpreter runs it."""

import pytest
import torch
import torch.nn.functional as F
from helpers import load, prompts_for, relative_error, stopping_policy, unfreeze

from engine.switches import ON, PRODUCT_KERNEL, switched_off
from rollout import Sampler
from support import hardware

pytest.importorskip("triton")


@pytest.fixture
def calls(monkeypatch):
    """Turns the kernel on, and lists the rows of each call."""
    from engine import product_kernel

    product, rows = product_kernel.product, []

    def counted(inputs, *rest, **options):
        rows.append(len(inputs))
        return product(inputs, *rest, **options)

    monkeypatch.setattr(product_kernel, "product", counted)
    monkeypatch.setitem(ON, PRODUCT_KERNEL, True)
    return rows


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
@pytest.mark.parametrize(
    ("rows", "width", "outputs", "parts"),
    [(3, 600, 40, "norm bias"), (16, 64, 96, "norm gate"), (1, 1100, 64, "residual"), (4, 530, 50, "norm gate bias")],
)
@torch.no_grad()
def test_it_equals_the_plain_layers(dtype, rows, width, outputs, parts):
    from engine.product_kernel import product

    torch.manual_seed(0)
    with hardware.device():
        linear = torch.nn.Linear(width, outputs * (1 + ("gate" in parts)), bias="bias" in parts, dtype=dtype)
        norm = torch.nn.RMSNorm(width, eps=0.5, dtype=dtype)
        inputs, residual = 2 * torch.randn(rows, width).to(dtype), torch.randn(rows, outputs).to(dtype)
    norm.weight.normal_()
    norm.variance_epsilon = norm.eps
    given = {"norm": norm, "gated": True, "residual": residual}
    ours = product(inputs, linear, **{name: value for name, value in given.items() if name[:4] in parts})

    right = linear.double()(norm.double()(inputs.double()) if "norm" in parts else inputs.double())
    if "gate" in parts:
        right = F.silu(right[:, :outputs]) * right[:, outputs:]
    if "residual" in parts:
        right += residual
    assert relative_error(ours, right) < (1e-5 if dtype == torch.float32 else 0.01)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_it_takes_over_as_rows_leave_and_writes_the_same_captions(tiny, family, calls, monkeypatch):
    monkeypatch.setattr("engine.cpu_kernels.applies_to", lambda _: False)  # packed weights cannot be joined
    monkeypatch.setattr("engine.shared.FEW_ROWS", 16 if torch.cuda.is_available() else 4)
    with switched_off(PRODUCT_KERNEL):
        policy = stopping_policy(tiny(family))
        plain = Sampler(policy, 8).sample(prompts_for(policy), 3, [1, 2])
    ours = Sampler(policy, 8).sample(prompts_for(policy), 3, [1, 2])
    assert calls
    assert torch.equal(ours.tokens, plain.tokens)
    assert relative_error(ours.logprobs, plain.logprobs) < 1e-5


@pytest.mark.parametrize("fault", ["", "gated", "residual"])
def test_the_start_up_check_turns_only_a_faulty_one_off(tiny, calls, monkeypatch, capsys, fault):
    from engine import product_kernel

    product = product_kernel.product

    def faulty(*arguments, **options):
        return product(*arguments, **options) * (1.1 if fault in options else 1)

    monkeypatch.setattr(product_kernel, "product", faulty)
    monkeypatch.setattr("engine.cpu_kernels.applies_to", lambda _: False)
    assert load(tiny("idefics3"), precision="fp32").engine
    assert ON[PRODUCT_KERNEL] == (not fault)
    assert ("Going on without the product kernel" in capsys.readouterr().out) == bool(fault)


def test_lora_does_without_it(tiny, calls, monkeypatch):
    monkeypatch.setattr("engine.cpu_kernels.applies_to", lambda _: False)
    with switched_off(PRODUCT_KERNEL):
        policy = stopping_policy(tiny("qwen2_5_vl"))
        unfreeze(policy, lora_rank=4)
    assert Sampler(policy, 4).sample(prompts_for(policy), 2, [1, 2]).mask[..., 1].any()
    assert not calls
