import json
import shutil
from itertools import chain, product

import pytest
import torch
from graphs import use_graphs
from helpers import (
    FAMILIES,
    IMAGES,
    OTHER_FAMILIES,
    Plain,
    favour,
    load,
    logprobs_of,
    needs_onednn,
    prompts_for,
    stopping_policy,
    tower,
)

from advantage import forced_starts
from data import Example
from engine.drawing import PAGE, paged_inverse_cdf
from rollout import Sampler, inverse_cdf
from support.forks import Batch
from train_grpo import Settings

KINDS = ["fast", "generate"]


@pytest.mark.parametrize("family", [*FAMILIES, *OTHER_FAMILIES])
def test_greedy_and_beam_captions_equal_generates(tiny, family):
    policy, plain = load(tiny(family)), Plain(tiny(family))
    sampler, banned = Sampler(policy, 12), policy.banned.nonzero()[:, 0].tolist()
    for beams, ours in {1: sampler.greedy(prompts_for(policy)), 3: sampler.beam_search(prompts_for(policy), 3)}.items():
        for image, tokens, mask in zip(IMAGES, ours.tokens, ours.mask):
            inputs = plain.inputs(image)
            theirs = plain.hf.generate(**inputs, max_new_tokens=12, num_beams=beams, suppress_tokens=banned)
            assert tokens[mask].tolist() == theirs[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize(("family", "graphs"), [*product(FAMILIES, [False, True]), *product(OTHER_FAMILIES, [False])])
def test_both_samplers_agree_with_each_other_and_the_trainer(tiny, family, graphs, monkeypatch):
    if graphs:
        use_graphs(monkeypatch)
    policy = stopping_policy(tiny(family))
    prompts = prompts_for(policy)
    Sampler(policy, 20).sample(prompts[::-1], 6, [8, 9])  # leaves its keys in a cache that is kept
    fast = Sampler(policy, 20, 0.7).sample(prompts, 6, [1, 2])
    plain = Sampler(stopping_policy(tiny(family), sampler="generate"), 20, 0.7).sample(prompts, 6, [1, 2])
    assert len(fast.mask.sum(-1).unique()) > 3
    assert torch.equal(fast.tokens, plain.tokens)
    assert torch.equal(fast.mask, plain.mask)
    torch.testing.assert_close(fast.logprobs, plain.logprobs, atol=1e-4, rtol=0)
    trainer = logprobs_of(policy, prompts, fast.tokens, fast.mask, 0.7)
    torch.testing.assert_close(fast.logprobs[fast.mask], trainer, atol=1e-4, rtol=0)


@needs_onednn
def test_bf16_decoding_on_packed_weights_follows_the_weights(tiny):
    policy = load(tiny("qwen2_5_vl"), precision="bf16")
    for _ in range(2):
        prompts = prompts_for(policy)
        sampled = Sampler(policy, 10).sample(prompts, 4, [1, 2])
        trainer = logprobs_of(policy, prompts, sampled.tokens, sampled.mask, 1.0)
        assert (sampled.logprobs[sampled.mask] - trainer).abs().mean() < 0.02
        for weight in policy.hf.get_decoder().parameters():
            weight.data *= 1.2


@pytest.mark.parametrize("kind", KINDS)
def test_frequencies_match_the_softmax_whatever_the_saved_generation_config(tiny, kind, tmp_path):
    folder = shutil.copytree(tiny("idefics3"), tmp_path / "model")
    narrow = {"do_sample": True, "temperature": 1e-6, "top_k": 1, "top_p": 0.001, "repetition_penalty": 5.0}
    saved = json.loads((folder / "generation_config.json").read_text()) | narrow | {"suppress_tokens": [*range(100)]}
    (folder / "generation_config.json").write_text(json.dumps(saved | {"_from_model_config": False}))
    policy, draws = load(str(folder), max_image_tokens=4, sampler=kind), 2000
    sampled = Sampler(policy, 1, 0.7).sample(prompts_for(policy, IMAGES[:1]), draws, [0])

    plain = Plain(tiny("idefics3"))
    plain.processor = policy.prompter.processor
    logits = plain.logits(IMAGES[0], sampled.tokens[0, 0])[0].detach()
    probs = (logits / 0.7).masked_fill(policy.banned, -torch.inf).softmax(-1)
    frequencies = sampled.tokens.flatten().bincount(minlength=len(probs)) / draws
    order = probs.argsort()
    assert (frequencies - probs)[order].cumsum(0).abs().max() < 1.95 / draws**0.5  # Kolmogorov, p = 0.001
    assert sampled.entropy[0, 0, 0].item() == pytest.approx(torch.special.entr(probs).sum().item(), abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_image_tokens_and_ids_past_the_tokenizer_are_never_sampled(tiny, kind):
    policy = load(tiny("qwen2_5_vl"), sampler=kind)
    forbidden = [policy.hf.config.image_token_id, policy.hf.config.video_token_id, len(policy.prompter.tokenizer) + 3]
    prompts = prompts_for(favour(policy, forbidden, 50.0))
    for sampled in (
        Sampler(policy, 6).sample(prompts, 4, [1, 2]),
        Sampler(policy, 6).beam_search(prompts, 2),
    ):
        assert not set(sampled.tokens.flatten().tolist()) & set(forbidden)
        assert logprobs_of(policy, prompts, sampled.tokens, sampled.mask, 1.0).isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
def test_the_mask_includes_either_stop_token_although_one_is_the_padding(tiny, kind):
    policy = stopping_policy(tiny("qwen2_5_vl"), sampler=kind)
    assert policy.prompter.tokenizer.pad_token_id in policy.stop_tokens
    sampled = Sampler(policy, 8).sample(prompts_for(policy), 12, [1, 2])
    endings = set()
    for tokens, mask, caption in zip(
        sampled.tokens.flatten(0, 1), sampled.mask.flatten(0, 1), chain(*sampled.captions)
    ):
        *body, last = tokens[mask].tolist()
        assert not set(body) & set(policy.stop_tokens)
        assert (caption.finished, caption.tokens) == (last in policy.stop_tokens, len(body) + 1)
        assert caption.finished or caption.tokens == 8
        endings.add(last if caption.finished else "truncated")
    assert endings == {*policy.stop_tokens, "truncated"}


def test_a_caption_depends_on_its_seed_and_not_on_its_batch(tiny):
    policy = stopping_policy(tiny("qwen3_vl"))
    prompts = prompts_for(policy)
    whole = Sampler(policy, 10).sample(prompts, 5, [1, 2])
    assert len(whole.tokens[0, :, 0].unique()) > 2
    assert torch.equal(Sampler(policy, 10).sample(prompts[1:], 5, [2]).tokens[0], whole.tokens[1])
    assert not torch.equal(Sampler(policy, 10).sample(prompts[1:], 5, [3]).tokens[0], whole.tokens[1])
    for kind in KINDS:
        for budget in (1, 80, 120):
            policy = stopping_policy(tiny("qwen3_vl"), sampler=kind, sampling_tokens=budget)
            sampler = Sampler(policy, 10)
            assert len(sampler.blocks(prompts, 5)) > 1
            assert torch.equal(sampler.sample(prompts, 5, [1, 2]).tokens, whole.tokens)


def test_an_image_is_encoded_once_and_finished_rows_leave(tiny):
    policy, encoded, rows = stopping_policy(tiny("qwen2_5_vl")), [], []
    tower(policy).register_forward_hook(lambda *_: encoded.append(1))
    policy.hf.lm_head.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    prompts = prompts_for(policy)
    sampled = Sampler(policy, 40).sample(prompts, 24, [1, 2])
    assert rows[0] == 48 > rows[-1]
    assert sum(rows) == sampled.mask.sum() or torch.cuda.is_available()
    Sampler(policy, 4).greedy(prompts)
    assert len(encoded) == 2


@pytest.mark.parametrize("kind", KINDS)
def test_forced_starts_come_from_the_references(tiny, kind):
    policy = load(tiny("idefics3"), sampler=kind)
    sampler, references = Sampler(policy, 30), [("A red car.", "A star"), ("The sign says MILK.",)]

    def starts(length):
        batch = Batch(examples=[Example("", "", captions=texts) for texts in references], seeds=[0, 0])
        settings = Settings(out="", train_data="", group_size=2, max_new_tokens=30, forced_tokens=length)
        return forced_starts(policy, batch, settings)

    whole = sampler.sample(prompts_for(policy), 2, [1, 2], starts(30))
    assert whole.captions == [["A red car.", "A star"], ["The sign says MILK."] * 2]
    assert not whole.sampled.any()
    assert all(caption.finished for group in whole.captions for caption in group)
    mixed = sampler.sample(prompts_for(policy), 2, [1, 2], starts(2))
    assert torch.equal(mixed.tokens[..., :2], whole.tokens[..., :2])
    assert mixed.forced.sum(-1).tolist() == [[2, 2], [2, 2]]
    assert starts(0) is None


@pytest.mark.parametrize("draw", [inverse_cdf, paged_inverse_cdf])
@pytest.mark.parametrize("vocabulary", [3, PAGE, 1000])
def test_drawing_equals_a_search_of_the_cdf_and_never_takes_an_impossible_token(vocabulary, draw):
    torch.manual_seed(0)
    logits = (4 * torch.randn(500, vocabulary)).masked_fill(torch.rand(500, vocabulary) < 0.5, -torch.inf)
    logits[:, 1], logits[:, 0], logits[:, -1], logits[::2, 200:800] = 0, -torch.inf, -torch.inf, -torch.inf
    probs, uniform = logits.softmax(-1), torch.rand(500, dtype=torch.float64)
    ends = probs.double().cumsum(-1)
    assert torch.equal(draw(probs, uniform), torch.searchsorted(ends, uniform[:, None] * ends[:, -1:])[:, 0])
    for extreme in (0, 1 - 2**-53):
        assert (probs.gather(1, draw(probs, uniform * 0 + extreme)[:, None]) > 0).all()
