import base64
import datetime
import io
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from data import Question, load_examples, to_row
from support.errors import UserError
from support.images import UnreadableImage, open_image
from support.readers import records
from support.readers.formats import read_captions

OPTIONS = ["007", "None", "Left, then right"]
QUESTION = Question("What does the sign say?", tuple(OPTIONS), 1)
ASKED = {"question": QUESTION.text, "options": OPTIONS, "answer": "B"}
LISTED = QUESTION.text + "\n   - A) 007\n   - B) None\n   - C) Left, then right"
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "image", "image": "é.png"}, {"type": "text", "text": "Go."}]},
    {"role": "answer", "content": repr([(LISTED + "\n   - D) Can not answer based on the caption", "B")])},
]
VERL = [{"question": QUESTION.text, "choices": ["A) 007", "B) None", "C) Left, then right"], "answer": "B"}]
TABLE = 'image,question,A,B,C,D,answer\né.png,What does the sign say?,007,None,"Left, then right",,B\n'


def load(folder, name, content, **options):
    text = content if isinstance(content, str | bytes) else json.dumps(content, ensure_ascii=False)
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return load_examples(str(folder / name), check_images=False, **options)


def png(shade):
    file = io.BytesIO()
    Image.new("L", (200, 200), shade).save(file, "PNG", compress_level=0)
    return file.getvalue() + bytes(100_000)  # in base64, more than csv's default limit for a field


def b64(shade):
    return base64.b64encode(png(shade)).decode()


def shades(examples):
    return [open_image(example.image).getpixel((0, 0))[0] for example in examples]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ours.jsonl", "\ufeff\r\n" + json.dumps({"image": "é.png", "questions": [ASKED]}) + "\r\n\r\n"),
        ("array.jsonl", json.dumps([{"Image ": "é.png", "Questions": [ASKED]}], indent=1)),
        ("flat.jsonl", {"image": "é.png", **ASKED, "options": dict(zip("ABC", OPTIONS))}),
        ("curation.json", [{"image_path": "é.png", "qa_list": [{"question": LISTED, "answer": "B"}]}]),
        ("filtered.json", [{"image_path": "é.png", "qa_list": [ASKED] * 2, "qas": [[LISTED, "B"]]}]),
        ("training.json", [{"message": json.dumps(TURNS)}]),
        ("verl.jsonl", {"images": [{"image": "é.png"}], "ground_truth": VERL, "dataset": "signs"}),
        ("nested.jsonl", {"images": ["é.png"], "reward_model": {"ground_truth": json.dumps(VERL)}}),
        ("plain.csv", TABLE),
        ("windows.csv", "\ufeffSigns, by image\r\n\r\n" + TABLE.replace("\n", "\r\n") + ",,,,,,\r\n"),
        ("mac.csv", TABLE.replace("\n", "\r")),
        ("typed.csv", TABLE.replace("image,question", " Image Path , QUESTION").replace(",B\n", ", b) none\n")),
        ("semicolons.csv", "image;question;A;B;C;answer\né.png;What does the sign say?;007;None;Left, then right;b"),
    ],
)
def test_question_formats(tmp_path, name, content):
    (example,), left_out = load(tmp_path, name, content)
    assert (example.image, example.questions, left_out) == (str(tmp_path / "é.png"), (QUESTION,), {})


@pytest.mark.parametrize(
    ("name", "content", "image_id"),
    [
        (
            "coco.json",
            {
                "images": [{"id": 9, "file_name": "a.png"}],
                "annotations": [{"id": 1, "image_id": 9, "caption": text} for text in ("One.", "Two, too. ")],
            },
            "9",
        ),
        ("flickr.txt", 'image,caption\na.png,One.\na.png,"Two, too."\n', "a.png"),
        ("flickr30k.csv", "image_name| comment_number| comment\na.png| 0| One.\na.png| 1| Two, too.\n", "a.png"),
        ("wide.tsv", "id\timage\tcaption 1\tcaption 2\n007\ta.png\tOne.\tTwo, too.\n", "007"),
    ],
)
def test_caption_formats(tmp_path, name, content, image_id):
    (example,), _ = load(tmp_path, name, content)
    assert (example.id, example.image, example.captions) == (image_id, str(tmp_path / "a.png"), ("One.", "Two, too."))


