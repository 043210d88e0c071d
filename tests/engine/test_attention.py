import random
from types import SimpleNamespace

import pytest
import torch
from helpers import dense_attention, relative_error
from stand_ins import documented_flash_kernel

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


@pytest.mark.parametrize("flash", [False, True])
def test_attention_and_its_gradients_equal_a_dense_masks(flash, monkeypatch):
    monkeypatch.setattr(attention, "has_flash_kernel", lambda *_: flash)
    monkeypatch.setattr(attention, "flash_kernel", lambda: documented_flash_kernel)
    torch.manual_seed(0)
    for attend, mask in random_layouts():
        inputs = [torch.randn(len(mask), heads, 8, requires_grad=True) for heads in (4, 2, 2)]
        direction = torch.randn(len(mask), 4, 8)
        outputs = attend(*inputs, 0.3), dense_attention(*inputs, 0.3, mask)
        ours, dense = (torch.cat([out, *torch.autograd.grad(out, inputs, direction)], 1) for out in outputs)
        assert relative_error(ours, dense) < 1e-5


def test_the_installed_flash_kernel_accepts_our_call(monkeypatch):
    """On tensors that have shapes and no data, forward and backward."""
    monkeypatch.setattr(attention, "has_flash_kernel", lambda *_: True)
    inputs = [torch.empty(17, heads, 8, dtype=torch.bfloat16, device="meta", requires_grad=True) for heads in (4, 2, 2)]
    attention.Branches([5, 3], [[2, 0, 4], [3]], torch.device("meta"))(*inputs, 0.3).sum().backward()
    assert [part.grad.shape for part in inputs] == [part.shape for part in inputs]


def test_a_whole_image_window_does_not_send_an_h100s_backward_pass_to_cudnn(monkeypatch):
    from torch.nn.attention import varlen

    if not hasattr(varlen, "_can_use_cudnn"):
        pytest.skip("this torch chooses its kernel in another way")
    windows = []
    monkeypatch.setattr(attention, "flash_kernel", lambda: lambda *_, scale, window_size: windows.append(window_size))
    attention.Windows([400], CPU).with_flash(*torch.zeros(3, 400, 2, 8), 1.0)
    monkeypatch.setattr(varlen, "_should_use_cudnn", lambda _: True)
    on_gpu = SimpleNamespace(is_cuda=True, device=CPU, dtype=torch.bfloat16, shape=(400, 2, 8), size=lambda _: 2)
    assert varlen._can_use_cudnn(on_gpu, on_gpu, on_gpu, 400, [-1, -1])
    assert not varlen._can_use_cudnn(on_gpu, on_gpu, on_gpu, 400, list(windows[0]))
