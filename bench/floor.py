"""The least time that a step of a random workload could take, from this device's measured rates."""

from collections.abc import Callable

import torch
import transformers

from bench import workloads
from support import hardware
from train_grpo import Settings

QUESTIONS, QUESTION_TOKENS = 5, 50


def seconds_per_call(work: Callable[[], object]) -> float:
    work()
    seconds = []
    for _ in range(5):
        start = hardware.clock()
        work()
        seconds.append(hardware.clock() - start)
    return min(seconds)


def measured_rates(dtype: torch.dtype) -> tuple[float, float]:
    """FLOP/s of a large matrix product, and bytes/s of a large copy."""
    size = 8192 if torch.cuda.is_available() else 2048
    matrix = torch.randn(size, size, dtype=dtype, device=hardware.device())
    source, target = torch.zeros(2, 2**28, dtype=dtype, device=matrix.device)
    flops = 2 * size**3 / seconds_per_call(lambda: matrix @ matrix)
    return flops, 2 * source.nbytes / seconds_per_call(lambda: target.copy_(source))


def report(settings: Settings, ours: dict[str, float]) -> None:
    """Counts the linear layers' products and decoding's memory traffic. Attention's arithmetic would only raise it."""
    dtype = hardware.dtype_for(settings.precision)
    flops, bandwidth = measured_rates(dtype)
    config = transformers.AutoConfig.from_pretrained(settings.policy)
    with torch.device("meta"):
        model, text = transformers.AutoModelForImageTextToText.from_config(config), config.text_config
    layers, blocks, head = (
        sum(weight.numel() for weight in module.parameters())
        for module in (model.get_decoder().layers, model.model.visual.blocks, model.lm_head)
    )
    lengths = workloads.caption_lengths(settings.images_per_step, settings.group_size, settings.max_new_tokens)
    prompts, captions = len(lengths) * settings.max_image_tokens, int(lengths.sum())

    tower = 2 * blocks * 4 * prompts  # four patches make a token
    decoder = 2 * layers * (prompts + captions) + 2 * head * captions
    with_tower = decoder + tower * (not settings.freeze_vision)
    update = with_tower * (3 + (settings.kl_coef > 0))  # forward, backward, and the reference
    cached_tokens = int((lengths * lengths // 2).sum() + (lengths.amax(1) * settings.max_image_tokens).sum())
    per_token = 2 * text.num_hidden_layers * text.num_key_value_heads * text.hidden_size // text.num_attention_heads
    decode = ((layers + head) * int(lengths.max()) + per_token * cached_tokens) * dtype.itemsize / bandwidth
    prefill = (tower + 2 * layers * prompts) / flops
    reward = 2 * layers * (captions + lengths.numel() * QUESTIONS * QUESTION_TOKENS) / flops
    floors = {"prefill": prefill, "decode": decode, "reward": reward, "update": update / flops}

    print(f"Measured rates: {flops / 1e12:.2f} TFLOP/s, {bandwidth / 1e9:.0f} GB/s")
    for phase, least in floors.items():
        print(f"{phase:7} {ours[f'seconds_{phase}']:.2f} s, floor {least:.2f} s")
    print(f"step    {ours['seconds']:.2f} s, which is {ours['seconds'] / sum(floors.values()):.1f}x the floor")
    print(f"decode: {captions / ours['seconds_decode']:,.0f} tokens/s; the bandwidth allows {captions / decode:,.0f}")
    print(f"update: {floors['update'] / ours['seconds_update']:.0%} of the measured FLOP/s")
