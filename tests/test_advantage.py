import pytest
import torch
from helpers import load, prompts_for, relative_error, tower, unfreeze, vowels

from advantage import Estimator, EstimatorSettings, LearnedBaseline, leave_one_out
from bench import toy
from reward import Scores
from rollout import Sampler
from support.forks import Batch
from train_grpo import group_relative


def estimator_for(kind, sampler, score, **options):
    settings = EstimatorSettings(out="", advantage=kind, **options)
    return Estimator(settings, sampler, lambda _, captions: Scores(score(captions)))


def test_the_group_advantages_by_hand():
    rewards = torch.tensor([[0.0, 0.5, 1.0], [1.0, 1.0, 4.0]], dtype=torch.float64)
    assert leave_one_out(rewards).tolist() == [[-0.75, 0, 0.75], [-1.5, -1.5, 3]]
    torch.testing.assert_close(group_relative(rewards)[0].tolist(), [-0.5 / 0.5001, 0.0, 0.5 / 0.5001])


@pytest.mark.parametrize("estimator", [group_relative, leave_one_out])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_rewards_give_exactly_zero(estimator, dtype):
    shares = torch.tensor([k / n for n in range(1, 30) for k in range(n + 1)], dtype=dtype)
    for group_size in (2, 3, 5, 7, 8, 16):
        assert not estimator(shares[:, None].repeat(1, group_size)).any()


def expected_gradient(kind, **options):
    """Exact: over every pair of the 64 equally likely draws, or over each draw where captions do not interact."""
    sampler = toy.ToySampler(exact=True)
    pairs = torch.cartesian_prod(torch.arange(64), torch.arange(64))
    rollout = sampler.run(toy.GRID[:, None] if options else toy.GRID[pairs])
    return toy.estimates(kind, rollout, sampler, **options).mean(0)


@pytest.mark.parametrize("kind", ["reinforce", "greedy", "leave_one_out", "learned"])
def test_the_expected_gradient_is_the_exact_one(kind):
    assert relative_error(expected_gradient(kind), toy.exact_gradient()) < 1e-9


@pytest.mark.parametrize("stride", [1, 2, 5])
@pytest.mark.parametrize("kind", ["monte_carlo", "q_difference"])
def test_the_expected_gradient_of_q_is_the_exact_one(kind, stride):
    assert relative_error(expected_gradient(kind, completions=64, stride=stride), toy.exact_gradient()) < 1e-9


def test_the_batch_mean_and_the_group_deviation_are_biased():
    exact = toy.exact_gradient()
    assert relative_error(expected_gradient("batch_mean"), exact / 2) < 1e-9  # (n - 1) / n of it
    assert torch.cosine_similarity(expected_gradient("group"), exact, 0) < 0.999


def test_q_differences_add_up_to_the_reward_less_the_expected_one():
    sampler = toy.ToySampler(exact=True)
    rollout = sampler.run(toy.GRID[None])
    rewards = toy.score(rollout.captions)
    advantages = toy.advantages_of("q_difference", rollout, sampler, completions=64)
    torch.testing.assert_close((advantages * rollout.mask).sum(-1), rewards - rewards.mean())


@pytest.mark.parametrize("kind", ["greedy", "beam"])
def test_scst_subtracts_the_reward_of_the_decoded_caption(tiny, kind):
    sampler = Sampler(load(tiny("idefics3")), 6)
    prompts = prompts_for(sampler.policy)

    def score(captions):
        return torch.tensor([[float(sum(map(ord, caption))) for caption in group] for group in captions])

    decoded = sampler.greedy(prompts) if kind == "greedy" else sampler.beam_search(prompts, 3)
    advantages = estimator_for(kind, sampler, score)(torch.ones(2, 3), None, Batch(prompts=prompts))
    assert torch.equal(advantages, (torch.ones(2, 3) - score(decoded.captions))[..., None])


def test_completions_are_one_batch_and_do_not_encode_the_image_again(tiny):
    policy, encoded, batches = load(tiny("qwen3_vl")), [], []
    tower(policy).register_forward_hook(lambda *_: encoded.append(1))
    sampler, prompts = Sampler(policy, 6), prompts_for(policy)
    rollout = sampler.sample(prompts, 2, [1, 2])

    def score(captions):
        batches.append([len(group) for group in captions])
        return torch.tensor(vowels(None, captions), dtype=torch.float64)

    estimator = estimator_for("q_difference", sampler, score, stride=2)
    estimator(score(rollout.captions), rollout, Batch(prompts=prompts, seeds=[1, 2]))
    assert batches == [[2, 2], [2 * 3 * 3] * 2]
    assert len(encoded) == 2


def test_the_baseline_learns_alone_first_and_cannot_see_its_token(tiny):
    policy = load(tiny("idefics3"))
    unfreeze(policy, freeze_vision=False)
    prompts, baseline = prompts_for(policy), LearnedBaseline(policy, warmup_steps=2, seed=0)
    rollout, returns = Sampler(policy, 5).sample(prompts, 4, [1, 2]), torch.full((2, 4, 1), 2.0)
    errors = [baseline.subtract(returns, rollout, Batch(step, prompts=prompts)) for step in range(40)]
    assert not errors[1].any()
    assert errors[-1].abs().mean() < 0.2 < 1 < errors[2].abs().mean()
    assert len(rollout.tokens[0, :, 0].unique()) > 1
    torch.testing.assert_close(errors[-1][0, :, 0], errors[-1][0, :1, 0].expand(4))
    assert all(weight.grad is None for weight in policy.hf.parameters())
