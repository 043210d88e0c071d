import pytest
from helpers import read_rows

import curate
from support.errors import UserError


@pytest.fixture
def run_filter(monkeypatch, tiny, data):
    """Runs a filter that keeps every question."""

    def run(out, *flags):
        lenient = ["--min_with_image=0", "--max_without_image=1", "--min_questions=1"]
        arguments = ["--ranks=1", f"--data={data}", f"--out={out}", f"--model={tiny('idefics3')}", *lenient, *flags]
        monkeypatch.setattr("sys.argv", ["curate.py", "filter", *arguments])
        curate.command()

    return run


def test_an_existing_file_is_not_overwritten(run_filter, tmp_path):
    out = tmp_path / "out.jsonl"
    out.write_text("mine")
    with pytest.raises(UserError, match="out.jsonl exists"):
        run_filter(out)
    assert out.read_text() == "mine"


@pytest.mark.parametrize("out", [".", "..", "/"])
def test_a_folder_is_refused_as_out(run_filter, out):
    with pytest.raises(UserError, match="must name a file"):
        run_filter(out)


def test_keeping_nothing_is_an_error_that_leaves_the_reasons(run_filter, tmp_path):
    with pytest.raises(UserError, match="nothing was kept"):
        run_filter(tmp_path / "out.jsonl", "--min_questions=99")
    assert [row["reason"] for row in read_rows(tmp_path / "out.dropped.jsonl")] == ["too few questions"] * 5


def test_a_rerun_leaves_the_users_edits(run_filter, tmp_path):
    out = tmp_path / "out.jsonl"
    run_filter(out)
    written = out.read_text()
    out.write_text("edited")
    run_filter(out)
    with pytest.raises(UserError, match="has been edited"):
        run_filter(out, "--min_questions=99")
    assert out.read_text() == "edited"

    out.unlink()
    run_filter(out)
    assert out.read_text() == written


def test_an_output_with_no_recorded_digest_is_set_aside(run_filter, tmp_path):
    out = tmp_path / "out.jsonl"
    run_filter(out)
    (tmp_path / ".out.jsonl.progress/written-out.jsonl").unlink()
    out.write_text("perhaps edited")
    run_filter(out)
    assert (tmp_path / "out.before.jsonl").read_text() == "perhaps edited"
    assert len(read_rows(out)) == 5
