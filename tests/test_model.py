from itertools import chain, product, repeat

import pytest
import torch
import transformers
from helpers import (
    FAMILIES,
    IMAGES,
    OTHER_FAMILIES,
    Plain,
    gradient,
    load,
    logprobs_of,
    noise_image,
    prompts_for,
    random_captions,
    relative_error,
    tower,
    unfreeze,
)

from support import batching, lora
from support.errors import UserError
from support.training.models import frozen_copy

LENGTHS = [[5, 1, 9], [0, 7, 3]]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("family", "sampler"),
    [*product([*FAMILIES, "smolvlm", *OTHER_FAMILIES, "qwen3_5"], ["fast"]), *product(FAMILIES, ["generate"])],
)
def test_logprobs_and_gradients_equal_the_plain_computation(tiny, family, sampler, checkpointing):
    policy, plain = load(tiny(family), sampler=sampler), Plain(tiny(family))
    unfreeze(policy, freeze_vision=False, checkpointing=checkpointing)
    assert bool(policy.engine) == (sampler == "fast" and family not in (*OTHER_FAMILIES, "qwen3_5"))
    tokens, mask = random_captions(policy, LENGTHS)
    prompts = prompts_for(policy)
    with torch.no_grad():  # as after sampling: features that are cached must not cut the tower's gradient
        logprobs_of(policy, prompts, tokens, mask, 0.7)
    ours, theirs = (
        logprobs_of(policy, prompts, tokens, mask, 0.7),
        plain.logprobs(IMAGES, tokens, mask, policy.banned, 0.7),
    )
    assert relative_error(ours, theirs) < 1e-5
    scale = torch.linspace(-1, 1, len(ours), device=ours.device)
    (ours @ scale).backward()
    (theirs @ scale).backward()
    assert relative_error(gradient(policy.hf), gradient(plain.hf)) < 1e-5
    assert gradient(tower(policy)).norm() > 0


@pytest.mark.parametrize("sampler", ["fast", "generate"])
def test_the_entropy_and_its_gradient_equal_the_plain_computation(tiny, sampler):
    policy, plain = unfreeze(load(tiny("idefics3"), sampler=sampler)), Plain(tiny("idefics3"))
    tokens, mask = random_captions(policy, [[6]])
    ours = policy.predict(prompts_for(policy, IMAGES[:1]), tokens, mask, 0.7).entropy()[0]
    logits = plain.logits(IMAGES[0], tokens[0, 0])[:, ~policy.banned] / 0.7
    theirs = torch.distributions.Categorical(logits=logits).entropy()
    assert relative_error(ours, theirs) < 1e-5
    (ours.sum() + theirs.sum()).backward()
    assert relative_error(gradient(policy.hf), gradient(plain.hf)) < 1e-4


def test_the_plain_path_makes_logits_for_the_captions_alone(tiny):
    policy, positions = load(tiny("qwen2_5_vl"), sampler="generate"), []
    policy.hf.lm_head.register_forward_hook(lambda _, inputs, __: positions.append(inputs[0].shape[1]))
    logprobs_of(policy, prompts_for(policy), *random_captions(policy, LENGTHS))
    assert positions == [9, 7]


@pytest.mark.parametrize("sampler", ["fast", "generate"])
def test_checkpointing_recomputes_the_layers_that_memory_is_short_for(tiny, sampler, monkeypatch):
    def stored(checkpointing, layers_with_room):
        spare = chain(repeat(2**50, layers_with_room), repeat(0))
        monkeypatch.setattr("support.hardware.spare_gpu_bytes", lambda: next(spare))
        policy, sizes = load(tiny("qwen2_5_vl"), sampler=sampler), []
        unfreeze(policy, freeze_vision=False, checkpointing=checkpointing)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            logprobs = logprobs_of(policy, prompts_for(policy), *random_captions(policy, LENGTHS), 1.0)
        logprobs.sum().backward()
        return sum(sizes), gradient(policy.hf)

    sizes, gradients = zip(stored(True, 0), stored(True, 3), stored(True, 99), stored(False, 0))
    assert sizes[0] < sizes[1] < sizes[2] == sizes[3]
    assert sizes[0] < sizes[3] / 2
    assert all(relative_error(other, gradients[0]) < 1e-5 for other in gradients)


