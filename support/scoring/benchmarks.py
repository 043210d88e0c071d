"""Evaluation's files: benchmarks by name, and the captions and scores that go in and come out."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from support import files
from support.errors import UserError
from support.readers.formats import read_captions
from support.runs import checkpoints

Row = dict[str, Any]
Named = Mapping[str, Sequence[Any]]  # examples by benchmark name
OUTPUTS = ("results.json", "scores.jsonl", "captions.jsonl", "coco_results.json", "unreadable.jsonl")


def by_name(sources: Sequence[str]) -> dict[str, str]:
    """A benchmark is called by its file's name, or by its whole path where two files share a name."""
    stems = Counter(Path(source).stem for source in set(sources))
    return {Path(source).stem if stems[Path(source).stem] == 1 else source: source for source in sources}


def full_id(named: Named, name: str, image_id: str) -> str:
    return f"{name}/{image_id}" if len(named) > 1 else image_id


def open_metric(name: str) -> str:
    return "anls" if re.search("(info|infographics?|doc)[-_]?vqa", name.lower()) else "relaxed"


def trained_with(policy: str) -> Row:
    """The instruction and limits that one of our own policies was trained with."""
    manifest = checkpoints.read_manifest(Path(policy) / checkpoints.MANIFEST) if policy else {}
    return {name: manifest[name] for name in checkpoints.TRAINED_WITH if name in manifest}


def fingerprints(settings: Any, named: Named) -> Row:
    """What lies behind the paths in the settings, so that saved captions are not taken for a retrained policy's."""
    weights = sorted(Path(settings.policy).glob("*.safetensors")) if settings.policy else []
    return {
        "the content of data": [files.fingerprint(examples) for examples in named.values()],
        "the date of the policy's weights": [path.stat().st_mtime for path in weights],
        "the content of captions": settings.captions
        and hashlib.sha256(Path(settings.captions).read_bytes()).hexdigest(),
    }


def given_captions(path: str, named: Named) -> dict[str, Row]:
    """The file's captions by full id. It may name an image by `benchmark/id`, or by its id if that is unambiguous."""
    captions, found = read_captions(path), {}
    images_with_id = defaultdict(set)
    for example in (example for examples in named.values() for example in examples):
        images_with_id[example.id].add(example.image)
    for name, examples in named.items():
        for example in examples:
            key = f"{name}/{example.id}" if f"{name}/{example.id}" in captions else example.id
            if key == example.id and key in captions and len(images_with_id[key]) > 1:
                raise UserError(f"{path}: the id {key!r} is in several benchmarks; write it as '{name}/{key}'")
            if key in captions:
                found[full_id(named, name, example.id)] = {"caption": captions[key]}
    if not found:
        theirs, ours = next(iter(captions), None), next(iter(images_with_id))
        raise UserError(
            f"{path} has a caption for none of the images: its ids are like {theirs!r}, the data's {ours!r}"
        )
    return found


def write_captions(out: Path, captions: Mapping[str, Row]) -> None:
    written = [record for record in captions.values() if "caption" in record]
    files.write_lines(out / "captions.jsonl", written)
    files.write_lines(out / "unreadable.jsonl", [record for record in captions.values() if "error" in record])
    as_coco = [{"image_id": coco_id(record["id"]), "caption": record["caption"]} for record in written]
    files.write_json(out / "coco_results.json", as_coco)


def coco_id(image_id: str) -> int | str:
    return int(image_id) if re.fullmatch("0|[1-9][0-9]*", image_id) else image_id


def reasons_not_scored(examples: Sequence[Any], captions: Mapping[str, Row], has_scorer: bool) -> Iterator[str]:
    for example in examples:
        if "caption" not in captions[example.id]:
            yield "unreadable images" if "error" in captions[example.id] else "images without a caption"
        elif has_scorer and not example.questions:
            yield "images without a question"


def read_scores(folder: str) -> dict[str, list[Row]]:
    rows = files.read_lines(Path(folder) / "scores.jsonl")
    if not any(row.get("answers") for row in rows):
        raise UserError(f"setting compare: {folder} is not the --out of an evaluation with a scorer")
    by_benchmark = defaultdict(list)
    for row in rows:
        by_benchmark[row["benchmark"]].append(row)
    return by_benchmark
