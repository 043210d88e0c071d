"""What the stages share: their settings, the journal of their findings, and their two output files."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from PIL.Image import Image

from data import Example, load_and_report, to_row
from support import files, ranks
from support.batching import chunks, prefetched
from support.errors import UserError
from support.images import UnreadableImage, open_image
from support.runs.journal import Journal
from support.settings import CommonSettings, identity, setting

IMAGES_PER_BATCH = 16
NO_REPLY = "no reply from the server"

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


def run_stage(stage: str, work: Callable[..., Iterator[Example | Dropped]], settings: StageSettings) -> None:
    examples = load_and_report(settings.data, settings.image_root, settings.split, check_images=stage != "collect")
    out = Path(settings.out)
    dropped_file = out.with_suffix(".dropped.jsonl")
    this_job = {"stage": stage, **identity(settings), "the content of data": files.fingerprint(examples)}
    with Journal(out.with_name(f".{out.name}.progress"), this_job, [out, dropped_file]) as journal:
        outcomes = list(work(settings, examples, journal))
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
