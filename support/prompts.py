"""Chat prompts as tokens. Whatever a user or a model wrote stays text."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from PIL.Image import Image
from torch import Tensor

from support import loading
from support.errors import UserError
from support.images import UnreadableImage


class Prompter:
    def __init__(self, processor: Any, max_image_tokens: int) -> None:
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.has_vision = hasattr(processor, "image_processor")
        self.max_image_tokens = loading.cap_image_tokens(processor, max_image_tokens) if self.has_vision else None
        controls = (token.strip() for token in self.tokenizer.get_added_vocab() if len(token.strip()) > 1)
        self.control_token = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self.reply_space = "" if self.render("Hello")[-1].isspace() else " "  # SmolVLM's prompt ends "Assistant:"

    def as_text(self, text: str) -> str:
        """Breaks the spelling of each control token, as in `< image>`. That works for any tokenizer and processor."""
        while self.control_token.search(text):  # one token's spelling may hold another's
            text = self.control_token.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)
        return text

    def render(self, text: str, with_image: bool = False, reply: str = "") -> str:
        """One user turn and the start of the model's reply."""
        prompt = self.as_text(text)
        if self.processor.chat_template:
            parts = [{"type": "image"}] * with_image + [{"type": "text", "text": prompt}]
            turn = {"role": "user", "content": parts if self.has_vision else prompt}
            prompt = self.processor.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
        return prompt + self.reply_space + self.as_text(reply) if reply else prompt

    def encode(self, rendered: list[str]) -> list[list[int]]:
        # A chat template has written its special tokens already.
        return self.tokenizer(rendered, add_special_tokens=not self.processor.chat_template)["input_ids"]

    def encode_reply(self, text: str) -> list[int]:
        return self.tokenizer.encode(self.reply_space + self.as_text(text.strip()), add_special_tokens=False)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True).strip()

    def with_image(self, rendered: str, image: Image) -> dict[str, Tensor]:
        """The processor's tensors for a batch of one."""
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
        return dict(inputs)

    def split(self, rendered: list[str]) -> tuple[list[int], list[list[int]]]:
        """The tokens that all the prompts start with, and the rest of each, which is never empty.

        Whole prompts are tokenized first, because tokens can merge across any boundary in the text.
        """
        prompts = self.encode(rendered)
        columns = zip(*(prompt[:-1] for prompt in prompts))
        common = [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, columns)]
        return common, [prompt[len(common) :] for prompt in prompts]

    def label_tokens(self, labels: Sequence[str]) -> list[list[int]]:
        """Per label, its token without and with a space before it: "A" and " A" are different tokens."""
        encode = self.tokenizer.encode
        tokens = [[encode(space + label, add_special_tokens=False)[-1] for space in ("", " ")] for label in labels]
        if len({pair[0] for pair in tokens}) < len(labels):
            raise UserError(f"the tokenizer of {self.tokenizer.name_or_path} has no token for each of {labels}")
        return tokens
