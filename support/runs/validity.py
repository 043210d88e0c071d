"""The one rule for saved work: it is valid while everything that it was made from is the same.

A job as a whole is made from its settings, models and reward files: that is its identity, and a change is refused by
name. The work on one image is also made from that image, which a stamp records.
"""

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from data import Example
from support import files, loading, ranks
from support.errors import UserError
from support.images import ImageSource
from support.settings import CommonSettings

Identity = dict[str, Any]
NOT_IN_VERSION_1 = {"temperature": 0, "hold_out": 0, "eval_scorer": ""}  # with the value that it behaved as
MODEL_FILES = ("*.safetensors", "*.bin", "*config.json", "tokenizer.json", "chat_template.*")


# A job


def identity(settings: CommonSettings, models: Mapping[str, str]) -> Identity:
    """`models` are those that the job will load, by the setting that names each. Every rank calls this."""
    fixed = [item.name for item in dataclasses.fields(settings) if not item.metadata["may_change"]]
    found = {name: getattr(settings, name) for name in fixed}

    def contents() -> Identity:
        digests: dict[str, str] = {}
        for role, name in models.items():
            if name not in digests:  # the judge is often the policy
                digests[name] = model_digest(name, role)
        return {f"the content of {role}": digests[name] for role, name in models.items()}

    return found | ranks.on_first(contents)


def model_digest(name: str, role: str) -> str:
    if not os.path.isdir(name):
        with loading.reading_model(name, role):
            snapshot = Path(transformers.utils.cached_file(name, "config.json")).parent
        return f"hub commit {snapshot.name[:12]}"
    paths: set[Path] = set()
    for pattern in MODEL_FILES:
        paths.update(Path(name).glob(pattern))
    return files_digest(sorted(paths))


def files_digest(paths: Sequence[Path]) -> str:
    with ThreadPoolExecutor() as threads:
        digests = "".join(threads.map(files.digest, paths))
    return f"digest {hashlib.sha256(digests.encode()).hexdigest()[:12]}"


def data_digest(examples: Sequence[Example]) -> str:
    """Of the ids, questions and captions."""
    digest = hashlib.sha256()
    for example in examples:
        questions = [(question.text, question.options, question.answer) for question in example.questions]
        digest.update(repr((example.id, questions, example.captions)).encode())
    return f"{len(examples)} images with digest {digest.hexdigest()[:12]}"


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """What an earlier release did not record counts as unchanged, but for a setting that it did not have."""
    before = {**NOT_IN_VERSION_1, **before}
    found = []
    for name, value in now.items():
        if before.get(name, value) != value:
            found.append(f"{name} was {json.dumps(before[name])} and is now {json.dumps(value)}")
    return found


def require_none(changed: Sequence[str], out: object, accept: bool) -> None:
    if changed and not accept:
        raise UserError(
            f"{out} holds another run: {'; '.join(changed)}. Restore that, or choose another --out. "
            "--accept_changes goes on from the saved work all the same"
        )
    for change in changed:
        ranks.say(f"Accepted: {change}.")


# An image


class Stamp(NamedTuple):
    status: str  # the file's size, dates and inode, which are quick to check
    digest: str  # of its bytes, which decide; empty if there is no such file


def stamp(image: ImageSource, earlier: Sequence[str] = ()) -> Stamp:
    """The bytes are read only if the file is no longer as the `earlier` stamp saw it."""
    if not isinstance(image, str):
        return Stamp("", image.digest)
    try:
        file = os.stat(image)
        status = f"{file.st_size} {file.st_mtime_ns} {file.st_ctime_ns} {file.st_ino}"
        if status in earlier[:1]:
            return Stamp(*earlier)
        return Stamp(status, files.digest(Path(image)))
    except OSError:
        return Stamp("", "")