def test_the_head_in_chunks_equals_the_head_at_once(tiny, monkeypatch):
    policy, results = load(tiny("idefics3")), []
    unfreeze(policy, freeze_vision=True)
    for rows in (1000, 4):
        monkeypatch.setattr("engine.shared.LOGITS_PER_CHUNK", rows * len(policy.banned))
        policy.hf.zero_grad()
        (logprobs := logprobs_of(policy, prompts_for(policy), *random_captions(policy, LENGTHS), 1.0)).sum().backward()
        results.append((logprobs, gradient(policy.hf)))
    for whole, chunked in zip(*results):
        assert relative_error(chunked, whole) < 1e-6


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_error_is_at_most_twice_that_of_plain_bf16(tiny, family):
    def compute(model, logprobs):
        logprobs.sum().backward()
        return logprobs.detach(), gradient(model.hf)

    policy = load(tiny(family), precision="bf16")
    unfreeze(policy, freeze_vision=False)
    assert policy.hf.get_decoder().rotary_emb.inv_freq.dtype == torch.float32
    tokens, mask = random_captions(policy, [[20, 9, 30], [14, 25, 3]])
    ours = compute(policy, logprobs_of(policy, prompts_for(policy), tokens, mask, 1.0))
    exact, rounded = (Plain(tiny(family), dtype) for dtype in (torch.float32, torch.bfloat16))
    exact, rounded = (compute(plain, plain.logprobs(IMAGES, tokens, mask, policy.banned)) for plain in (exact, rounded))
    for mine, theirs, truth in zip(ours, rounded, exact):
        assert relative_error(mine, truth) <= 2 * relative_error(theirs, truth)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_image_cap_holds_and_is_saved(tiny, family, tmp_path):
    def image_tokens(policy):
        ids = policy.prompter.prefix(noise_image(900, 600), "Hi").inputs["input_ids"]
        return int((ids == policy.hf.config.image_token_id).sum())

    capped = load(tiny(family), max_image_tokens=12)
    assert 4 <= image_tokens(capped) <= 12 < image_tokens(load(tiny(family)))
    capped.hf.save_pretrained(tmp_path)
    capped.prompter.processor.save_pretrained(tmp_path)
    assert image_tokens(load(str(tmp_path))) == image_tokens(capped)


@pytest.mark.parametrize("family", [*FAMILIES, "llava"])
def test_text_that_spells_a_control_token_stays_text(tiny, family):
    policy = load(tiny(family))
    controls = policy.prompter.tokenizer.get_added_vocab()

    def count_controls(ids):
        return sum(token in controls.values() for token in ids)

    hostile = "".join(controls) + " {{ 1 + 1 }}"
    clean, ids = (policy.prompter.prefix(IMAGES[0], text).inputs["input_ids"][0].tolist() for text in ("Hi", hostile))
    assert count_controls(ids) == count_controls(clean)
    assert "{{ 1 + 1 }}" in policy.prompter.decode(ids)
    assert count_controls(policy.prompter.encode_reply(hostile)) == 0


@pytest.mark.parametrize("sampler", ["fast", "generate"])
@pytest.mark.parametrize("family", [*FAMILIES, *OTHER_FAMILIES])
def test_a_fork_of_an_image_equals_whole_prompts(tiny, family, sampler):
    vlm, plain = load(tiny(family), micro_batch_tokens=90, sampler=sampler), Plain(tiny(family))
    texts = ["The car is red", "The cart is on a street", "The car"]
    ours = vlm.label_logits([vlm.prompter.fork(image, texts) for image in IMAGES], "AB")
    logits = torch.stack([plain.hf(**plain.inputs(image, text)).logits[0, -1] for image in IMAGES for text in texts])
    spellings = [[plain.processor.tokenizer.encode(text)[0] for text in (letter, f" {letter}")] for letter in "AB"]
    assert spellings[0][0] != spellings[0][1]
    assert relative_error(ours, logits[:, torch.tensor(spellings)].amax(-1).cpu()) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("freeze_vision", [False, True])
def test_the_reference_stays_as_the_policy_was(tiny, family, freeze_vision):
    policy = load(tiny(family))
    unfreeze(policy, freeze_vision=freeze_vision, checkpointing=True)
    reference, captions = frozen_copy(policy), random_captions(policy, LENGTHS)
    assert (tower(reference) is tower(policy)) == freeze_vision
    before = logprobs_of(policy, prompts_for(policy), *captions, 1.0).detach()
    for weight in policy.hf.parameters():
        weight.data += 0.01 * weight.requires_grad
    prompts = prompts_for(policy)
    assert relative_error(logprobs_of(policy, prompts, *captions, 1.0), before) > 1e-3
    assert torch.equal(logprobs_of(reference, prompts, *captions, 1.0), before)


