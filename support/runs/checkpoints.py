"""Checkpoints and `final/`: folders that appear whole or not at all, and hold only safetensors, JSON and templates.

Data order and seeds are functions of the step, so weights, optimizer state and a step number are the whole state.
torch.distributed.checkpoint is not used, because its index is a pickle.
"""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from model import Model
from support import files, lora, ranks
from support.errors import UserError
from support.optimizer import Optimizer

FORMAT_VERSION = 1
MANIFEST = "caprl.json"
TRAINED_WITH = ("instruction", "max_new_tokens", "max_image_tokens")  # saved, so that evaluation can use the same


def read_manifest(path: Path, newest_version: int = FORMAT_VERSION) -> dict[str, Any]:
    manifest = files.read_json(path)
    if manifest.get("format_version", 0) > newest_version:
        raise UserError(f"{path} has format version {manifest['format_version']}; it needs a newer nano-caprl")
    return manifest


def step_of(folder: Path) -> int:
    return read_manifest(folder / MANIFEST).get("step", 0)


def trained_with(policy: Path) -> dict[str, Any]:
    """The instruction and limits that one of our own policies was trained with."""
    manifest = read_manifest(policy / MANIFEST)
    return {name: manifest[name] for name in TRAINED_WITH if name in manifest}


def listed(out: Path) -> list[Path]:
    """Oldest first."""
    return sorted((folder for folder in out.glob("checkpoints/step-*") if step_of(folder)), key=step_of)


def save(folder: Path, policy: Model, optimizers: Mapping[str, Optimizer], manifest: Mapping[str, Any]) -> None:
    """Every rank calls this. The policy lies at the top of `folder`, where from_pretrained looks."""
    draft = folder.with_name(".draft")

    def begin() -> None:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)

    def write() -> None:
        for name, optimizer in optimizers.items():
            optimizer.save(draft / name)
        if ranks.rank() == 0:
            if policy.adapters:
                lora.save_merged(policy.hf, draft)
            else:
                policy.hf.save_pretrained(draft)
            policy.prompter.processor.save_pretrained(draft)
            files.write_json(draft / MANIFEST, {"format_version": FORMAT_VERSION, **manifest})

    try:
        ranks.on_first(begin)
        ranks.together(lambda: as_os_error(write))
        ranks.on_first(lambda: files.publish_folder(draft, folder))
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise UserError(
            f"cannot save {folder}: {error}. Earlier checkpoints are intact, and the same command continues from them"
        ) from error


def as_os_error(write: Callable[[], None]) -> None:
    try:
        write()
    except Exception as error:
        if "os error" in str(error):  # how safetensors and tokenizers, which are in Rust, report a full disk
            raise OSError(str(error)) from error
        raise


def load(folder: Path, optimizers: Mapping[str, Optimizer]) -> None:
    """The master weights overwrite the policy's. Frozen weights and the KL reference stay as first loaded."""
    for name, optimizer in optimizers.items():
        try:
            optimizer.load(folder / name)
        except SafetensorError as error:
            raise UserError(f"{folder} is damaged ({error}); remove it to continue from the one before") from error
        optimizer.share_weights()
