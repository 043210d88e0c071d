"""A VLM behind an OpenAI-compatible server, such as vLLM's."""

import base64
import io
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, TypeVar

from PIL.Image import Image

from support.errors import UserError, import_extra

Item = TypeVar("Item")
Result = TypeVar("Result")
RETRIES = 4
PIXELS_PER_TOKEN = 28 * 28  # as in Qwen2.5-VL


class NoReply(UserError):
    """This image failed; others may not."""


class Server:
    def __init__(self, url: str, model: str, timeout: float, max_image_tokens: int, **options: Any) -> None:
        self.openai = import_extra("openai", "--server")
        self.key = os.environ.get("OPENAI_API_KEY") or "no-key-is-set"
        # The client backs off and retries on 429, 5xx and time-outs.
        self.client = self.openai.OpenAI(base_url=url, api_key=self.key, timeout=timeout, max_retries=RETRIES)
        self.options, self.max_pixels = {"model": model, **options}, max_image_tokens * PIXELS_PER_TOKEN

    def reply(self, image: Image, prompt: str, seed: int) -> str:
        scale = min(1.0, (self.max_pixels / (image.width * image.height)) ** 0.5)
        size = max(1, int(image.width * scale)), max(1, int(image.height * scale))
        image.resize(size).save(data := io.BytesIO(), "JPEG", quality=95)
        url = f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": prompt}]
        for attempt in range(RETRIES):
            try:
                response = self.client.chat.completions.create(
                    messages=[{"role": "user", "content": content}], seed=(seed + attempt) % 2**31, **self.options
                )
            except (self.openai.OpenAIError, ValueError) as error:
                cause = self.without_key(f"{type(error).__name__}: {getattr(error, 'body', None) or error}")
                if getattr(error, "status_code", 0) in (401, 403, 404):
                    raise UserError(f"setting server: it refuses the key, the path or the model: {cause}") from None
                raise NoReply(cause) from None
            choices = getattr(response, "choices", None)
            if choices and choices[0].message and (text := (choices[0].message.content or "").strip()):
                return self.without_key(text)
        raise NoReply(f"{RETRIES} replies in a row were empty")

    def without_key(self, text: str) -> str:
        """Servers echo the key in their errors. A short one is a placeholder, and may be an ordinary word."""
        return text.replace(self.key, "[API key]") if len(self.key) >= 8 else text


def concurrently(work: Callable[[Item], Result], items: Sequence[Item], at_once: int) -> Iterator[Result]:
    """Results as they finish, so that one slow request holds up no other."""
    waiting = iter(items)
    running: set[Future[Result]] = set()
    with ThreadPoolExecutor(at_once) as pool:
        while running := running | {pool.submit(work, item) for item in islice(waiting, at_once - len(running))}:
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in finished)
