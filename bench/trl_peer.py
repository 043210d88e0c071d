"""TRL's GRPOTrainer, given the work that our settings describe."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from data import Example, batch_indices
from engine import layers
from model import Model
from reward import Reward, Scorer, draw_questions
from rollout import Caption
from support import hardware, loading
from support.images import open_image
from support.prompts import cap_image_tokens
from train_grpo import Settings

LOSS_TYPES = {"caption": "grpo", "token": "dapo", "constant": "dr_grpo"}


def trl_trainer(
    settings: Settings, examples: list[Example], reward: Callable[..., list[float]], rows: int, **options: Any
) -> GRPOTrainer:
    """`rows` captions go through the model at once. Its weights are bf16 where ours are, which is fastest."""
    dtype = hardware.dtype_for(settings.precision)
    model = transformers.AutoModelForImageTextToText.from_pretrained(settings.policy, dtype=dtype).to(hardware.device())
    loading.use_flash_attn_if_usable(model)
    for module in model.model.children():
        module.requires_grad_(module is model.get_decoder() or not settings.freeze_vision)
    processor = transformers.AutoProcessor.from_pretrained(settings.policy, padding_side="left")
    cap_image_tokens(processor, settings.max_image_tokens)

    size = settings.images_per_step
    order = [
        index for step in range(settings.steps) for index in batch_indices(len(examples), step, size, settings.seed)
    ]
    prompt = [{"role": "user", "content": settings.instruction}]
    dataset = Dataset.from_list([{"prompt": prompt, "image": open_image(examples[i].image), "index": i} for i in order])
    matched = {
        "max_steps": settings.steps,
        "num_generations": settings.group_size,
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": size * settings.group_size // rows,
        "max_completion_length": settings.max_new_tokens,
        "temperature": settings.temperature,
        "beta": settings.kl_coef,
        "use_bias_correction_kl": False,
        "epsilon": settings.clip_low,
        "epsilon_high": settings.clip_high,
        "loss_type": LOSS_TYPES[settings.loss_average],
        "learning_rate": settings.lr,
        "gradient_checkpointing": settings.checkpointing,
        "model_init_kwargs": {"dtype": dtype},  # for its reference
        "generation_kwargs": {"suppress_tokens": [model.config.image_token_id]},
    }
    quiet = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    fastest = {"bf16": False, "optim": "adamw_torch_fused"}
    config = GRPOConfig(
        settings.out,
        shuffle_dataset=False,
        use_cpu=not torch.cuda.is_available(),
        **matched | quiet | fastest | options,
    )
    trainer = GRPOTrainer(model, reward, config, dataset, processing_class=processor)
    if torch.cuda.is_available() and not transformers.utils.is_flash_attn_2_available():
        for peer in filter(None, (trainer.model, trainer.ref_model)):
            lend_window_attention(peer)
    return trainer


def lend_window_attention(model: torch.nn.Module) -> None:
    """Without flash-attn, Qwen's tower loops over its windows in Python. That is no fair peer, so it gets ours."""
    for module in model.modules():
        if type(module).__name__ == "Qwen2_5_VLVisionAttention":
            module.forward = partial(layers.tower_attention, module)


def mcq_reward(settings: Settings, examples: list[Example]) -> Callable[..., list[float]]:
    """Our own batched scorer, so that both trainers pay the same for the reward."""
    scorer = Scorer(Model(settings.scorer, "scorer", settings))
    reward = Reward(replace(settings, reward="mcq"), scorer, None, examples)
    size = settings.group_size

    def mcq(completions: list[Any], index: list[int], **_: Any) -> list[float]:
        texts = [Caption(completion[0]["content"].strip()) for completion in completions]
        drawn = [draw_questions(examples[i], settings.questions_per_caption, i) for i in index[::size]]
        return (
            reward(drawn, [texts[start : start + size] for start in range(0, len(texts), size)])
            .total.flatten()
            .tolist()
        )

    return mcq


def end_captions_at(trainer: GRPOTrainer, lengths: torch.Tensor) -> None:
    generate, stop = trainer.model.generate, trainer.processing_class.tokenizer.eos_token_id
    ends = lengths.flatten().to(trainer.model.device)

    def with_stops(**inputs: Any) -> Any:
        def force_stop(tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            logits[:, trainer.eos_token_ids] = -1e4
            logits[:, stop] += 2e4 * (ends == tokens.shape[1] - inputs["input_ids"].shape[1] + 1)
            return logits

        return generate(**inputs, logits_processor=[force_stop])

    trainer.model.generate = with_stops
