"""Chat prompts as tokens. Whatever a user or a model wrote stays text."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from PIL.Image import Image

from support.errors import UserError
from support.forks import Fork, Prefix
from support.images import UnreadableImage


class Prompter:
    def __init__(self, processor: Any, max_image_tokens: int, role: str) -> None:
        """`processor` is Hugging Face's processor, or its tokenizer for a model without vision."""
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.has_vision = hasattr(processor, "image_processor")
        self.has_chat_template = bool(processor.chat_template)
        self.max_image_tokens = cap_image_tokens(processor, max_image_tokens) if self.has_vision else None
        controls = [token.strip() for token in self.tokenizer.get_added_vocab()]
        spellings = [re.escape(token) for token in controls if len(token) > 1]
        self.control_token = re.compile("|".join(spellings) or "(?!)")

        greeting = self.render("Hello")
        self.reply_space = "" if greeting[-1].isspace() else " "  # SmolVLM's prompt ends "Assistant:"
        if greeting.rfind("<think>") > greeting.rfind("</think>"):
            raise UserError(
                f"setting {role}: {self.tokenizer.name_or_path} always thinks before it replies, so its reasoning "
                "would be taken for its reply. Use its Instruct version"
            )

    def prefix(self, image: Image, text: str, reply: str = "") -> Prefix:
        """The prompt for one image, up to where the model writes. `reply` starts its reply for it."""
        rendered = self.render(text, with_image=True, reply=reply)
        has_start = bool(self.tokenizer.bos_token) and rendered.startswith(self.tokenizer.bos_token)
        try:
            inputs = self.processor(
                text=[rendered], images=[[image]], add_special_tokens=not has_start, return_tensors="pt"
            )
        except ValueError as error:  # Qwen refuses an aspect ratio beyond 200
            raise UnreadableImage(f"the processor refuses it: {error}") from error
        if self.max_image_tokens:
            tokens = int((inputs["input_ids"] == self.processor.image_token_id).sum())
            if tokens > 2 * self.max_image_tokens:  # a very thin image is rounded up past the cap
                raise UnreadableImage(f"it takes {tokens} tokens, and max_image_tokens is {self.max_image_tokens}")
        return Prefix(dict(inputs))

    def fork(self, image: Image | None, texts: Sequence[str], reply: str = "") -> Fork:
        """Several prompts, as the tokens that they all start with and the rest of each, which is never empty."""
        if image is None:
            return self.text_forks([texts], reply)[0]
        _, branches = split_shared(self.encode([self.render(text, with_image=True, reply=reply) for text in texts]))
        first = self.prefix(image, texts[0], reply)
        return Fork(first.cut_to(len(first) - len(branches[0])), branches)

    def text_forks(self, groups: Sequence[Sequence[str]], reply: str = "") -> list[Fork]:
        """A fork for each group of prompts. The tokenizer gets them all in one call, which it spreads over cores."""
        rendered = [self.render(text, reply=reply) for texts in groups for text in texts]
        prompts = iter(self.encode(rendered) if rendered else [])
        forks = []
        for texts in groups:
            shared, branches = split_shared([next(prompts) for _ in texts])
            ids = torch.tensor([shared], dtype=torch.long)
            forks.append(Fork(Prefix({"input_ids": ids, "attention_mask": torch.ones_like(ids)}), branches))
        return forks

    def render(self, text: str, with_image: bool = False, reply: str = "") -> str:
        """One user turn and the start of the model's reply."""
        prompt = self.as_text(text)
        if self.has_chat_template:
            parts = [{"type": "text", "text": prompt}]
            if with_image:
                parts.insert(0, {"type": "image"})
            turn = {"role": "user", "content": parts if self.has_vision else prompt}
            options = {"add_generation_prompt": True, "tokenize": False}
            if "enable_thinking" in str(self.processor.chat_template):  # Qwen3 and Qwen3.5 think unless told not to
                options["enable_thinking"] = False
            prompt = self.processor.apply_chat_template([turn], **options)
        if reply:
            prompt += self.reply_space + self.as_text(reply)
        return prompt

    def as_text(self, text: str) -> str:
        """Breaks the spelling of each control token, as in `< image>`. That works for any tokenizer and processor."""
        while self.control_token.search(text):  # one token's spelling may hold another's
            text = self.control_token.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)
        return text

    def encode(self, rendered: list[str]) -> list[list[int]]:
        # A chat template has written its special tokens already.
        options = {"add_special_tokens": not self.has_chat_template, "return_attention_mask": False}
        return self.tokenizer(rendered, **options)["input_ids"]

    def encode_reply(self, text: str) -> list[int]:
        return self.tokenizer.encode(self.reply_space + self.as_text(text.strip()), add_special_tokens=False)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True).strip()

    def label_tokens(self, labels: Sequence[str]) -> list[list[int]]:
        """Per label, its token without and with a space before it: "A" and " A" are different tokens."""
        tokens = []
        for label in labels:
            tokens.append([self.tokenizer.encode(text, add_special_tokens=False)[-1] for text in (label, f" {label}")])
        if len({bare for bare, _ in tokens}) < len(labels):
            raise UserError(f"the tokenizer of {self.tokenizer.name_or_path} has no token for each of {labels}")
        return tokens


def split_shared(prompts: list[list[int]]) -> tuple[list[int], list[list[int]]]:
    """Whole prompts are tokenized before they are split, because tokens can merge across any boundary in the text."""
    first, last = min(prompts), max(prompts)  # in sorted order, so all share what these two do
    length, most = 0, min(map(len, prompts)) - 1
    while length < most and first[length] == last[length]:
        length += 1
    return prompts[0][:length], [prompt[length:] for prompt in prompts]


def cap_image_tokens(processor: Any, limit: int) -> int | None:
    """Makes the processor scale images down to `limit` tokens. Returns the most it now gives, if we know its kind."""
    images = processor.image_processor
    size_type = type(getattr(images, "size", {}))
    if hasattr(images, "merge_size"):  # Qwen: one token per square of pixels
        pixels_per_token = (images.patch_size * images.merge_size) ** 2
        most_pixels = min(images.size["longest_edge"], limit * pixels_per_token)
        least_pixels = min(images.size["shortest_edge"], most_pixels // 4)
        images.size = size_type(shortest_edge=least_pixels, longest_edge=most_pixels)
        return limit
    if hasattr(images, "max_image_size") and hasattr(processor, "image_seq_len"):  # Idefics3: n x n tiles and the whole
        tile_pixels = images.max_image_size["longest_edge"]
        tiles = max(limit // processor.image_seq_len - 1, 1)
        tiles_a_side = min(math.isqrt(tiles), images.size["longest_edge"] // tile_pixels)
        images.do_image_splitting = images.do_image_splitting and tiles_a_side > 1
        images.size = size_type(longest_edge=tile_pixels * (tiles_a_side if images.do_image_splitting else 1))
        return max(limit, processor.image_seq_len)
    return None
