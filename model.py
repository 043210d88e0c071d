"""A Hugging Face model, and the two things that RL asks of it: the log-probabilities of captions, and the likeliest of
a few labels.

Every pass is a fork: one prefix, and several branches that each continue it.

    image + instruction  ->  caption 1, caption 2, ...      the policy and the reference
    caption              ->  question 1, question 2, ...    the scorer

A `Prefix` is the processor's output: the prompt's tokens, and the image's pixels. A branch is a list of tokens.
`PlainPath` runs prefix + branch as a sequence of its own for each branch. The engine in engine/ has the same methods
and gives the same numbers up to rounding, but runs each prefix once. You need not read it.

Axes: B images, G captions per image, T caption tokens, C captions in a micro-batch, N tokens in them, V vocabulary.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from engine.startup import start_any_family, start_engine
from support import batching, loading
from support.errors import if_out_of_memory
from support.forks import Fork, Prefix, map_by_length, padded_batch
from support.prompts import Prompter
from support.settings import ModelSettings

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from engine.any_family import AnyFamilyPath

MOST_LOGITS = 2**28  # in one plain pass: about 3 GB with their softmax and its gradient


def log_softmax(logits: Tensor, banned: Tensor, temperature: float) -> Tensor:
    """The policy's distribution, [N, V] in fp32. Sampling and the loss share this temperature and this ban."""
    bias = torch.where(banned, -torch.inf, 0.0)
    return torch.add(bias, logits, alpha=1 / temperature).log_softmax(-1)  # bias + logits / temperature


def entropy_of(logprobs: Tensor) -> Tensor:
    """[N, V] to [N]."""
    finite = logprobs.clamp(min=-1e4)  # a banned token would give 0 * -inf
    return -(logprobs.exp() * finite).sum(-1)


def token_logprobs(logits: Tensor, banned: Tensor, temperature: float, tokens: Tensor) -> Tensor:
    """[N]: log p of the token that was taken at each position."""
    logprobs = log_softmax(logits, banned, temperature)
    return logprobs.gather(-1, tokens[:, None])[:, 0]


def token_entropy(logits: Tensor, banned: Tensor, temperature: float, tokens: Tensor) -> Tensor:
    """[N]: the entropy at each position, whichever token was taken."""
    return entropy_of(log_softmax(logits, banned, temperature))


class Prediction(NamedTuple):
    """A row for each caption, with zeros after its end. Both have gradients."""

    logprobs: Tensor  # [C, T]
    entropy: Callable[[], Tensor]  # gives [C, T]; GRPO does not need it, so it is computed only when called


class Model:
    """A policy, reference, scorer or judge."""

    def __init__(self, name: str, role: str, settings: ModelSettings) -> None:
        self.name = name
        self.role = role
        self.settings = settings
        self.hf, processor = loading.load_pretrained(name, role, settings.precision)  # frozen, with dropout off
        self.device = self.hf.device
        self.prompter = Prompter(processor, settings.max_image_tokens, role)  # text and images to tokens
        self.stop_tokens = loading.clear_generation_defaults(self.hf, self.prompter.tokenizer)
        self.banned = loading.banned_tokens(self.hf, self.prompter.tokenizer)  # [V], true for image placeholders
        # support/training/ sets these for LoRA, where the reference is the policy with its adapters off.
        self.adapters: Any = None
        self.mode: Callable[[], AbstractContextManager] = nullcontext

        # The one place where the path is chosen, for training too. The engine must first equal the plain path.
        plain = PlainPath(self.hf, settings.micro_batch_tokens)
        self.engine = start_engine(self, plain) if settings.sampler == "fast" else None
        self.hf_path: PlainPath | AnyFamilyPath = plain  # Hugging Face's own layers, which run if there is no engine
        if not self.engine:
            loading.use_flash_attn_if_usable(self.hf)
            if settings.sampler == "fast":
                self.hf_path = start_any_family(self, plain) or plain
        self.path = self.engine or self.hf_path

    def predict(self, prompts: Sequence[Prefix], tokens: Tensor, mask: Tensor, temperature: float) -> Prediction:
        """Teacher forcing on the captions that `mask` picks out of `tokens`. Both are [B, G, T]."""
        with self.mode():
            outputs = self.path.forward(caption_forks(prompts, tokens, mask))  # on the plain path, [N, V] logits
        caption_mask = mask[mask.any(-1)]  # [C, T]

        def by_caption(function: Callable[..., Tensor]) -> Tensor:
            values = self.path.on_logits(function, outputs, self.banned, temperature, tokens[mask])  # [N]
            return values.new_zeros(caption_mask.shape).masked_scatter(caption_mask, values)  # [C, T]

        return Prediction(by_caption(token_logprobs), lambda: by_caption(token_entropy))

    def micro_batches(self, prompts: Sequence[Prefix], mask: Tensor) -> Iterator[Tensor]:
        """Splits a [B, G, T] mask into masks of whole captions, each few enough for one pass."""
        prompt_lengths = [len(prompt) for prompt in prompts]
        caption_lengths = mask.sum(-1).tolist()
        for captions in self.path.split_into_passes(prompt_lengths, caption_lengths):
            chosen = torch.zeros(mask.shape[:2], dtype=torch.bool)  # [B, G]
            for image, member in captions:
                chosen[image, member] = True
            yield mask & chosen[..., None].to(mask.device)

    @torch.no_grad()
    @if_out_of_memory("lower --micro_batch_tokens")
    def label_logits(self, forks: Sequence[Fork], labels: Sequence[str]) -> Tensor:
        """[branches, labels]: the logit of each label, such as "A", as the next token after each branch."""
        if not forks:
            return torch.zeros(0, len(labels))
        spellings = torch.tensor(self.prompter.label_tokens(labels), device=self.device)  # [labels, 2]: "A" and " A"
        with self.mode():
            logits = self.path.next_token_logits(forks, spellings)  # [branches, labels, 2]
        return logits.amax(-1).float().cpu()


