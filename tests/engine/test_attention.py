import random

import pytest
import torch
from helpers import dense_attention, relative_error

from engine import attention

CPU = torch.device("cpu")


def random_layouts():
    """Each with the mask that it stands for, made without it."""
    rng = random.Random(0)
    for _ in range(15):
        prefixes = [rng.choice([1, 7, 7, 20]) for _ in range(rng.randint(1, 3))]
        branches = [[rng.choice([0, 1, 5, 16, 17, 30]) for _ in range(rng.randint(1, 4))] for _ in prefixes]
        owners = [
            (group, member)
            for group, (prefix, lengths) in enumerate(zip(prefixes, branches))
            for member, length in enumerate([prefix, *lengths])
            for _ in range(length)
        ]
        group, member = torch.tensor(owners).T
        mask = (group[:, None] == group) & ((member[:, None] == member) | (member == 0))
        yield attention.Branches(prefixes, branches, CPU), mask.tril()

        windows = [rng.choice([4, 12, 16]) for _ in range(rng.randint(1, 5))]
        yield attention.Windows(windows, CPU), torch.block_diag(*(torch.ones(n, n) for n in windows)).bool()


def documented(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size):
    """The flash kernel needs a GPU. Here its documented behaviour stands in, with torch 2.11's signature."""
    assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32
    assert (max_q, max_k) == (cu_seq_q.diff().max(), cu_seq_k.diff().max())
    assert (len(query), len(key)) == (cu_seq_q[-1], cu_seq_k[-1])
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    outputs = []
    for q0, q1, k0, k1 in zip(cu_seq_q, cu_seq_q[1:], cu_seq_k, cu_seq_k[1:]):
        mask = (torch.arange(k0 - k1, 0) <= torch.arange(q0 - q1, 0)[:, None]) | (window_size != (-1, 0))
        outputs.append(dense_attention(query[q0:q1], key[k0:k1], value[k0:k1], scale, mask))
    return torch.cat(outputs)


@pytest.mark.parametrize("flash", [False, True])
def test_attention_and_its_gradients_equal_a_dense_masks(flash, monkeypatch):
    monkeypatch.setattr(attention, "has_flash_kernel", lambda _: flash)
    monkeypatch.setattr(attention, "flash_kernel", lambda: documented)
    torch.manual_seed(0)
    for attend, mask in random_layouts():
        inputs = [torch.randn(len(mask), heads, 8, requires_grad=True) for heads in (4, 2, 2)]
        direction = torch.randn(len(mask), 4, 8)
        outputs = attend(*inputs, 0.3), dense_attention(*inputs, 0.3, mask)
        ours, dense = (torch.cat([out, *torch.autograd.grad(out, inputs, direction)], 1) for out in outputs)
        assert relative_error(ours, dense) < 1e-5


def test_the_installed_flash_kernel_accepts_our_call(monkeypatch):
    """On tensors that have shapes and no data, forward and backward."""
    monkeypatch.setattr(attention, "has_flash_kernel", lambda _: True)
    inputs = [torch.empty(17, heads, 8, dtype=torch.bfloat16, device="meta", requires_grad=True) for heads in (4, 2, 2)]
    attention.Branches([5, 3], [[2, 0, 4], [3]], torch.device("meta"))(*inputs, 0.3).sum().backward()
    assert [part.grad.shape for part in inputs] == [part.shape for part in inputs]