def test_karpathy_split(tmp_path):
    images = [
        {"filepath": "sub", "filename": f"{n}.png", "imgid": n, "cocoid": n + 10, "split": split}
        | {"sentences": [{"raw": f"Number {n}.", "tokens": ["number"]}]}
        for n, split in enumerate(["train", "val", "restval"])
    ]
    examples, left_out = load(tmp_path, "karpathy.json", {"images": images}, split="train")
    assert [(example.id, example.captions) for example in examples] == [("10", ("Number 0.",)), ("12", ("Number 2.",))]
    assert (examples[1].image, left_out) == (str(tmp_path / "sub/2.png"), {"rows of the split 'val'": 1})


def test_vlmevalkit(tmp_path):
    rows = [
        ["index", "image", "hint", "question", "A", "B", "answer", "category", "split"],
        ["0", "2", '"Café\nmenu."', "Price?", "007", "None", "B", "text", "dev"],
        ["1", str([b64(1), b64(2)]), "", "Same?", "Yes", "No", "B", "", "dev"],
        ["2", b64(3), "", "Unseen?", "Yes", "No", "A", "", "test"],
        ["3", str([b64(4)]), "", "Year?", "", "", "['1999', 99]", "", "dev"],
        ["4", b64(4), "", "Find (a) x and (b) y.", "", "", "[x, y]", "", "dev"],
    ]
    examples, left_out = load(tmp_path, "b.tsv", "\ufeff" + "\r\n".join(map("\t".join, rows)), split="dev")
    assert ([example.id for example in examples], shades(examples)) == (["0", "3"], [3, 4])
    assert [example.questions for example in examples] == [
        (Question("Café\nmenu.\nPrice?", ("007", "None"), 1, category="text"),),
        (Question("Year?", accepted=("1999", "99")), Question("Find (a) x and (b) y.", accepted=("[x, y]",))),
    ]
    assert left_out == {"rows with several images": 1, "rows of the split 'test'": 1}


