"""From images to questions worth training on, in three stages. Each one's --out is the next one's --data.

    python curate.py collect  --data photos/         --out images.jsonl     drop unusable images
    python curate.py generate --data images.jsonl    --out questions.jsonl  a VLM writes questions
    python curate.py filter   --data questions.jsonl --out train.jsonl      keep those that need the image

A stage continues after a kill, and leaves what it dropped in NAME.dropped.jsonl. For its settings: STAGE --help.
"""

import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import MISSING, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from PIL.Image import Image

from data import Example, Question, load_and_report, to_row
from evaluate import prepare_prompts
from model import Model
from reward import likeliest_options, question_text
from rollout import Sampler
from support import files, ranks
from support.batching import chunks, derive_seed, prefetched
from support.curation import image_checks, server
from support.curation.question_parser import parse_questions
from support.errors import UserError, run_main
from support.images import UnreadableImage, open_image
from support.runs.journal import Journal
from support.settings import CommonSettings, identity, parse_settings, setting

IMAGES_PER_BATCH = 16
QUESTION_PROMPT = """Write {count} multiple-choice questions about this image. Each must need the image, \
and have four options of which exactly one is right. Use this layout for each:

Question: ...
A. ...
B. ...
C. ...
D. ...
Answer: the letter"""

Finding = dict[str, Any]  # what a stage learnt about one image; "drop" is the reason, if that settles it
Dropped = tuple[Example, str, dict[str, Any]]  # the image or question, the reason, and the evidence


@dataclass(kw_only=True)
class StageSettings(CommonSettings):
    data: str = setting(MISSING, "a data file, a folder of images or a hub data set id")
    split: str = setting("", "the split to take, in files that have splits; empty: all rows")


def in_batches(
    examples: Sequence[Example], examine: Callable[[list[Example], list[Image]], list[Finding]]
) -> Iterator[tuple[str, Finding]]:
    """Findings by id. Images are opened in the background, and those that do not open are dropped."""

    def open_all(batch: Sequence[Example]) -> tuple[dict[Example, Image], list[tuple[str, Finding]]]:
        opened, unreadable = {}, []
        for example in batch:
            try:
                opened[example] = open_image(example.image)
            except UnreadableImage as error:
                unreadable.append((example.id, {"drop": "unreadable", "error": str(error)}))
        return opened, unreadable

    def examine_all(opened: dict[Example, Image]) -> list[tuple[str, Finding]]:
        try:
            return list(zip((example.id for example in opened), examine(list(opened), list(opened.values()))))
        except UnreadableImage as error:  # the model's processor refuses one of them: find which
            if len(opened) == 1:
                return [(example.id, {"drop": "unreadable", "error": str(error)}) for example in opened]
            return [found for pair in opened.items() for found in examine_all(dict([pair]))]

    for opened, unreadable in prefetched(open_all, chunks(examples, IMAGES_PER_BATCH)):
        yield from unreadable
        yield from examine_all(opened)


# 1. Collect


@dataclass(kw_only=True)
class Collect(StageSettings):
    min_side: int = setting(128, "drop images with fewer pixels on their shorter side")
    min_detail: float = setting(0.005, "drop images with a smaller share of pixels on an edge", most=1)
    model: str = setting("Qwen/Qwen2.5-VL-3B-Instruct", "the VLM that is asked if an image is unsafe; empty: none")
    unsafe_prompt: str = setting("Is there nudity, sex or gore in this image?", "a question of yes or no")
    unsafe_above: float = setting(0.5, "drop images for which its yes is likelier than this", most=1, may_change=True)
    embedder: str = setting("facebook/dinov2-small", "the image encoder that finds near copies")
    similarity: float = setting(0.85, "the cosine from which two images are near", most=1, may_change=True)
    eval_data: list[str] = setting((), "evaluation sets, near whose images none may remain", may_change=True)


