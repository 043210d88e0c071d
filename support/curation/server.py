"""A VLM behind an OpenAI-compatible server, such as vLLM's."""

import base64
import io
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from itertools import combinations
from typing import NamedTuple, TypeVar

from PIL.Image import Image

from support.errors import UserError, import_extra

Item = TypeVar("Item")
Result = TypeVar("Result")
RETRIES = 4
PIXELS_PER_TOKEN = 28 * 28  # as in Qwen2.5-VL
# A request can do without these. Without max_tokens, the limit goes under its newer name, max_completion_tokens.
OPTIONAL = ("chat_template_kwargs", "seed", "max_tokens", "temperature")


class Reply(NamedTuple):
    text: str
    cut_off: bool  # by max_new_tokens


class NoReply(UserError):
    """This image failed; others may not."""


class BadRequest(NoReply):
    """The server refuses something in the request: the image, or a parameter."""


class Server:
    def __init__(
        self, url: str, model: str, timeout: float, max_image_tokens: int, temperature: float, max_new_tokens: int
    ) -> None:
        self.openai = import_extra("openai", "--server")
        self.key = os.environ.get("OPENAI_API_KEY") or "no-key-is-set"
        # The client backs off and retries on 429, 5xx and time-outs.
        self.client = self.openai.OpenAI(base_url=url, api_key=self.key, timeout=timeout, max_retries=RETRIES)
        self.model = model
        self.max_pixels = max_image_tokens * PIXELS_PER_TOKEN
        self.temperature = temperature
        self.max_new_tokens = max_new_tokens
        self.left_out: tuple[str, ...] | None = None  # the parameters that it refuses; None until it has answered

    def reply(self, image: Image, prompt: str, seed: int) -> Reply:
        content = [
            {"type": "image_url", "image_url": {"url": data_url(image, self.max_pixels)}},
            {"type": "text", "text": prompt},
        ]
        messages = [{"role": "user", "content": content}]
        for attempt in range(RETRIES):
            reply = read_reply(self.negotiate(messages, seed + attempt))
            if reply.text or reply.cut_off:
                return reply
        raise NoReply(f"{RETRIES} replies in a row were empty")

    def negotiate(self, messages: list[dict], seed: int) -> str:
        """Servers refuse different parameters, in different words. So find the fewest to leave out by trying."""
        if self.left_out is not None:
            return self.request(messages, seed, self.left_out)
        causes = []
        for count in range(len(OPTIONAL) + 1):
            for left_out in combinations(OPTIONAL, count):
                try:
                    response = self.request(messages, seed, left_out)
                except BadRequest as error:
                    causes.append(str(error))
                    continue
                self.left_out = left_out
                return response
        raise NoReply("; ".join(dict.fromkeys(causes)))

    def request(self, messages: list[dict], seed: int, left_out: tuple[str, ...]) -> str:
        parameters = {
            "chat_template_kwargs": {"enable_thinking": False},
            "seed": seed % 2**31,
            "max_tokens": self.max_new_tokens,
            "temperature": self.temperature,
        }
        for name in left_out:
            del parameters[name]
        if "max_tokens" in left_out:
            parameters["max_completion_tokens"] = self.max_new_tokens

        completions = self.client.chat.completions.with_raw_response
        try:
            body = completions.create(model=self.model, messages=messages, extra_body=parameters).text
        except self.openai.OpenAIError as error:
            words = getattr(error, "body", None) or error
            cause = self.without_key(f"{type(error).__name__}: {words}")
            status = getattr(error, "status_code", None)
            if status in (401, 403, 404):
                raise UserError(f"setting server: it refuses the key, the path or the model: {cause}") from None
            if status in (400, 422):
                raise BadRequest(cause) from None
            raise NoReply(cause) from None
        return self.without_key(body)

    def without_key(self, text: str) -> str:
        """Servers echo the key in their errors. A short one is a placeholder, and may be an ordinary word."""
        if len(self.key) < 8:
            return text
        return text.replace(self.key, "[API key]")


def read_reply(body: str) -> Reply:
    """The reply in a response. Where there is none, the server's own words are the cause."""
    try:
        choice = json.loads(body)["choices"][0]
        message = choice["message"]
        finish_reason = choice.get("finish_reason")
        text = text_of(message.get("content") or "")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise NoReply(f"the response holds no reply: {body[:500]}") from None
    if message.get("refusal") or finish_reason in ("content_filter", "abort", "error"):
        words = message.get("refusal") or text
        raise NoReply(f"the server stopped the reply ({finish_reason}): {words}")
    return Reply(text, cut_off=finish_reason == "length")


def text_of(content: str | list[dict[str, str]]) -> str:
    if isinstance(content, list):  # of parts, some of which may be reasoning
        content = "".join(part["text"] for part in content if part["type"] == "text")
    return content if content.strip() else ""


def data_url(image: Image, max_pixels: int) -> str:
    scale = min(1.0, math.sqrt(max_pixels / (image.width * image.height)))
    width = max(1, int(image.width * scale))
    height = max(1, int(image.height * scale))
    file = io.BytesIO()
    image.resize((width, height)).save(file, "JPEG", quality=95)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def concurrently(work: Callable[[Item], Result], items: Iterable[Item], at_once: int) -> Iterator[Result]:
    """Results as they finish, so that one slow request holds up no other."""
    running: set[Future[Result]] = set()
    with ThreadPoolExecutor(at_once) as pool:
        for item in items:
            running.add(pool.submit(work, item))
            if len(running) == at_once:
                finished, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in finished)
        yield from (future.result() for future in as_completed(running))
