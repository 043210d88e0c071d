"""What the stages share: their settings, the journal of their findings, and how a stage is run."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from PIL.Image import Image

from data import Example, load_and_report, to_row
from model import Model
from support import preflight, ranks
from support.batching import chunks, prefetched
from support.curation.outputs import write_outputs
from support.errors import UserError
from support.images import UnreadableImage, open_image
from support.runs import validity
from support.runs.journal import Finding, Journal
from support.settings import CommonSettings, setting

IMAGES_PER_BATCH = 16

# In a finding, "drop" is the reason to drop the image, where that is settled.
Examine = Callable[[list[Example], list[Image]], list[Finding]]


@dataclass(kw_only=True)
class StageSettings(CommonSettings):
    data: str = setting(MISSING, "a data file, a folder of images or a hub data set id", section="This stage")
    split: str = setting("", "the split to take, in files that have splits; empty: all rows")

    def models(self) -> dict[str, str]:
        """Those that the stage runs on this machine, by the setting that names each."""
        return {}


class Dropped(NamedTuple):
    """An image, or one of its questions if the evidence names a "question"."""

    example: Example
    reason: str
    evidence: dict[str, Any]


class Tally(NamedTuple):
    kept: int  # images
    dropped: Counter[tuple[str, str]]  # by "images" or "questions", and the reason
    dropped_file: Path


Outcome = Example | Dropped
Work = Callable[[Any, list[Example], Journal], Iterator[Outcome]]  # a stage, which takes its own settings first


def run_stage(stage: str, work: Work, settings: StageSettings) -> Tally | None:
    """Runs `work` on every rank. The first one writes the outputs, and returns their tally."""
    out = Path(settings.out)
    if out.is_dir():
        raise UserError(f"setting out is the folder {out}, but must name a file, such as {out / stage}.jsonl")
    dropped_file = out.with_suffix(".dropped.jsonl")
    progress = out.with_name(f".{out.name}.progress")

    must_exist = stage != "collect"  # which drops a missing image itself
    examples = load_and_report(settings.data, settings.image_root, settings.split, must_exist, settings.fields)
    this_job = {"stage": stage} | validity.identity(settings, settings.models())

    def version_1() -> validity.Identity:
        return {"the content of data": validity.data_digest(examples)}

    with Journal(progress, this_job, [out, dropped_file], version_1, settings.accept_changes) as journal:
        outcomes = list(work(settings, examples, journal))
        if ranks.rank() > 0:
            return None
        kept = [outcome for outcome in outcomes if isinstance(outcome, Example)]
        dropped = [outcome for outcome in outcomes if isinstance(outcome, Dropped)]
        kept_rows = (to_row(example, out.parent) for example in kept)
        dropped_rows = (dropped_row(drop, out.parent) for drop in dropped)
        write_outputs({dropped_file: dropped_rows, out: kept_rows}, progress)

    questions = sum(len(example.questions) for example in kept)
    print(f"Kept {len(kept):,} of {len(examples):,} images, with {questions:,} questions, in {out}")
    tally = Tally(len(kept), Counter(), dropped_file)
    for drop in dropped:
        what = "questions" if "question" in drop.evidence else "images"
        tally.dropped[what, drop.reason] += 1
    for (what, reason), count in sorted(tally.dropped.items()):
        print(f"  dropped {count:,} {what}: {reason}")
    return tally


def load_vlm(name: str, settings: StageSettings, rows: int = 0, new_tokens: int = 0) -> Model:
    """Every rank calls this, with work or without: they check the model together."""
    preflight.check_inference(settings, {"model": name}, rows, new_tokens)
    vlm = Model(name, "model", settings)
    preflight.say_what_is_on(vlm)
    return vlm


def dropped_row(drop: Dropped, folder: Path) -> dict[str, Any]:
    row = to_row(drop.example, folder)
    return row | {"reason": drop.reason, "evidence": drop.evidence}


def by_id(examples: Sequence[Example]) -> dict[str, Example]:
    return {example.id: example for example in examples}


def unreadable(cause: object) -> Finding:
    return {"drop": "unreadable", "error": str(cause)}


def in_batches(examples: Sequence[Example], examine: Examine) -> Iterator[tuple[str, Finding]]:
    """Each example's id and finding. The next batch of images is opened while this one is examined."""
    batches = chunks(examples, IMAGES_PER_BATCH)
    for opened, images, failures in prefetched(open_batch, batches):
        yield from failures.items()
        if opened:
            yield from examine_batch(opened, images, examine)


def open_batch(batch: Sequence[Example]) -> tuple[list[Example], list[Image], dict[str, Finding]]:
    opened, images, failures = [], [], {}
    for example in batch:
        try:
            images.append(open_image(example.image))
            opened.append(example)
        except UnreadableImage as error:
            failures[example.id] = unreadable(error)
    return opened, images, failures


def examine_batch(batch: list[Example], images: list[Image], examine: Examine) -> Iterator[tuple[str, Finding]]:
    try:
        findings = examine(batch, images)
    except UnreadableImage as error:  # the model's processor refuses one of them: find which
        if len(batch) > 1:
            for example, image in zip(batch, images):
                yield from examine_batch([example], [image], examine)
            return
        findings = [unreadable(error)]
    for example, finding in zip(batch, findings):
        yield example.id, finding
