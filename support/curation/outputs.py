"""Writes a stage's output files, but never over the user's edits to them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from support import files
from support.errors import UserError
from support.files import digest


def write_outputs(outputs: Mapping[Path, Iterable[Any]], progress: Path) -> None:
    """`progress` is the stage's own folder, which keeps the digest of each file that it has ever written."""
    changed = []
    for path, rows in outputs.items():
        draft = progress / f"next-{path.name}"
        files.write_lines(draft, rows)
        if needs_writing(path, digest(draft), files.read_lines(record_of(path, progress))):
            changed.append((draft, path))
        else:
            draft.unlink()

    for draft, path in changed:
        record = record_of(path, progress)
        if path.exists() and not record.exists() and digest(path) != digest(draft):
            before = path.replace(path.with_suffix(f".before{path.suffix}"))  # no digest tells whether it was edited
            print(f"The earlier {path} is now {before}")
        files.append_lines(record, [digest(draft)])
        draft.replace(path)


def needs_writing(path: Path, new_digest: str, written: list[str]) -> bool:
    edited = written and path.exists() and digest(path) not in written
    if not edited:
        return True
    if new_digest != written[-1]:
        raise UserError(f"{path} has been edited, and there are new results: move it away, and run this again")
    print(f"{path} has been edited, and stays as it is: this run found nothing new")
    return False


def record_of(path: Path, progress: Path) -> Path:
    return progress / f"written-{path.name}"
