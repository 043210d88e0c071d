import json
import sys

import pytest

from data import load_examples
from support.errors import UserError


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def test_a_plain_folder_needs_no_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    monkeypatch.setitem(sys.modules, "datasets.data_files", None)
    names = ["[1].png", "b.JPG", "festival/a.png", "test.png"]
    write(tmp_path, dict.fromkeys([*names, "notes.txt", "._b.JPG"], ""))
    examples, left_out = load_examples(str(tmp_path), split="train")
    assert [(example.id, example.image) for example in examples] == [(name, str(tmp_path / name)) for name in names]
    assert left_out == {}


def test_split_folders_with_metadata(tmp_path):
    pytest.importorskip("datasets")
    write(tmp_path, dict.fromkeys(["train/a.png", "train/test_tube/c.png", "val2017/a.png", "logo.png"], ""))
    write(tmp_path, {"train/metadata.jsonl": {"file_name": "a.png", "caption": "Red."}})
    write(tmp_path, {"val2017/metadata.csv": "file_name,caption\n./a.png,Green.\ngone.png,Blue.\n"})

    def read(split):
        examples, left_out = load_examples(str(tmp_path), split=split)
        named = [reason for reason in left_out if "metadata.csv, line 3" in reason]
        return [(example.id, example.captions, example.split) for example in examples], len(named)

    train = [("train/a.png", ("Red.",), "train"), ("train/test_tube/c.png", (), "train")]
    val = [("val2017/a.png", ("Green.",), "validation")]
    assert read("train") == (train, 0)
    assert read("val") == (val, 1)
    assert read("") == ([("logo.png", (), ""), *train, *val], 1)
    with pytest.raises(UserError, match="no images to use"):
        read("test")


@pytest.mark.parametrize(
    ("files", "name"),
    [({"a.txt": "\ufeffRed.\n"}, "txt"), ({"metadata.jsonl": {"file_name": "a.png", "text": "Red."}}, "text")],
)
def test_text_beside_an_image_is_a_field(tmp_path, files, name):
    write(tmp_path, {"a.png": "", "b.png": ""} | files)
    assert [example.extra for example in load_examples(str(tmp_path))[0]] == [{name: "Red."}, {}]
    examples, _ = load_examples(str(tmp_path), fields=[f"captions={name}"])
    assert [example.captions for example in examples] == [("Red.",), ()]


def test_metadata_that_cannot_be_read_is_named(tmp_path):
    write(tmp_path, {"a.png": "", "metadata.csv": "camera,lens\nX,Y\n"})
    examples, left_out = load_examples(str(tmp_path))
    assert [example.id for example in examples] == ["a.png"]
    assert ["metadata.csv has no header row" in reason for reason in left_out] == [True]