def caption_forks(prompts: Sequence[Prefix], tokens: Tensor, mask: Tensor) -> list[Fork]:
    """The model's input. This is the shift by one: the prompt predicts a caption's first token, each token predicts
    the next, and so the last is not fed in."""
    forks = []
    for prompt, captions, lengths in zip(prompts, tokens.cpu(), mask.sum(-1).tolist()):
        branches = [caption[: length - 1].tolist() for caption, length in zip(captions, lengths) if length > 0]
        if branches:
            forks.append(Fork(prompt, branches))
    return forks


class PlainPath:
    """Plain Hugging Face: every branch is a whole sequence, with its own copy of the prefix."""

    def __init__(self, hf: "PreTrainedModel", token_budget: int) -> None:
        self.hf = hf
        self.token_budget = token_budget

    def forward(self, forks: Sequence[Fork]) -> Tensor:
        """[N, V]: for each branch in turn, the logits after its prefix and then after each of its tokens."""
        logits = []
        for fork in forks:
            inputs = padded_batch([fork], self.hf, side="right")
            positions = 1 + max(len(branch) for branch in fork.branches)  # the prefix's other tokens need no logits
            output = self.hf(**inputs, logits_to_keep=positions, use_cache=False)
            for row, branch in zip(output.logits[:, -positions:], fork.branches):
                logits.append(row[: 1 + len(branch)])  # without the padding
        return torch.cat(logits)

    def on_logits(
        self, function: Callable[..., Tensor], logits: Tensor, banned: Tensor, temperature: float, tokens: Tensor
    ) -> Tensor:
        """Only a call. It is a method because the engine does it in chunks, and never holds all the logits."""
        return function(logits, banned, temperature, tokens)

    def split_into_passes(self, prefix_lengths: list[int], branch_lengths: list[list[int]]) -> list[batching.Pass]:
        most_positions = MOST_LOGITS // self.hf.config.get_text_config().vocab_size
        return batching.pack_sequences(prefix_lengths, branch_lengths, self.token_budget, most_positions)

    def next_token_logits(self, forks: Sequence[Fork], candidates: Tensor) -> Tensor:
        """[branches, *candidates.shape]: the logits of those tokens after each branch."""

        def one_batch(batch: list[Fork]) -> Tensor:
            _, logits = generate(self.hf, batch, max_new_tokens=1, output_logits=True)
            return logits[0][:, candidates]

        return torch.stack(map_by_length(one_batch, forks, self.token_budget))

    def generate(self, forks: Sequence[Fork], **options: object) -> None:
        generate(self.hf, forks, **options)


def generate(hf: "PreTrainedModel", forks: Sequence[Fork], **options: object) -> tuple[Tensor, Sequence[Tensor]]:
    """Hugging Face's batched `generate`, greedy unless told otherwise: each branch's new tokens, and their logits."""
    is_decoder = not hf.config.is_encoder_decoder
    inputs = padded_batch(forks, hf, side="left" if is_decoder else "right")
    output = hf.generate(**inputs, **options, use_cache=True, return_dict_in_generate=True)
    given = inputs["input_ids"].shape[1] if is_decoder else 1  # the prompt, or T5's start token
    return output.sequences[:, given:], output.logits