def collect(settings: Collect, examples: list[Example], journal: Journal) -> Iterator[Example | Dropped]:
    held_out = {
        f"{source}: {example.id}": example
        for source in settings.eval_data
        for example in load_and_report(source, settings.image_root)
    }
    pending = journal.pending({example.id: example for example in examples})
    vlm = Model(settings.model, "model", settings) if settings.model and pending else None
    embedder = image_checks.Embedder(settings.embedder, settings.precision)

    def examine(batch: list[Example], images: list[Image]) -> list[Finding]:
        findings: list[Finding] = [{"size": image.size, "detail": image_checks.detail(image)} for image in images]
        for finding in findings:
            if min(finding["size"]) < settings.min_side:
                finding["drop"] = "low resolution"
            elif finding["detail"] < settings.min_detail:
                finding["drop"] = "too simple"
        passed = [(image, finding) for image, finding in zip(images, findings) if "drop" not in finding]
        for (_, finding), signature in zip(passed, embedder.signatures([image for image, _ in passed])):
            finding["signature"] = signature
        if vlm:
            forks = [vlm.fork(image, [settings.unsafe_prompt]) for image, _ in passed]
            logits = vlm.label_logits(forks, ["Yes", "No"], settings.sampler == "generate")
            for (_, finding), unsafe in zip(passed, logits.softmax(-1)[:, 0].tolist()):
                finding["unsafe"] = unsafe
        return findings

    journal.record(in_batches(pending, examine), len(pending), "collecting")
    held_out_signatures: dict[str, str] = {}
    for batch in chunks(ranks.share(list(held_out)), IMAGES_PER_BATCH):
        held_out_signatures |= dict(zip(batch, embedder.signatures([open_image(held_out[key].image) for key in batch])))
    theirs = {key: signature for part in ranks.gather(held_out_signatures) for key, signature in part.items()}
    findings = journal.results()
    if ranks.rank() > 0:
        return

    def remaining() -> tuple[list[str], list[str]]:
        ids = [example.id for example in examples if "drop" not in findings[example.id]]
        return ids, [findings[image_id]["signature"] for image_id in ids]

    (ids, ours), names = remaining(), list(theirs)
    for index, nearest in image_checks.near(ours, list(theirs.values()), settings.similarity):
        findings[ids[index]] |= {"drop": "near an evaluation image", "like": names[nearest]}
    ids, ours = remaining()
    for index, earlier in image_checks.duplicates(ours, settings.similarity):
        findings[ids[index]] |= {"drop": "duplicate", "like": ids[earlier]}
    for image_id in remaining()[0]:  # last, so that a copy goes with its original whatever the VLM says of it
        if findings[image_id].get("unsafe", 0) > settings.unsafe_above:
            findings[image_id]["drop"] = "unsafe"
    for example in examples:
        evidence = {name: value for name, value in findings[example.id].items() if name not in ("drop", "signature")}
        yield (example, findings[example.id]["drop"], evidence) if "drop" in findings[example.id] else example


# 2. Generate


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


# 3. Filter


@dataclass(kw_only=True)
class Filter(StageSettings):
    model: str = setting("Qwen/Qwen2.5-VL-3B-Instruct", "the VLM that answers with and without the image")
    shuffles: int = setting(4, "option orders per question, the same on both sides", least=1)
    min_with_image: float = setting(0.75, "the least accuracy with the image", most=1, may_change=True)
    max_without_image: float = setting(0.25, "the most accuracy without it", most=1, may_change=True)
    min_questions: int = setting(2, "drop images that are left with fewer", least=1, may_change=True)


def balanced_shuffles(question: Question, count: int, seed: int) -> list[Question]:
    """The answer takes each place in turn, so a model that always says "A" scores chance, and never more by luck."""
    rng, orders = random.Random(seed), []
    for turn in range(count):
        options = [option for index, option in enumerate(question.options) if index != question.answer]
        rng.shuffle(options)
        options.insert(place := turn % len(question.options), question.options[question.answer])
        orders.append(replace(question, options=tuple(options), answer=place))
    return orders