def test_embedded_images_stay_in_their_file_and_round_trip(tmp_path):
    table = "image\tcaption\n" + "".join(f"{b64(shade)}\tÉclair {shade}.\n" for shade in range(8))
    examples, _ = load(tmp_path, "a.tsv", table)
    lines = "".join(json.dumps(to_row(example, tmp_path), ensure_ascii=False) + "\n" for example in examples)
    again, _ = load(tmp_path, "a.jsonl", lines)
    assert again == examples
    for loaded in (examples, again):
        pickled = pickle.dumps(loaded[::-1])
        assert len(pickled) < len(png(0)) / 10
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(shades, [pickle.loads(pickled)] * 4)) == [[7, 6, 5, 4, 3, 2, 1, 0]] * 4
    (tmp_path / "a.tsv").write_text(table.replace(b64(0), b64(9)), "utf-8")
    with pytest.raises(UnreadableImage, match=r"a.tsv, line 2.*changed"):
        open_image(examples[0].image)


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    module = pytest.importorskip("datasets")
    monkeypatch.setattr(module.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(module.config, "HF_HUB_OFFLINE", True)
    return module


def write_parquet(datasets, path, *image_shades):
    truth = {"ground_truth": json.dumps(VERL)}
    rows = [{"images": [{"bytes": png(shade), "path": "a.png"}], "reward_model": truth} for shade in image_shades]
    datasets.Dataset.from_list(rows).to_parquet(path)


def test_parquet(tmp_path, datasets):
    write_parquet(datasets, tmp_path / "a.parquet", 5, 6, 5)
    examples, _ = load_examples(str(tmp_path / "a.parquet"))
    assert [example.questions for example in examples] == [(QUESTION, QUESTION), (QUESTION,)]
    pickled = pickle.dumps(examples)
    assert len(pickled) < len(png(0)) / 10
    assert shades(pickle.loads(pickled)) == [5, 6]
    with pytest.raises(UserError, match=r"cannot load the data set .*b.parquet: .*Parquet"):
        load(tmp_path, "b.parquet", "not Parquet at all")


def test_hub_data_set(tmp_path, datasets, monkeypatch):
    write_parquet(datasets, tmp_path / "copy/data/train-0.parquet", 1, 2)
    write_parquet(datasets, tmp_path / "copy/data/test-0.parquet", 3)
    assert shades(load_examples(str(tmp_path / "copy"), split="train")[0]) == [1, 2]
    load_dataset, asked = datasets.load_dataset, []

    def stand_in(name, subset, split):
        asked.append((name, subset))
        return load_dataset(str(tmp_path / "copy"), split=split)

    monkeypatch.setattr(datasets, "load_dataset", stand_in)
    assert shades(load_examples("someone/signs:large", split="test")[0]) == [3]
    assert asked == [("someone/signs", "large")]
    with pytest.raises(UserError, match="has the splits train, test"):
        load_examples("someone/signs")


def write_splits(datasets, folder, **columns):
    """Each hub split has one row for each value of its `split` column."""
    for split, values in columns.items():
        rows = [{"image": f"{split}-{value}.png", "split": value} for value in values]
        datasets.Dataset.from_list(rows).to_parquet(folder / f"data/{split}-00000-of-00001.parquet")


@pytest.mark.parametrize(
    ("columns", "wanted", "ids"),
    [
        ({"train": ["train"], "validation": ["val"]}, "validation", ["validation-val.png"]),
        ({"train": ["train"], "validation": ["val"]}, "val", ["validation-val.png"]),
        ({"train": ["train"], "validation": ["dev"]}, "validation", ["validation-dev.png"]),
        ({"test": ["train", "val", "test"]}, "test", ["test-test.png"]),
        ({"test": ["train", "val", "test"]}, "train", ["test-train.png"]),
        ({"train": ["train", "test"]}, "train", ["train-train.png"]),
    ],
)
def test_a_hub_split_and_a_split_column(tmp_path, datasets, columns, wanted, ids):
    write_splits(datasets, tmp_path / "set", **columns)
    examples, _ = load_examples(str(tmp_path / "set"), split=wanted, check_images=False)
    assert [example.id for example in examples] == ids


def test_a_hub_data_set_never_gives_another_split(tmp_path, datasets):
    write_parquet(datasets, tmp_path / "only_train/data/train-0.parquet", 1)
    with pytest.raises(UserError, match="Unknown split"):
        load_examples(str(tmp_path / "only_train"), split="val")
    write_splits(datasets, tmp_path / "only_test_rows", train=["test"])
    with pytest.raises(UserError, match="1 rows of the split 'test'"):
        load_examples(str(tmp_path / "only_test_rows"), split="train")


def test_parquet_with_numbered_images_and_other_fields(tmp_path, datasets):
    other = {"mask": {"bytes": png(9), "path": None}, "taken": datetime.date(2020, 1, 2), "score": float("nan")}
    rows = [{"image_1": png(1), "image_2": None, **other}, {"image_1": png(2), "image_2": png(3), **other}]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    for fields in ([], ["image=image_1"]):
        examples, left_out = load_examples(str(tmp_path / "a.parquet"), fields=fields)
        assert (shades(examples), examples[0].extra) == ([1], {"taken": "2020-01-02", "score": None})
        assert left_out == {"rows with several images": 1, "binary or very long values of the unused field 'mask'": 1}


def test_a_renamed_embedded_image_is_read_again(tmp_path):
    examples, _ = load(tmp_path, "a.tsv", f"photo\tmask\n{b64(4)}\t{b64(5)}\n", fields=["image=photo"])
    assert (shades(examples), examples[0].extra) == ([4], {})


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match="pip install datasets"):
        load_examples("someone/signs")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n\n{"image": "b",\n', "line 3, column 15: not valid JSON"),
        ("a.jsonl", '[["b"]]\n', "item 1: expected an object"),
        ("a.jsonl", {"picture": "a"}, r'line 1: no "image" .*\(picture\)'),
        ("a.jsonl", {"image": 5}, "line 1: the image is 5"),
        ("a.jsonl", {"image": "https://example.invalid/a.png"}, "line 1: .* is a URL"),
        ("a.jsonl", {"image": "a", "questions": [{"answer": "A"}]}, 'line 1: question 1: no "question"'),
        (
            "a.jsonl",
            {"image": "a", "questions": [ASKED | {"options": "x or y"}]},
            "question 1: expected a list of options",
        ),
        ("a.jsonl", {"image": "a", "questions": [[LISTED, "D"]]}, "line 1: .*the answer 'D' is neither"),
        ("a.json", [{"message": "Hello."}], 'item 1: "message" is not a list of turns'),
        ("a.json", [{"image": "a", "questions": "[(str(1), 'A')]"}], "item 1: question 1: expected questions"),
        ("a.json", {"images": [{"id": 1, "file_name": "a"}], "annotations": [{"image_id": 1}]}, "not laid out as COCO"),
        ("a.json", "", "has no images"),
        ("a.csv", TABLE.encode("cp1252"), "line 2 is not UTF-8"),
        ("a.csv", TABLE.encode("utf-16"), "line 1 is not UTF-8"),
        ("a.csv", "image,caption\na.png,Left, then right\n", "line 2: it has 3 cells and the header has 2"),
        ("a.csv", TABLE.replace(",,B", ",B"), "line 2: it has 6 cells and the header has 7"),
        ("a.csv", 'image,caption\na.png,"Unclosed\n', "line 2: unexpected end of data"),
        ("a.csv", "image,caption,Caption\n", "line 1: .*'caption' twice"),
        ("a.csv", "a.png,One.\n", "no header row"),
        ("a.tsv", "index\timage\n0\t/9j/4\n", "line 2: the embedded image is cut short"),
        ("a.xlsx", "", "cannot read this kind of file"),
    ],
)
def test_refusals_name_the_file_the_row_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load(tmp_path, name, content)


