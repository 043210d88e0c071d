"""The Triton kernel against plain attention. Without a GPU, Triton's interpreter runs it."""

import pytest
import torch
from helpers import load, prompts_for, relative_error, stopping_policy

from engine.switches import DECODE_KERNEL, ON, switched_off
from rollout import Sampler
from support import hardware

pytest.importorskip("triton")

DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("key_heads", "queries", "size", "written", "programs"),
    [(2, 8, 128, 0, 12), (3, 3, 64, 70, 1), (1, 20, 80, 131, 12), (1, 1, 8, 300, 512)],
)
def test_it_equals_softmax_attention_and_stores_the_new_token(
    monkeypatch, dtype, key_heads, queries, size, written, programs
):
    from engine import decode_kernel

    monkeypatch.setattr(decode_kernel, "PROGRAMS", programs)
    torch.manual_seed(0)
    with hardware.device():
        prompt, prompt_length = torch.tensor([1, 0, 1]), torch.tensor([65, 130, 65])
        prompts = torch.randn(2, 2, key_heads, 140, size).to(dtype)
        captions = torch.randn(2, 4, key_heads, written + 5, size).to(dtype)
        prompts[:, 1, :, 65:] = captions[:, :, :, written:] = torch.nan  # it must not read past either end
        heads = torch.randn(3, key_heads * (queries + 2), size).to(dtype)
        query, key, value = heads.split([key_heads * queries, key_heads, key_heads], 1)
        step = torch.tensor([written])
    right_captions = captions.clone()
    right_captions[:, :3, :, written] = torch.stack([key, value])

    output = decode_kernel.attend(prompts, captions, step, prompt, prompt_length, query, key, value, 0.3)
    torch.testing.assert_close(captions, right_captions, rtol=0, atol=0, equal_nan=True)
    for row in range(3):
        seen = [prompts[:, prompt[row], :, : prompt_length[row]], right_captions[:, row, :, : written + 1]]
        keys, values = torch.cat(seen, 2).double()
        weights = (0.3 * query[row].double().unflatten(0, (key_heads, -1)) @ keys.mT).softmax(-1)
        assert relative_error(output[row], (weights @ values).flatten(0, 1)) < (
            1e-5 if dtype == torch.float32 else 0.01
        )


def test_it_writes_the_same_captions_as_rows_leave(tiny, monkeypatch):
    policy = stopping_policy(tiny("qwen2_5_vl"))
    monkeypatch.setattr("engine.decode_kernel.PROGRAMS", 1)
    monkeypatch.setitem(ON, DECODE_KERNEL, True)
    ours = Sampler(policy, 8).sample(prompts_for(policy), 3, [1, 2])
    with switched_off(DECODE_KERNEL):
        plain = Sampler(policy, 8).sample(prompts_for(policy), 3, [1, 2])
    assert len(set(ours.mask.sum(-1).flatten().tolist())) > 1
    assert torch.equal(ours.tokens, plain.tokens)
    assert relative_error(ours.logprobs, plain.logprobs) < 1e-5


@pytest.mark.parametrize("fault", ["", "misses a token", "does not store"])
def test_the_start_up_check_turns_only_a_faulty_one_off(tiny, monkeypatch, capsys, fault):
    from engine import decode_kernel

    attend = decode_kernel.attend

    def faulty(prompts, captions, step, prompt, prompt_length, *rest):
        if fault == "does not store":
            captions = captions.clone()
        return attend(prompts, captions, step, prompt, prompt_length - int(fault == "misses a token"), *rest)

    monkeypatch.setattr(decode_kernel, "attend", faulty)
    monkeypatch.setattr(decode_kernel, "PROGRAMS", 1)
    monkeypatch.setattr(decode_kernel, "BLOCK", 64 if torch.cuda.is_available() else 1024)  # the interpreter is slow
    monkeypatch.setitem(ON, DECODE_KERNEL, True)
    assert load(tiny("idefics3")).engine
    assert ON[DECODE_KERNEL] == (not fault)
    assert ("Going on without the decode kernel" in capsys.readouterr().out) == bool(fault)
