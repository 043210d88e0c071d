"""Long jobs over many images: spread over the ranks, with progress, and continued after a kill.

Each rank appends a line per finished image to a file of its own, so any number of ranks can take the job up again.
"""

import hashlib
import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from data import Example
from support import files, ranks
from support.errors import UserError
from support.lazy import LazyMapping
from support.runs import validity
from support.runs.checkpoints import read_manifest

FORMAT_VERSION = 2  # version 1 had no stamps
Finding = dict[str, Any]  # what the job learnt about one image; "error" in it marks a failure


class Entry(NamedTuple):
    id: str
    finding: Finding
    stamp: Sequence[str] = ()  # of the image
    questions: str = ""  # their digest, in a job that reads them


class Journal(ExitStack):
    def __init__(
        self,
        folder: Path,
        identity: validity.Identity,
        outputs: Sequence[Path],
        version_1: Callable[[], validity.Identity],
        accept_changes: bool = False,
    ) -> None:
        """`outputs` are the files that the job will write. They are refused if they exist and are not this job's.

        `version_1` gives what that format recorded in place of stamps. Its entries are taken over if that still holds.
        """
        super().__init__()
        self.folder = folder
        self.accept_changes = accept_changes
        self.examples: Mapping[str, Example] = {}
        self.reads_questions = False
        with files.closing_on_error(self):
            ranks.on_first(lambda: self.claim(identity, outputs, version_1))

    def claim(
        self, identity: validity.Identity, outputs: Sequence[Path], version_1: Callable[[], validity.Identity]
    ) -> None:
        self.enter_context(files.lock(self.folder))
        before = read_manifest(self.folder / "job.json", FORMAT_VERSION)
        taken = [path for path in outputs if path.exists()]
        if taken and not before:
            raise UserError(f"{taken[0]} exists and was not written by this job; choose another --out")
        has_work = any(path.stat().st_size for path in self.paths())
        if before and (has_work or taken):
            now = identity | version_1() if before["format_version"] == 1 else identity
            changed = validity.changes(before["identity"], now)
            validity.require_none(changed, outputs[0], self.accept_changes)
        files.write_json(self.folder / "job.json", {"format_version": FORMAT_VERSION, "identity": identity})

    def pending(
        self,
        examples: Mapping[str, Example],
        redo: Callable[[Finding], bool] = lambda finding: False,
        reads_questions: bool = False,
    ) -> list[Example]:
        """Every rank's work: the images that are new, have changed, failed last time, or that `redo` asks for."""
        self.examples = examples
        self.reads_questions = reads_questions

        done: set[str] = set()

        def valid_entries() -> Iterator[Entry]:
            for entry in self.entries().values():
                if entry.id not in examples:  # it may come back
                    yield entry
                    continue
                now = self.entry(entry.id, entry.finding, entry.stamp)
                if not entry.stamp or (now.stamp[1], now.questions) == (entry.stamp[1], entry.questions):
                    yield now
                    if "error" not in entry.finding and not redo(entry.finding):
                        done.add(entry.id)

        def not_done() -> list[bool]:
            files.write_lines(self.folder / "earlier.jsonl", valid_entries())  # it is read before the ranks' own files
            for path in self.folder.glob("rank-*.jsonl"):
                path.unlink()
            return [key not in done for key in examples]

        left = list(compress(examples.values(), ranks.on_first(not_done)))
        if len(left) < len(examples):
            ranks.say(f"Resuming: {len(examples) - len(left):,} of {len(examples):,} images are already done.")
        return left

    def entry(self, key: str, finding: Finding, earlier_stamp: Sequence[str] = ()) -> Entry:
        example = self.examples[key]
        questions = ""
        if self.reads_questions:
            questions = hashlib.sha256(repr(example.questions).encode()).hexdigest()[:16]
        return Entry(key, finding, validity.stamp(example.image, earlier_stamp), questions)

    def record(self, findings: Iterable[tuple[str, Finding]], count: int, label: str) -> None:
        path = self.folder / f"rank-{ranks.rank()}.jsonl"
        quiet = ranks.rank() > 0 or count == 0
        for key, finding in tqdm(findings, label, count, unit="image", disable=quiet, smoothing=0):
            files.append_lines(path, [self.entry(key, finding)])

    def results(self) -> Mapping[str, Finding]:
        """Every rank's findings so far on the examples of `pending`. They stay on disk. Waits for every rank."""
        ranks.barrier()
        entries = self.entries(only=self.examples)
        ranks.barrier()  # no rank may add one while another still looks
        return LazyMapping(entries.known_keys, lambda key: entries[key].finding)

    def paths(self) -> list[Path]:
        return [*self.folder.glob("earlier.jsonl"), *sorted(self.folder.glob("rank-*.jsonl"))]

    def entries(self, only: Container[str] | None = None) -> LazyMapping[Entry]:
        """The newest for each id."""
        readers = [self.enter_context(path.open("rb")) for path in self.paths()]
        places: dict[str, int] = {}  # the offset and the file in one number, which takes a third of a pair's memory
        for number, reader in enumerate(readers):
            offset = 0
            for line in reader:
                key = json.loads(line)[0] if line.endswith(b"\n") else None  # a kill may have torn the last line
                if key is not None and (only is None or key in only):
                    places[key] = offset * len(readers) + number
                offset += len(line)

        def fetch(key: str) -> Entry:
            offset, number = divmod(places[key], len(readers))
            readers[number].seek(offset)
            return Entry(*json.loads(readers[number].readline()))

        return LazyMapping(places, fetch)