def test_a_missing_file_is_not_taken_for_a_hub_id():
    with pytest.raises(UserError, match="no such file"):
        load_examples("nowhere/train.jsonl")


def test_the_size_limit_is_for_a_row_and_not_for_an_array(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_ROW_CHARACTERS", 50)
    assert len(load(tmp_path, "a.json", [{"image": f"{n}.png"} for n in range(9)])[0]) == 9
    with pytest.raises(UserError, match="line 1 is longer than the limit of 50"):
        load(tmp_path, "a.jsonl", {"image": "a.png", "captions": ["long " * 10]})


def test_read_captions(tmp_path):
    path = tmp_path / "captions.json"
    path.write_text('{"id": "a", "caption": "One.", "tokens": 2}\n{"id": 7, "caption": ""}\n')
    assert read_captions(str(path)) == {"a": "One.", "7": ""}
    path.write_text('[{"id": 1, "image_id": 7, "caption": "One."}, {"image_id": 0.0, "caption": "Two."}]')
    assert read_captions(str(path)) == {"7": "One.", "0": "Two."}
    for second, cause in [('{"id": "7", "caption": "Two."}', "a second caption"), ('{"id": 8}', "needs")]:
        path.write_text('{"id": 7, "caption": "One."}\n' + second)
        with pytest.raises(UserError, match=f"line 2: {cause}"):
            read_captions(str(path))


def test_read_captions_by_id_from_one_object(tmp_path):
    for indent in (None, 1):
        (tmp_path / "a.json").write_text(json.dumps({"N 1": "One.", "7": "Two."}, indent=indent))
        assert read_captions(str(tmp_path / "a.json")) == {"N 1": "One.", "7": "Two."}


def test_half_an_emoji_in_captions_is_named(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 1, "caption": "\\ud83d\\ude00"}\n{"id": 2, "caption": "Cut \\ud83d"}')
    with pytest.raises(UserError, match=r"a.jsonl, line 2: id 2: .*half of a character"):
        read_captions(str(tmp_path / "a.jsonl"))
