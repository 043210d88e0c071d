"""Stage 2: a VLM writes multiple-choice questions about each image."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

from data import Example, Question
from rollout import Sampler
from support import ranks
from support.batching import derive_seed
from support.curation import reasoning
from support.curation.question_parser import CUT_OFF, parse_questions
from support.curation.server import NoReply, Reply, Server, concurrently
from support.curation.stage import Dropped, Outcome, StageSettings, by_id, load_vlm, unreadable
from support.errors import UserError
from support.forks import prompt_batches
from support.images import UnreadableImage, open_image
from support.runs.journal import Finding, Journal
from support.settings import setting

NO_REPLY = "no reply from the server"
REPLIES_PER_BATCH = 64
OUTAGE = 32  # this many new failures in a row mean that the server is down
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
    temperature: float = setting(0.7, "the sampling temperature", least=0.01)
    max_new_tokens: int = setting(1024, "tokens in the longest reply", least=1, may_change=True)

    def models(self) -> dict[str, str]:
        return {} if self.server else {"model": self.model}

    def check(self) -> None:
        if self.server and self.reply_start:
            raise UserError("setting reply_start works only with a local model, not with server")


def generate(settings: Generate, examples: list[Example], journal: Journal) -> Iterator[Outcome]:
    prompt = settings.prompt.replace("{count}", str(settings.questions))
    pending = journal.pending(by_id(examples), redo=partial(needs_asking_again, settings))
    tried_before = set(journal.results())
    mine = ranks.share(pending)
    if pending:
        if settings.server:
            written = served_replies(settings, mine, prompt, tried_before)
        else:
            written = local_replies(settings, mine, prompt)
        journal.record(written, len(mine), "generating")

    findings = journal.results()
    thinks_first = opens_reasoning_itself(findings)
    not_asked = {"drop": NO_REPLY, "error": f"not asked, after {OUTAGE} images in a row got no reply"}
    for example in examples:
        finding = findings.get(example.id, not_asked)
        example = replace(example, questions=(), labelled_by=settings.model)
        if "drop" in finding:
            yield Dropped(example, finding["drop"], {"error": finding["error"]})
        else:
            yield from sort_questions(example, finding, thinks_first)


def needs_asking_again(settings: Generate, finding: Finding) -> bool:
    return "cut_off" in finding and finding["max_new_tokens"] < settings.max_new_tokens


def opens_reasoning_itself(findings: Mapping[str, Finding]) -> bool:
    """Whether the replies show that the chat template starts them inside the reasoning tags."""
    replies = []
    for finding in findings.values():
        replies += finding.get("replies", [])
    return any(reasoning.began_in_reasoning(reply) for reply in replies)


def sort_questions(example: Example, finding: Finding, thinks_first: bool) -> Iterator[Outcome]:
    """Each question that is dropped, and then the example with the others."""
    kept: dict[tuple[str, frozenset[str]], Question] = {}
    for number, reply in enumerate(finding["replies"]):
        cut_off = number in finding.get("cut_off", [])
        if cut_off and thinks_first and not reasoning.began_in_reasoning(reply):
            continue  # it never came to its closing tag
        for written in parse_questions(reply, cut_off):
            key = (written.text.casefold(), frozenset(written.options))
            if written.fault or key in kept:
                evidence = {"question": written.text, "reply": reply}
                yield Dropped(example, written.fault or "repeated question", evidence)
            else:
                kept[key] = Question(written.text, written.options, written.answer)

    if kept:
        yield replace(example, questions=tuple(kept.values()))
    elif len(finding.get("cut_off", [])) == len(finding["replies"]):
        error = f"every reply was cut off by max_new_tokens, which was {finding['max_new_tokens']}"
        yield Dropped(example, CUT_OFF, {"error": error, "replies": finding["replies"]})
    else:
        yield Dropped(example, "no usable question", {"replies": finding["replies"]})


def as_finding(replies: list[Reply], settings: Generate) -> Finding:
    finding: Finding = {"replies": [reply.text for reply in replies]}
    cut_off = [number for number, reply in enumerate(replies) if reply.cut_off]
    if cut_off:
        finding["cut_off"] = cut_off
        finding["max_new_tokens"] = settings.max_new_tokens
    return finding


def local_replies(settings: Generate, examples: Sequence[Example], prompt: str) -> Iterator[tuple[str, Finding]]:
    vlm = load_vlm(settings.model, settings, REPLIES_PER_BATCH, settings.max_new_tokens)
    sampler = Sampler(vlm, settings.max_new_tokens, settings.temperature)
    tokenizer = vlm.prompter.tokenizer

    images_per_batch = max(1, REPLIES_PER_BATCH // settings.replies)
    for batch in prompt_batches(examples, images_per_batch, vlm.prompter, prompt, settings.reply_start):
        for example, cause in batch.unreadable:
            yield example.id, unreadable(cause)
        seeds = [derive_seed(settings.seed, example.id) for example in batch.examples]
        rollout = sampler.sample(batch.prompts, settings.replies, seeds)
        for row, example in enumerate(batch.examples):
            replies = []
            for tokens, mask, caption in zip(rollout.tokens[row], rollout.mask[row], rollout.captions[row]):
                # Decoded again, because a caption has lost the space that joins it to the given start.
                text = settings.reply_start + tokenizer.decode(tokens[mask], skip_special_tokens=True)
                replies.append(Reply(text, cut_off=not caption.finished))
            yield example.id, as_finding(replies, settings)


def served_replies(
    settings: Generate, examples: Sequence[Example], prompt: str, tried_before: set[str]
) -> Iterator[tuple[str, Finding]]:
    """Stops asking in an outage. Images that always fail must not look like one, or they would block the rest."""
    server = Server(
        settings.server,
        settings.model,
        settings.timeout,
        settings.max_image_tokens,
        settings.temperature,
        settings.max_new_tokens,
    )

    def ask(example: Example) -> tuple[str, Finding]:
        seeds = [derive_seed(settings.seed, example.id, number) for number in range(settings.replies)]
        try:
            image = open_image(example.image)
            replies = [server.reply(image, prompt, seed) for seed in seeds]
        except UnreadableImage as error:
            return example.id, unreadable(error)
        except NoReply as error:
            return example.id, {"drop": NO_REPLY, "error": str(error)}
        return example.id, as_finding(replies, settings)

    # New images first, and shuffled, since those that a server refuses may lie together in one folder.
    queue = sorted(examples, key=lambda example: (example.id in tried_before, derive_seed(example.id)))
    in_a_row = 0
    until_outage = takewhile(lambda _: in_a_row < OUTAGE, queue)
    for image_id, finding in concurrently(ask, until_outage, settings.requests):
        if "replies" in finding:
            in_a_row = 0
        elif finding["drop"] == NO_REPLY and image_id not in tried_before:
            in_a_row += 1
        yield image_id, finding
    if server.left_out:
        print(f"The server refuses {', '.join(server.left_out)}, so the requests did without")
