"""A family outside the engine reads each image once. tests/test_model.py and test_rollout.py compare its numbers."""

import pytest
import torch
from helpers import OTHER_FAMILIES, load, prompts_for, relative_error, step_gradient, tower, trainer_from

from engine.any_family import AnyFamilyPath, Continuing
from model import PlainPath
from rollout import Sampler
from support.forks import Fork
from support.prompts import Prompter


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_a_healthy_model_passes_the_check_and_says_that_it_is_slower(tiny, capsys, family, precision):
    assert isinstance(load(tiny(family), precision=precision).path, AnyFamilyPath)
    [line] = capsys.readouterr().out.splitlines()
    assert f"slower: the engine does not know its family, {family}" in line


@pytest.mark.parametrize(("sampler", "copies"), [("fast", 1), ("generate", 3)])
def test_the_tower_sees_each_image_once(tiny, sampler, copies):
    policy, images = load(tiny("llava"), sampler=sampler), []
    tower(policy).register_forward_hook(lambda _, __, output: images.append(len(output.last_hidden_state)))
    prompts = prompts_for(policy)
    rollout = Sampler(policy, 4).sample(prompts, 3, [0, 1])
    assert sum(images) == 2 * copies
    policy.predict(prompts, rollout.tokens, rollout.mask, 1.0)
    assert sum(images) == 4 * copies
    policy.label_logits([Fork(prompt, [[1], [2, 3], [4]]) for prompt in prompts], "AB")
    assert sum(images) == 6 * copies


@pytest.mark.parametrize("changes", [{"checkpointing": True}, {"lora_rank": 2}, {"micro_batch_tokens": 1}])
@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_a_step_has_the_plain_gradient(flags, tiny, family, changes):
    options = {"policy": tiny(family), "reward": "tests/helpers.py:vowels + supported", **changes}
    trainer = trainer_from(flags(**options))
    assert all(isinstance(model.path, AnyFamilyPath) for model in (trainer.policy, trainer.reference, trainer.judge))
    plain = trainer_from(flags(**options, sampler="generate"))
    assert relative_error(step_gradient(trainer), step_gradient(plain)) < 1e-4


def test_a_model_with_recurrent_layers_takes_the_plain_path(tiny, capsys):
    assert isinstance(load(tiny("qwen3_5")).path, PlainPath)
    assert "reads an image again for each caption" in capsys.readouterr().out


def test_a_model_whose_tokens_need_a_further_input_takes_the_plain_path(tiny, monkeypatch, capsys):
    def with_mask(*args):  # as Llama 3.2 Vision says which tiles each token sees
        prompt = prefix(*args)
        prompt.inputs["cross_attention_mask"] = prompt.inputs["attention_mask"]
        return prompt

    prefix = Prompter.prefix
    monkeypatch.setattr(Prompter, "prefix", with_mask)
    assert isinstance(load(tiny("llava")).path, PlainPath)
    assert "would need cross_attention_mask" in capsys.readouterr().out


def branches_that_forget_their_position(monkeypatch):
    monkeypatch.setattr(Continuing, "get_seq_length", lambda *_, **__: 0)


def decoding_that_loses_the_prompts_keys(monkeypatch):
    def repeat(cache, count):
        for layer in cache.layers:
            layer.batch_repeat_interleave(count)
            layer.keys = torch.zeros_like(layer.keys)

    monkeypatch.setattr("transformers.cache_utils.DynamicCache.batch_repeat_interleave", repeat)


@pytest.mark.parametrize("plant", [branches_that_forget_their_position, decoding_that_loses_the_prompts_keys])
def test_a_wrong_cache_is_caught_at_start(tiny, monkeypatch, capsys, plant):
    plant(monkeypatch)
    assert isinstance(load(tiny("llava")).path, PlainPath)
    assert "sharing its KV cache got" in capsys.readouterr().out
