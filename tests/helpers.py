"""Plain twins of the fast paths, and shorthands."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import train_grpo
from model import Model
from support import loading
from support.readers import scenes
from support.runs.step_log import StepLog
from support.settings import ModelSettings, parse_settings
from support.training import models
from support.training.examples import load_data

ROOT = Path(__file__).resolve().parent.parent
FAMILIES = ["qwen2_5_vl", "qwen3_vl", "idefics3"]
OTHER_FAMILIES = ["llava", "qwen2_vl", "gemma3"]  # without the engine, but with a KV cache to share
INSTRUCTION = "Describe this image."
needs_onednn = pytest.mark.skipif(
    torch.cuda.is_available() or not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="needs oneDNN's bf16 kernels"
)


def vowels(examples, captions):
    """A user's reward that varies between random captions."""
    return [[sum(map(caption.count, "aeiou")) / 5 + caption.tokens / 50 for caption in group] for group in captions]


def noise_image(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


IMAGES = [noise_image(150, 70, 1), noise_image(64, 170, 2)]  # different and not square, or Qwen's positions hide faults


def write_data(folder, count, name="test"):
    return str(scenes.write_scenes(Path(folder), count, name))


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def load(folder, role="policy", **settings):
    return Model(folder, role, ModelSettings(**{"precision": "fp32"} | settings))


def unfreeze(policy, **settings):
    models.unfreeze(policy, train_grpo.Settings(out="", train_data="", **settings))
    return policy


def tower(model):
    return loading.vision_modules(model.hf)[0]


def logprobs_of(model, prompts, tokens, mask, temperature=1.0):
    """[N], for the tokens under the mask."""
    return model.predict(prompts, tokens, mask, temperature).logprobs[mask[mask.any(-1)]]


def favour(policy, tokens, bonus):
    head = policy.hf.lm_head
    head.bias = torch.nn.Parameter(head.weight.new_zeros(head.out_features), requires_grad=False)
    head.bias[tokens] = bonus
    return policy


def stopping_policy(folder, **settings):
    """Its captions end at all lengths."""
    policy = load(folder, **settings)
    return favour(policy, policy.stop_tokens, 3.5)


def prompts_for(policy, images=IMAGES):
    return [policy.prompter.prefix(image, INSTRUCTION) for image in images]


def random_captions(policy, lengths):
    lengths = torch.tensor(lengths)
    tokens = torch.randint(0, 300, (*lengths.shape, int(lengths.max())), generator=torch.Generator().manual_seed(0))
    return tokens.to(policy.device), (torch.arange(tokens.shape[2]) < lengths[..., None]).to(policy.device)


class Plain:
    """The untouched Hugging Face model, one whole sequence at a time."""

    def __init__(self, folder, dtype=torch.float32, device=None):
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        self.hf = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).to(device)
        self.processor = transformers.AutoProcessor.from_pretrained(folder)

    def inputs(self, image, text=INSTRUCTION):
        turn = {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": text}]}
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return self.processor.apply_chat_template([turn], **options).to(self.hf.device)

    def logits(self, image, caption):
        inputs = self.inputs(image)
        for name, more in {
            "input_ids": caption,
            "attention_mask": caption * 0 + 1,
            "mm_token_type_ids": caption * 0,
            "token_type_ids": caption * 0,
        }.items():
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], more[None]], 1)
        return self.hf(**inputs).logits[0, -len(caption) - 1 : -1].float()

    def logprobs(self, images, tokens, mask, banned, temperature=1.0):
        parts = []
        for image, group, masks in zip(images, tokens, mask):
            for caption in (caption[keep] for caption, keep in zip(group, masks) if keep.any()):
                logits = (self.logits(image, caption) / temperature).masked_fill(banned, -torch.inf)
                parts.append(logits.log_softmax(-1)[torch.arange(len(caption)), caption])
        return torch.cat(parts)


def dense_attention(query, key, value, scale, mask):
    """[tokens, heads, D] each, and a [queries, keys] mask."""
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    scores = (torch.einsum("qhd,khd->hqk", query, key) * scale).masked_fill(~mask, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


def gradient(model):
    parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in model.parameters()]
    return torch.cat([part.flatten() for part in parts]).float()


def relative_error(ours, theirs):
    return ((ours.double() - theirs.double()).norm() / theirs.double().norm()).item()


def settings_from(flags):
    return parse_settings(train_grpo.Settings, "", flags)


def trainer_from(flags):
    settings = settings_from(flags)
    return train_grpo.Trainer(settings, *load_data(settings))


def take_step(trainer, step=0):
    log = StepLog()
    trainer.step(trainer.batch(step), log)
    return log


def step_gradient(trainer):
    """The first step's gradient, before clipping."""
    optimizer, gradients = trainer.optimizer, []
    reduce = optimizer.reduced_gradient
    optimizer.reduced_gradient = lambda: gradients.append(reduce().clone()) or reduce()
    take_step(trainer)
    return gradients[0]


def train(flags):
    settings = settings_from(flags)
    train_grpo.main(settings)
    return Path(settings.out)


def run(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **{"cwd": ROOT} | options)


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
