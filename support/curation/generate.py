"""Stage 2: a VLM writes multiple-choice questions about each image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from data import Example, Question
from evaluate import prepare_prompts
from model import Model
from rollout import Sampler
from support.batching import chunks, derive_seed, prefetched
from support.curation import server
from support.curation.question_parser import parse_questions
from support.curation.stage import NO_REPLY, Dropped, Finding, StageSettings
from support.errors import UserError
from support.images import UnreadableImage, open_image
from support.runs.journal import Journal
from support.settings import setting

QUESTION_PROMPT = """Write {count} multiple-choice questions about this image. Each must need the image, \
and have four options of which exactly one is right. Use this layout for each:

Question: ...
A. ...
B. ...
C. ...
D. ...
Answer: the letter"""


@dataclass(kw_only=True)
class Generate(StageSettings):
    model: str = setting("Qwen/Qwen2.5-VL-7B-Instruct", "the VLM that writes: a hub id, a folder, or its served name")
    server: str = setting("", "an OpenAI-compatible URL, ending in /v1; the key is OPENAI_API_KEY", may_change=True)
    requests: int = setting(16, "requests to the server at once", least=1, may_change=True)
    timeout: float = setting(300.0, "seconds to wait for the server", least=0.01, may_change=True)
    prompt: str = setting(QUESTION_PROMPT, "what the VLM is asked")
    questions: int = setting(5, "questions asked for in one reply: the prompt's {count}", least=1)
    replies: int = setting(1, "replies per image", least=1)
    reply_start: str = setting("", "starts a local model's reply for it, which a small one needs")
    temperature: float = setting(0.7, "of sampling", least=0.01)
    max_new_tokens: int = setting(1024, "the longest reply", least=1)

    def __post_init__(self) -> None:
        if self.server and self.reply_start:
            raise UserError("setting reply_start works only with a local model, not with server")


def local_replies(settings: Generate, examples: Sequence[Example], prompt: str) -> Iterator[tuple[str, Finding]]:
    vlm = Model(settings.model, "model", settings)
    sampler = Sampler(vlm, settings.max_new_tokens, settings.temperature, settings.sampler, settings.sampling_tokens)
    batches = chunks(examples, max(1, 64 // settings.replies))
    for ready, unreadable in prefetched(
        lambda batch: prepare_prompts(vlm, batch, prompt, settings.reply_start), batches
    ):
        yield from ((example.id, {"drop": "unreadable", "error": cause}) for example, cause in unreadable)
        seeds = [derive_seed(settings.seed, example.id) for example, _ in ready]
        rollout = sampler.sample([prefix for _, prefix in ready], settings.replies, seeds)
        for (example, _), tokens, mask in zip(ready, rollout.tokens, rollout.mask):
            # Decoded again, because a caption has lost the space that joins it to the given start.
            texts = vlm.prompter.tokenizer.batch_decode([t[m] for t, m in zip(tokens, mask)], skip_special_tokens=True)
            yield example.id, {"replies": [settings.reply_start + text for text in texts]}


def served_replies(
    settings: Generate, examples: Sequence[Example], prompt: str, failures: dict[str, str]
) -> Iterator[tuple[str, Finding]]:
    """An image that gets no reply goes into `failures` and not into the journal, so the next run asks again."""
    options = {"temperature": settings.temperature, "max_tokens": settings.max_new_tokens}
    vlm = server.Server(settings.server, settings.model, settings.timeout, settings.max_image_tokens, **options)

    def ask(example: Example) -> tuple[str, Finding]:
        seeds = [derive_seed(settings.seed, example.id, reply) for reply in range(settings.replies)]
        try:
            return example.id, {"replies": [vlm.reply(open_image(example.image), prompt, seed) for seed in seeds]}
        except UnreadableImage as error:
            return example.id, {"drop": "unreadable", "error": str(error)}
        except server.NoReply as error:
            return example.id, {"failed": str(error)}

    in_a_row = 0
    for image_id, finding in server.concurrently(ask, examples, settings.requests):
        in_a_row = in_a_row + 1 if "failed" in finding else 0
        if in_a_row >= 32:
            raise UserError(f"setting server: {in_a_row} images in a row got no reply: {finding['failed']}")
        if "failed" in finding:
            failures[image_id] = finding["failed"]
        else:
            yield image_id, finding


def generate(settings: Generate, examples: list[Example], journal: Journal) -> Iterator[Example | Dropped]:
    prompt = settings.prompt.replace("{count}", str(settings.questions))
    failures: dict[str, str] = {}
    if pending := journal.pending({example.id: example for example in examples}):
        served = settings.server and served_replies(settings, pending, prompt, failures)
        journal.record(served or local_replies(settings, pending, prompt), len(pending), "generating")
    findings = journal.results()
    for example in examples:
        finding = findings.get(example.id, {"drop": NO_REPLY, "error": failures.get(example.id)})
        example = replace(example, questions=(), labelled_by=settings.model)
        if "drop" in finding:
            yield example, finding["drop"], {"error": finding["error"]}
            continue
        kept: dict[tuple[str, frozenset[str]], Question] = {}
        for reply in finding["replies"]:
            for written in parse_questions(reply):
                key = written.text.casefold(), frozenset(written.options)
                if written.fault or key in kept:
                    yield example, written.fault or "repeated question", {"question": written.text, "reply": reply}
                else:
                    kept[key] = Question(written.text, written.options, written.answer)
        yield replace(example, questions=tuple(kept.values())) if kept else (example, "no usable question", finding)
