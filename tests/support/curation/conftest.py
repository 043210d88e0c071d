import pytest
from helpers import read_rows

import curate


@pytest.fixture
def stage(monkeypatch, tmp_path):
    """Runs a stage's command, and gives the rows that it kept and those that it dropped."""

    def run(name, data, *arguments):
        out = tmp_path / "curated" / f"{name}.jsonl"
        flags = ["--ranks=1", f"--data={data}", f"--out={out}", *map(str, arguments)]
        monkeypatch.setattr("sys.argv", ["curate.py", name, *flags])
        curate.command()
        return read_rows(out), read_rows(out.with_suffix(".dropped.jsonl"))

    return run
