"""Stage 1: drop the images that are unusable, repeated, or held out for evaluation."""

from collections.abc import Iterator
from dataclasses import dataclass

from PIL.Image import Image

from data import Example, load_and_report
from model import Model
from support import ranks
from support.batching import chunks
from support.curation import image_checks
from support.curation.stage import IMAGES_PER_BATCH, Dropped, Finding, StageSettings, in_batches
from support.images import open_image
from support.runs.journal import Journal
from support.settings import setting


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