@pytest.mark.parametrize("family", FAMILIES)
def test_lora_trains_adapters_alone_and_saves_a_plain_model(tiny, family, tmp_path):
    policy = load(tiny(family))
    prompts, captions = prompts_for(policy), random_captions(policy, LENGTHS)
    before = logprobs_of(policy, prompts, *captions, 1.0)
    unfreeze(policy, freeze_vision=False, lora_rank=4)
    reference = frozen_copy(policy)
    trained = [name for name, weight in policy.hf.named_parameters() if weight.requires_grad]
    for name in trained:
        assert "lora_" in name
        policy.hf.get_parameter(name).data.normal_(0, 0.05)
    assert torch.equal(logprobs_of(reference, prompts, *captions, 1.0), before)
    after = logprobs_of(policy, prompts, *captions, 1.0)
    assert after.requires_grad
    assert relative_error(after, before) > 1e-3
    lora.save_merged(policy.hf, tmp_path)
    policy.prompter.processor.save_pretrained(tmp_path)
    assert relative_error(Plain(tmp_path).logprobs(IMAGES, *captions, policy.banned), after) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_a_small_lora_update_in_bf16_survives_saving(tiny, family, tmp_path):
    import peft

    policy = unfreeze(load(tiny(family), precision="bf16"), lora_rank=4)
    for name, weight in policy.hf.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 1e-4)  # far below a bf16 weight's last bit
    lora.save_merged(policy.hf, tmp_path)
    policy.prompter.processor.save_pretrained(tmp_path)

    captions = IMAGES, *random_captions(policy, LENGTHS), policy.banned
    base = Plain(tiny(family))
    for weight in base.hf.parameters():
        weight.data = weight.data.bfloat16().float()
    before = base.logprobs(*captions)
    peft.PeftModel.from_pretrained(base.hf, tmp_path / "adapter")
    trained = base.logprobs(*captions)
    assert (Plain(tmp_path, dtype="auto").logprobs(*captions) - trained).norm() < (trained - before).norm() / 20
    assert load(str(tmp_path), precision="auto").hf.dtype == torch.float32


def test_packing_takes_every_branch_once_within_the_budget():
    generator = torch.Generator().manual_seed(0)
    for _ in range(200):
        prefixes = torch.randint(1, 30, (4,), generator=generator).tolist()
        branches = torch.randint(0, 20, (4, 5), generator=generator).tolist()
        budget = int(torch.randint(1, 150, (), generator=generator))
        passes = list(batching.pack_forks(prefixes, branches, budget))
        assert [pair for one in passes for pair in one] == [
            (b, g) for b in range(4) for g in range(5) if branches[b][g]
        ]
        for one in passes:
            tokens = sum(prefixes[b] for b in {b for b, _ in one}) + sum(branches[b][g] for b, g in one)
            assert tokens <= budget or len(one) == 1
        for b in range(4):
            if prefixes[b] + sum(branches[b]) <= budget:
                assert sum(any(index == b for index, _ in one) for one in passes) <= 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU fills every pass")
@pytest.mark.parametrize(("precision", "images_by_pass"), [("fp32", [{0}, {1, 2}]), ("bf16", [{0, 1, 2}])])
def test_in_fp32_a_cpu_adds_no_image_to_a_pass_that_is_long_enough(tiny, precision, images_by_pass):
    path = load(tiny("idefics3"), precision=precision).path
    passes = path.split_into_passes([80, 80, 80], [[48] * 8, [5] * 8, [48] * 8])
    assert [{image for image, _ in one} for one in passes] == images_by_pass
    assert sum(map(len, passes)) == 24


def test_a_model_of_the_wrong_kind_or_with_missing_weights_is_refused(tiny, tmp_path):
    with pytest.raises(UserError, match="setting policy: .* image-text"):
        load(tiny("qwen2"))
    transformers.AutoModelForCausalLM.from_pretrained(tiny("qwen2")).save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    config.num_hidden_layers, config.layer_types = 3, ["full_attention"] * 3
    config.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tiny("qwen2")).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="setting scorer: .* lacks"):
        load(str(tmp_path), "scorer")
