import shutil

import pytest
from helpers import noise_image, read_rows, write_data, write_rows

import curate
from support.curation import filter as filter_stage
from support.errors import UserError
from support.settings import parse_settings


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


def test_a_rerun_redoes_only_changed_images_and_questions_and_refuses_changed_weights(tiny, tmp_path, monkeypatch):
    rows = read_rows(data := write_data(tmp_path / "data", 4))
    model = shutil.copytree(tiny("idefics3"), tmp_path / "model")
    asked, accuracy = [], filter_stage.two_sided_accuracy
    monkeypatch.setattr(
        filter_stage, "two_sided_accuracy", lambda *given: asked.extend(e.id for e in given[2]) or accuracy(*given)
    )

    def run():
        asked.clear()
        flags = [f"--data={data}", f"--out={tmp_path}/out.jsonl", f"--model={model}"]
        curate.main("filter", parse_settings(filter_stage.Filter, "", flags))
        return asked

    write_rows(data, rows[:3])
    assert len(run()) == 3
    noise_image(80, 80).save(tmp_path / "data/0.png")
    rows[2]["questions"].pop()
    write_rows(data, rows)
    assert run() == ["test-0", "test-2", "test-3"]
    assert run() == []
    with (model / "model.safetensors").open("r+b") as weights:
        weights.seek(-2, 2)
        weights.write(b"\0\0")
    with pytest.raises(UserError, match="the content of model was"):
        run()


def test_collect_looks_again_at_an_image_that_has_arrived_or_changed(tiny, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", [{"image": "a.png"}, {"image": "b.png"}])
    flags = [f"--data={data}", f"--out={tmp_path}/out.jsonl", "--model=", f"--embedder={tiny('dinov2')}"]

    def kept():
        curate.main("collect", parse_settings(curate.Collect, "", flags))
        return [row["image"] for row in read_rows(tmp_path / "out.jsonl")]

    noise_image(200, 200).save(tmp_path / "a.png")
    assert kept() == ["a.png"]
    noise_image(200, 200).save(tmp_path / "b.png")
    noise_image(20, 20).save(tmp_path / "a.png")
    assert kept() == ["b.png"]
