"""A run's folder, read back for the report."""

import base64
import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from data import Example
from support import files
from support.errors import UserError
from support.images import UnreadableImage, open_image

Row = dict[str, Any]
THUMBNAILS = ".thumbnails.jsonl"  # so that a report needs nothing but the run's folder


@dataclass
class RunLogs:
    folder: Path
    settings: Row
    manifest: Row  # run.json
    metrics: list[Row]
    evaluations: list[Row]
    samples: list[Row]
    thumbnails: dict[tuple[str, str], str]  # base64 JPEG, by split and id

    def before_and_after(self) -> dict[str, tuple[Row, Row]]:
        """The first and the latest caption of each held-out sample, by id."""
        pairs: dict[str, tuple[Row, Row]] = {}
        for sample in self.samples:
            if sample["split"] == "held_out":
                first, _ = pairs.get(sample["id"], (sample, sample))
                pairs[sample["id"]] = first, sample
        return pairs


def read(folder: Path) -> RunLogs:
    if not (folder / "run.json").is_file() or not (folder / "config.yaml").is_file():
        raise UserError(f"{folder} is not the --out of a training run")
    try:
        return RunLogs(
            folder=folder,
            settings=yaml.safe_load((folder / "config.yaml").read_bytes()),
            manifest=files.read_json(folder / "run.json"),
            metrics=files.read_lines(folder / "metrics.jsonl"),
            evaluations=files.read_lines(folder / "eval.jsonl"),
            samples=files.read_lines(folder / "samples.jsonl"),
            thumbnails=read_thumbnails(folder),
        )
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"{folder} has a damaged log or config.yaml: {error}") from error


def read_thumbnails(folder: Path) -> dict[tuple[str, str], str]:
    return {(split, image_id): jpeg for split, image_id, jpeg in files.read_lines(folder / THUMBNAILS)}


def add_thumbnails(folder: Path, examples: Mapping[str, Sequence[Example]]) -> None:
    """For the samples that have none yet. `examples` are by split."""
    thumbnails = read_thumbnails(folder)
    sampled = {(sample["split"], sample["id"]) for sample in files.read_lines(folder / "samples.jsonl")}
    missing = sampled - thumbnails.keys()
    for split in examples if missing else ():
        for example in examples[split]:
            if (split, example.id) in missing:
                with suppress(UnreadableImage):
                    thumbnails[split, example.id] = thumbnail(example)
    files.write_lines(folder / THUMBNAILS, [(*key, jpeg) for key, jpeg in thumbnails.items() if key in sampled])


def thumbnail(example: Example) -> str:
    image = open_image(example.image)
    image.thumbnail((256, 256))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=85)
    return base64.b64encode(jpeg.getvalue()).decode()
