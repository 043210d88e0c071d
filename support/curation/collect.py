"""Stage 1: drop the images that are unusable, repeated, or held out for evaluation."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from PIL.Image import Image

from data import Example, load_and_report
from model import Model
from support import ranks
from support.curation import image_checks
from support.curation.copies import Signature, find_copies
from support.curation.stage import Dropped, Outcome, StageSettings, by_id, in_batches, load_vlm
from support.errors import UserError
from support.readers.splits import in_split
from support.runs.journal import Finding, Journal
from support.scoring.claims import yes_probabilities
from support.settings import setting

EVIDENCE = ("size", "detail", "unsafe", "like", "difference", "similarity", "error")


@dataclass(kw_only=True)
class Collect(StageSettings):
    min_side: int = setting(128, "drop images with fewer pixels on their shorter side", may_change=True)
    min_detail: float = setting(0.005, "drop images with a smaller share of pixels on an edge", most=1, may_change=True)
    model: str = setting("Qwen/Qwen2.5-VL-3B-Instruct", "the VLM that is asked if an image is unsafe; empty: none")
    unsafe_prompt: str = setting("Is there nudity, sex or gore in this image?", "the VLM's question; yes means unsafe")
    unsafe_above: float = setting(0.5, "drop images where the VLM's yes is likelier than this", most=1, may_change=True)
    embedder: str = setting("facebook/dinov2-small", "the image encoder that finds the original of a crop")
    similarity: float = setting(0.5, "the embeddings' cosine from which a crop is looked for", most=1, may_change=True)
    eval_data: list[str] = setting((), "evaluation sets: copies of their images are dropped", may_change=True)

    def models(self) -> dict[str, str]:
        return {"embedder": self.embedder} | ({"model": self.model} if self.model else {})


def collect(settings: Collect, examples: list[Example], journal: Journal) -> Iterator[Outcome]:
    held_out = load_held_out(settings)
    inspector = Inspector(settings, set(by_id(held_out)))
    pending = journal.pending(by_id(held_out + examples), redo=inspector.is_incomplete)
    inspector.earlier = journal.results()
    if settings.model and any(example.id not in inspector.held_out for example in pending):
        inspector.vlm = load_vlm(settings.model, settings)
    mine = ranks.share(pending)
    journal.record(in_batches(mine, inspector.examine), len(mine), "collecting")
    on_disk = journal.results()
    if ranks.rank() > 0:
        return
    findings = dict(on_disk)

    for example in held_out:
        if "error" in findings[example.id]:
            raise UserError(f"setting eval_data: {findings[example.id]['error']}")
    reasons = {example.id: flaw(findings[example.id], settings) for example in examples}
    usable = [example for example in examples if not reasons[example.id]]
    for image_id, reason, evidence in copies_among(usable, held_out, findings, settings.similarity):
        reasons[image_id] = reason
        findings[image_id] |= evidence

    for example in examples:
        finding, reason = findings[example.id], reasons[example.id]
        # This comes last, so that a copy goes with its original whatever the VLM says of it.
        if not reason and finding.get("unsafe", 0) > settings.unsafe_above:
            reason = "unsafe"
        evidence = {name: finding[name] for name in EVIDENCE if name in finding}
        yield Dropped(example, reason, evidence) if reason else example


def load_held_out(settings: Collect) -> list[Example]:
    """The images of every evaluation set, under ids that name the set."""
    held_out = []
    for source in dict.fromkeys(settings.eval_data):
        is_data = os.path.realpath(source) == os.path.realpath(settings.data)
        examples = load_and_report(source, settings.image_root, fields=settings.fields)
        if settings.split and is_data:
            examples = [example for example in examples if not in_split(example.split, settings.split)]
            if not examples:
                raise UserError(f"setting eval_data: {source} has no images outside the split {settings.split}")
        for example in examples:
            held_out.append(replace(example, id=f"{source}: {example.id}"))
    return held_out


def flaw(finding: Finding, settings: Collect) -> str:
    """The reason to drop an image that needs no model to see, if there is one."""
    if "error" in finding:
        return "unreadable"
    if finding.get("held_out"):  # even a small evaluation image may have a larger copy in the data
        return ""
    if min(finding["size"]) < settings.min_side:
        return "low resolution"
    if finding["detail"] < settings.min_detail:
        return "too simple"
    return ""


def copies_among(
    examples: list[Example], held_out: list[Example], findings: dict[str, Finding], similarity: float
) -> Iterator[tuple[str, str, Finding]]:
    """The id of each copy, with the reason to drop it and the evidence."""
    ordered = held_out + examples
    signatures = []
    for example in ordered:
        finding = findings[example.id]
        signatures.append(Signature(example.image, finding["sketch"], finding["embedding"]))
    for found in find_copies(signatures, similarity, len(held_out)):
        reason = "near an evaluation image" if found.original < len(held_out) else "duplicate"
        evidence = {
            "like": ordered[found.original].id,
            "difference": round(found.difference, 3),
            "similarity": round(found.similarity, 3),
        }
        yield ordered[found.copy].id, reason, evidence


class Inspector:
    """Makes the findings. A model is loaded only if some image needs it."""

    def __init__(self, settings: Collect, held_out: set[str]) -> None:
        self.settings = settings
        self.held_out = held_out
        self.earlier: Mapping[str, Finding] = {}
        self.vlm: Model | None = None

    @cached_property
    def embedder(self) -> image_checks.Embedder:
        return image_checks.Embedder(self.settings.embedder, self.settings.precision)

    def is_incomplete(self, finding: Finding) -> bool:
        """As when an image was too small for the models to see, and `min_side` is now lower."""
        return "sketch" not in finding and not flaw(finding, self.settings)

    def examine(self, batch: list[Example], images: list[Image]) -> list[Finding]:
        findings, to_embed, to_ask = [], [], []
        for example, image in zip(batch, images):
            finding: Finding = {"size": image.size, "detail": image_checks.detail(image)}
            findings.append(finding)
            if example.id in self.held_out:
                finding["held_out"] = True
            if flaw(finding, self.settings):
                continue
            finding["sketch"] = image_checks.sketch(image)
            to_embed.append((finding, image))

            earlier = self.earlier.get(example.id, {})
            if "unsafe" in earlier:
                finding["unsafe"] = earlier["unsafe"]  # the VLM's verdict is the costly part
            elif self.settings.model and example.id not in self.held_out:
                to_ask.append((finding, image))

        if to_embed:
            self.add_embeddings(to_embed)
        if to_ask:
            self.add_verdicts(to_ask)
        return findings

    def add_embeddings(self, wanted: list[tuple[Finding, Image]]) -> None:
        embeddings = self.embedder.embed([image for _, image in wanted])
        for (finding, _), embedding in zip(wanted, embeddings):
            finding["embedding"] = embedding

    def add_verdicts(self, wanted: list[tuple[Finding, Image]]) -> None:
        assert self.vlm
        forks = [self.vlm.prompter.fork(image, [self.settings.unsafe_prompt]) for _, image in wanted]
        for (finding, _), yes in zip(wanted, yes_probabilities(self.vlm, forks)):
            finding["unsafe"] = yes
