"""Writes that a crash cannot tear, and the lock that keeps two jobs out of one output."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

from support.errors import UserError


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


def write_text(path: Path, parts: Iterable[str]) -> None:
    with draft_of(path).open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(parts)
    sync(draft_of(path))
    draft_of(path).replace(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, [json.dumps(value, indent=1, ensure_ascii=False), "\n"])


def write_json_array(path: Path, rows: Iterable[Any]) -> None:
    """Row by row, so that they need not fit in memory."""
    lines = (("," if index else "") + json_line(row) for index, row in enumerate(rows))
    write_text(path, chain("[", lines, "]\n"))


def read_json(path: Path) -> Any:
    """{} if there is no such file."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from error


def json_line(row: Any) -> str:
    return json.dumps(row, ensure_ascii=False) + "\n"


def write_lines(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, map(json_line, rows))


def append_lines(path: Path, rows: Iterable[Any]) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write("".join(map(json_line, rows)))


def read_lines(path: Path) -> list[Any]:
    """The rows of one of our own logs. A last line that a kill cut short is left out."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        return [json.loads(line) for line in file if line.endswith(b"\n")]


def remove_folder(path: Path) -> None:
    """Renames first, so that a half-deleted folder never passes for a whole one."""
    discarded = path.with_name(".discarded")
    shutil.rmtree(discarded, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(discarded))


def publish_folder(draft: Path, path: Path) -> None:
    for entry in [*draft.rglob("*"), draft]:
        sync(entry)
    remove_folder(path)
    draft.rename(path)
    sync(path.parent)


def lock(folder: Path) -> IO[str]:
    """Held until the returned file is closed, or the process ends in any way."""
    folder.mkdir(parents=True, exist_ok=True)
    file = (folder / ".lock").open("w")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise UserError(f"{folder} is in use by a job that is still running; choose another --out") from None
    return file


@contextmanager
def closing_on_error(resources: ExitStack) -> Iterator[None]:
    """For a constructor that takes a lock: nobody else can release it if the constructor fails."""
    try:
        yield
    except BaseException:
        resources.close()
        raise


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
