"""The images that a run has read: a stamp of each, so that a resume notices a change, and those that did not open."""

import sys
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from data import Example
from support import files, ranks
from support.errors import UserError
from support.forks import Batch
from support.runs import validity

FEW_UNREADABLE = 20
MOST_UNREADABLE_SHARE = 0.1


class UsedImages:
    """An image that the run has not yet used, or could not open, may change freely."""

    def __init__(self, out: Path, train: Sequence[Example], held_out: Sequence[Example]) -> None:
        self.path = out / ".images.jsonl"
        self.examples = {"train_data": train, "eval_data": held_out}
        self.stamps: dict[tuple[str, str], validity.Stamp] = {}  # by setting and id, on the first rank
        self.opened: set[str] = set()
        self.unreadable: set[str] = set()

    def changes(self) -> list[str]:
        """Compares the saved stamps with the images as they are now."""
        saved = {(source, image_id): stamp for source, image_id, stamp in files.read_lines(self.path)}
        found = []
        for source, examples in self.examples.items():
            changed = []
            for example in examples:
                key = source, example.id
                if key in saved:
                    self.stamps[key] = validity.stamp(example.image, saved[key])
                    if self.stamps[key].digest != saved[key][1]:
                        changed.append(example.id)
            if changed:
                found.append(
                    f"{len(changed):,} images of {source} have changed since it used them, such as {changed[0]}"
                )
        return found

    def rewrite(self) -> None:
        files.write_lines(self.path, [(*key, stamp) for key, stamp in self.stamps.items()])

    def add_batch(self, batch: Batch) -> None:
        """Every rank calls this. It stops a run whose data is largely unreadable."""
        first_seen = [example for example in batch.examples if example.id not in self.opened]
        stamps = {example.id: validity.stamp(example.image) for example in first_seen}
        causes = {example.id: cause for example, cause in batch.unreadable}
        for their_stamps, their_causes in ranks.gather((stamps, causes)):
            if ranks.rank() == 0:
                self.add("train_data", their_stamps)
                for image_id in sorted(their_causes.keys() - self.unreadable):
                    tqdm.write(f"Skipped: {their_causes[image_id]}", sys.stderr)
            self.opened.update(their_stamps)
            self.unreadable.update(their_causes)

        bad = len(self.unreadable)
        read = len(self.opened) + len(self.unreadable - self.opened)
        few = min(FEW_UNREADABLE, len(self.examples["train_data"]) // 2)
        if bad > max(few, MOST_UNREADABLE_SHARE * read):
            raise UserError(
                f"{bad:,} of the {read:,} images read from train_data were unreadable, so the run has stopped. "
                "Mend those files, or remove their rows and add --accept_changes"
            )

    def add_held_out(self, ids: set[str]) -> None:
        stamps = {}
        for example in self.examples["eval_data"]:
            if example.id in ids and ("eval_data", example.id) not in self.stamps:
                stamps[example.id] = validity.stamp(example.image)
        self.add("eval_data", stamps)

    def add(self, source: str, stamps: dict[str, validity.Stamp]) -> None:
        for image_id, stamp in stamps.items():
            if (source, image_id) not in self.stamps:
                self.stamps[source, image_id] = stamp
                files.append_lines(self.path, [(source, image_id, stamp)])
