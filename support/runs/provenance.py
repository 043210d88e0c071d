"""The code and the libraries that a run was made with."""

import platform
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
LIBRARIES = ("nano-caprl", "torch", "transformers", "peft", "flash-attn", "pillow", "numpy")


def provenance() -> dict[str, Any]:
    """An installed package has no commit, and gives its version instead."""
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        for found in metadata.distributions(name=name):
            versions.setdefault(name, found.version)
    commit = git("rev-parse", "HEAD") if (ROOT / ".git").exists() and shutil.which("git") else ""
    tree_changed = bool(git("status", "--porcelain", "--", "*.py", "configs")) if commit else None
    return {"commit": commit or None, "tree_changed": tree_changed, "versions": versions}


def git(*arguments: str) -> str:
    finished = subprocess.run(["git", "--no-optional-locks", *arguments], cwd=ROOT, capture_output=True, text=True)
    return finished.stdout.strip() if finished.returncode == 0 else ""
