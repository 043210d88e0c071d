import json

import pytest
import torch
from helpers import noise_image, read_rows, write_rows
from PIL import Image

import model
from support.curation.collect import Inspector
from support.curation.image_checks import Embedder
from support.errors import UserError


def test_collect_drops_each_kind_and_keeps_the_rest(stage, tiny, tmp_path, monkeypatch, capsys):
    photos, held_out = tmp_path / "photos", tmp_path / "held_out"
    photos.mkdir()
    held_out.mkdir()
    originals = [noise_image(12, 12, seed).resize((300, 300), Image.NEAREST) for seed in range(4)]
    images = {"a": originals[0], "b_copy": originals[0].resize((240, 240)), "c": originals[1], "leak": originals[2]}
    images |= {
        "blank": Image.new("RGB", (300, 300), "white"),
        "small": noise_image(400, 50),
        "gore": originals[3].resize((333, 333)),
    }
    for name, image in images.items():
        image.save(photos / f"{name}.jpg", quality=90)
    (photos / "broken.jpg").write_bytes(b"no")
    originals[2].save(held_out / "test.png")
    monkeypatch.setattr("support.prompts.Prompter.fork", lambda _, image, texts: image.width)
    monkeypatch.setattr(
        model.Model, "label_logits", lambda _, widths, *__: torch.tensor([[w - 320.0, 0] for w in widths])
    )
    monkeypatch.setattr(
        "transformers.Dinov2Model.forward", lambda _, pixel_values: type("", (), {"pooler_output": pixel_values})
    )
    kept, dropped = stage(
        "collect", photos, "--model", tiny("idefics3"), "--embedder", tiny("dinov2"), "--eval_data", held_out
    )
    assert [row["id"] for row in kept] == ["a.jpg", "c.jpg"]
    assert {row["id"][:-4]: row["reason"] for row in dropped} == {
        "b_copy": "duplicate",
        "blank": "too simple",
        "broken": "unreadable",
        "gore": "unsafe",
        "leak": "near an evaluation image",
        "small": "low resolution",
    }
    evidence = dropped[0]["evidence"]
    assert evidence["like"] == "a.jpg"
    assert evidence["difference"] < 0.15
    assert evidence["similarity"] > 0.9
    assert "dropped 1 images: duplicate" in capsys.readouterr().out


def test_images_that_only_embed_alike_are_not_duplicates(stage, tiny, data):
    kept, _ = stage(
        "collect", data, "--model", tiny("qwen3_vl"), "--unsafe_above=1", "--embedder", tiny("dinov2"), "--similarity=0"
    )
    assert kept == [row | {"image": kept_row["image"]} for row, kept_row in zip(read_rows(data), kept, strict=True)]


@pytest.fixture
def photos(tmp_path):
    """Three images, of 100, 150 and 200 pixels a side."""
    (tmp_path / "photos").mkdir()
    for side in (100, 150, 200):
        image = noise_image(12, 12, side).resize((side, side), Image.NEAREST)
        image.save(tmp_path / f"photos/{side}.png")
    return tmp_path / "photos"


@pytest.fixture
def seen(monkeypatch):
    """The widths of the images that each model has seen. The VLM finds the widest image unsafe."""
    widths = {"embedder": [], "vlm": []}
    embed = Embedder.embed

    def watched_embed(embedder, images):
        widths["embedder"] += [image.width for image in images]
        return embed(embedder, images)

    def add_verdicts(_, wanted):
        for finding, image in wanted:
            widths["vlm"].append(image.width)
            finding["unsafe"] = float(image.width == 200)

    monkeypatch.setattr(Embedder, "embed", watched_embed)
    monkeypatch.setattr(Inspector, "add_verdicts", add_verdicts)
    return widths


def ids(rows):
    return [row["id"] for row in rows]


def test_a_new_threshold_does_only_the_new_work(stage, tiny, photos, seen):
    arguments = "collect", photos, "--model", tiny("idefics3"), "--embedder", tiny("dinov2"), "--unsafe_above=1"
    assert ids(stage(*arguments)[0]) == ["150.png", "200.png"]
    assert ids(stage(*arguments, "--min_side=160")[0]) == ["200.png"]
    assert ids(stage(*arguments, "--min_side=64")[0]) == ["100.png", "150.png", "200.png"]
    with pytest.raises(UserError, match="nothing was kept"):
        stage(*arguments, "--min_detail=1")
    assert seen == {"embedder": [150, 200, 100], "vlm": [150, 200, 100]}


def test_a_journal_without_sketches_keeps_its_verdicts(stage, tiny, photos, seen, tmp_path):
    arguments = "collect", photos, "--model", tiny("idefics3"), "--embedder", tiny("dinov2")
    before = stage(*arguments)
    journal = tmp_path / "curated/.collect.jsonl.progress/rank-0.jsonl"
    lines = []
    for image_id, finding, *_ in read_rows(journal):  # as the first release wrote them
        old = {"size": finding["size"], "detail": finding["detail"]}
        if "unsafe" in finding:
            old |= {"signature": "AAAA", "unsafe": finding["unsafe"]}
        else:
            old["drop"] = "low resolution"
        lines.append(json.dumps([image_id, old]) + "\n")
    journal.write_text("".join(lines))

    assert stage(*arguments) == before
    assert [row["reason"] for row in before[1]] == ["low resolution", "unsafe"]
    assert ids(stage(*arguments, "--min_side=64")[0]) == ["100.png", "150.png"]
    assert seen["vlm"] == [150, 200, 100]


def test_a_file_is_held_out_against_its_other_splits_only(stage, tiny, photos):
    Image.open(photos / "200.png").save(photos / "copy.jpg")
    splits = {"150.png": "train", "copy.jpg": "train", "200.png": "val"}
    data = write_rows(photos / "all.jsonl", [{"image": name, "split": split} for name, split in splits.items()])
    kept, dropped = stage(
        "collect", data, "--model=", "--embedder", tiny("dinov2"), "--split=train", "--eval_data", data
    )
    assert [(row["id"], row["split"]) for row in kept] == [("150.png", "train")]
    assert [(row["id"], row["reason"]) for row in dropped] == [("copy.jpg", "near an evaluation image")]