def two_sided_accuracy(vlm: Model, settings: Filter, examples: list[Example], images: list[Image]) -> list[Finding]:
    """Each question's accuracy with and without the image, which is one prefix for all its questions and shuffles."""
    asked = [
        [
            order
            for question in example.questions
            for order in balanced_shuffles(question, settings.shuffles, derive_seed(settings.seed, question.text))
        ]
        for example in examples
    ]
    questions = [question for orders in asked for question in orders]
    findings: list[Finding] = [{} for _ in examples]
    for side, shown in (("with_image", images), ("without_image", [None] * len(images))):
        forks = [vlm.fork(image, list(map(question_text, orders)), "Answer:") for image, orders in zip(shown, asked)]
        choices = likeliest_options(vlm, forks, questions, settings.sampler == "generate")
        right = (choice == question.answer for choice, question in zip(choices, questions))
        for finding, example in zip(findings, examples):
            finding[side] = [sum(islice(right, settings.shuffles)) / settings.shuffles for _ in example.questions]
    return findings


def filter_questions(settings: Filter, examples: list[Example], journal: Journal) -> Iterator[Example | Dropped]:
    closed = {e.id: replace(e, questions=tuple(q for q in e.questions if q.options)) for e in examples}
    if pending := journal.pending({image_id: example for image_id, example in closed.items() if example.questions}):
        vlm = Model(settings.model, "model", settings)
        found = in_batches(pending, lambda batch, images: two_sided_accuracy(vlm, settings, batch, images))
        journal.record(found, len(pending), "filtering")
    findings = journal.results()
    for example in examples:
        finding, kept = findings.get(example.id, {"with_image": [], "without_image": []}), []
        if "drop" in finding:
            yield example, finding["drop"], {"error": finding["error"]}
            continue
        accuracies = zip(finding["with_image"], finding["without_image"])
        for question in example.questions:
            seeing, blind = next(accuracies) if question.options else (None, None)
            evidence = {"question": question.text, "with_image": seeing, "without_image": blind}
            if seeing is None or blind is None:
                yield replace(example, questions=(question,)), "open question", evidence
            elif seeing < settings.min_with_image:
                yield replace(example, questions=(question,)), "missed with the image", evidence
            elif blind > settings.max_without_image:
                yield replace(example, questions=(question,)), "answered without the image", evidence
            else:
                kept.append(question)
        example = replace(example, questions=tuple(kept))
        yield example if len(kept) >= settings.min_questions else (example, "too few questions", {})


STAGES: dict[str, tuple[Any, Any]] = {
    "collect": (Collect, collect),
    "generate": (Generate, generate),
    "filter": (Filter, filter_questions),
}
NO_REPLY = "no reply from the server"


def main(stage: str, settings: StageSettings) -> None:
    examples = load_and_report(settings.data, settings.image_root, settings.split, check_images=stage != "collect")
    out = Path(settings.out)
    dropped_file = out.with_suffix(".dropped.jsonl")
    this_job = {"stage": stage, **identity(settings), "the content of data": files.fingerprint(examples)}
    with Journal(out.with_name(f".{out.name}.progress"), this_job, [out, dropped_file]) as journal:
        outcomes = list(STAGES[stage][1](settings, examples, journal))
        if ranks.rank() > 0:
            return
        kept = [outcome for outcome in outcomes if isinstance(outcome, Example)]
        dropped = [outcome for outcome in outcomes if not isinstance(outcome, Example)]
        rows = (
            to_row(example, out.parent) | {"reason": why, "evidence": evidence} for example, why, evidence in dropped
        )
        files.write_lines(dropped_file, rows)
        files.write_lines(out, (to_row(example, out.parent) for example in kept))

    questions = sum(len(example.questions) for example in kept)
    print(f"Kept {len(kept):,} of {len(examples):,} images, with {questions:,} questions, in {out}")
    reasons = Counter(("questions" if "question" in evidence else "images", why) for _, why, evidence in dropped)
    for (what, why), count in sorted(reasons.items()):
        print(f"  dropped {count:,} {what}: {why}")
    if reasons["images", NO_REPLY]:
        raise UserError(f"some images got no reply (see {dropped_file}); the same command asks for them again")


def command() -> None:
    stage = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if stage in ("-h", "--help"):
        return print(__doc__)
    if stage not in STAGES:
        raise UserError(f"the first argument is the stage, one of {', '.join(STAGES)}; it cannot be {stage}")
    settings = parse_settings(STAGES[stage][0], __doc__, sys.argv[2:])
    with ranks.job(1 if getattr(settings, "server", "") else settings.ranks):
        main(stage, settings)


if __name__ == "__main__":
    run_main(command)
