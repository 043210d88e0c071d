import math

import pytest
import torch

from support.errors import UserError
from support.optimizer import Optimizer


def test_a_constant_gradient_moves_bf16_weights_by_steps_times_lr():
    layer = torch.nn.Linear(4, 4, bias=False, dtype=torch.bfloat16)
    layer.weight.data.fill_(0.02)
    start, optimizer = layer.weight.float().clone(), Optimizer(layer)
    for _ in range(1000):
        layer.weight.sum().backward()
        optimizer.step(1e-6)
    torch.testing.assert_close(start - layer.weight.float(), torch.full((4, 4), 1e-3), atol=7e-5, rtol=0)


def test_the_optimizer_equals_torchs_adamw_with_clipping():
    ours, theirs = (torch.manual_seed(0) and torch.nn.Linear(5, 3) for _ in range(2))
    optimizer, plain = Optimizer(ours, 2.0), torch.optim.AdamW(theirs.parameters(), 0.1, (0.9, 0.95), weight_decay=0)
    for scale in (0.01, 10, 1):
        inputs = torch.randn(4, 5)
        for layer in (ours, theirs):
            (layer(inputs).square().sum() * scale).backward()
        assert optimizer.step(0.1) == pytest.approx(torch.nn.utils.clip_grad_norm_(theirs.parameters(), 2.0).item())
        plain.step()
        plain.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_weight_that_a_step_does_not_reach_has_no_gradient_left_from_the_last():
    layer = torch.nn.Linear(2, 2)
    optimizer = Optimizer(layer)
    (layer.weight.sum() + 5 * layer.bias.sum()).backward()
    optimizer.step(0.1)
    for _ in range(3):
        layer.weight.sum().backward()
    assert [optimizer.step(0.1), optimizer.step(0.1)] == [6, 0]


def test_a_non_finite_gradient_skips_the_step_and_several_stop_the_run():
    layer = torch.nn.Linear(2, 2)
    before, optimizer = layer.weight.clone(), Optimizer(layer)

    def step(scale):
        (layer.weight.sum() * scale).backward()
        return optimizer.step(0.1)

    assert [step(math.nan), step(math.inf)] == [None, None]
    assert torch.equal(layer.weight, before)
    assert step(1) == 2
    assert [step(math.nan) for _ in range(4)] == [None] * 4
    with pytest.raises(UserError, match="5 gradients in a row"):
        step(math.nan)
