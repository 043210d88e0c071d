"""Long jobs over many items: spread over the ranks, with progress, and continued after a kill.

Each rank appends a line per finished item to a file of its own, so any number of ranks can take the job up again.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from support import files, ranks
from support.runs.checkpoints import FORMAT_VERSION, read_manifest
from support.errors import UserError
from support.settings import require_same

Item = TypeVar("Item")


class Journal(ExitStack):
    def __init__(self, folder: Path, identity: Mapping[str, Any], outputs: Sequence[Path]) -> None:
        """`outputs` are the files that the job will write. They are refused if they exist and are not this job's."""
        super().__init__()
        self.folder, self.identity = folder, identity
        with files.closing_on_error(self):
            self.done = ranks.on_first(lambda: self.claim(outputs))

    def claim(self, outputs: Sequence[Path]) -> set[str]:
        self.enter_context(files.lock(self.folder))
        for path in self.folder.glob("rank-*.jsonl"):
            files.write_lines(path, files.read_lines(path))  # without the line that a kill may have torn
        done, before = set(self.read()), read_manifest(self.folder / "job.json")
        taken = [path for path in outputs if path.exists()]
        if taken and not before:
            raise UserError(f"{taken[0]} exists and was not written by this job; choose another --out")
        if done or taken:
            require_same(before["identity"], self.identity, outputs[0])
        files.write_json(self.folder / "job.json", {"format_version": FORMAT_VERSION, "identity": self.identity})
        return done

    def pending(self, items: Mapping[str, Item], redo: Callable[[Any], bool] | None = None) -> Sequence[Item]:
        """This rank's share of the items that are not yet done, or whose finding `redo` asks to have again."""
        if redo:
            self.done -= {key for key, finding in self.read().items() if redo(finding)}
            ranks.gather(None)  # no rank may add a finding while another still reads
        left = [item for key, item in items.items() if key not in self.done]
        if len(left) < len(items):
            ranks.say(f"Resuming: {len(items) - len(left):,} of {len(items):,} images are already done.")
        return ranks.share(left)

    def record(self, results: Iterable[tuple[str, Any]], count: int, label: str) -> None:
        path = self.folder / f"rank-{ranks.rank()}.jsonl"
        for result in tqdm(results, label, count, unit="image", disable=ranks.rank() > 0 or not count, smoothing=0):
            files.append_lines(path, [result])

    def results(self) -> dict[str, Any]:
        """Waits for every rank."""
        ranks.gather(None)
        return self.read()

    def read(self) -> dict[str, Any]:
        return dict(row for path in sorted(self.folder.glob("rank-*.jsonl")) for row in files.read_lines(path))
