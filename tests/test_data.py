import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import data
from data import Example, Question, batch_indices, in_split, keep_usable, load_examples, to_row
from support.errors import UserError

CHOICE = Question("Colour?", ("Red", "Blue"), 1)
OPEN = Question("Year?", accepted=("1999", "'99"))


def load(folder, *rows, **options):
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return load_examples(str(path), **{"check_images": False, **options})


def load_question(folder, options, answer):
    examples, _ = load(
        folder, {"image": "a.png", "questions": [{"question": "Q?", "options": options, "answer": answer}]}
    )
    return examples[0].questions[0]


def test_every_field_is_read(tmp_path):
    questions = [
        {"question": "Colour?", "options": ["Red", "Blue"], "answer": "B"},
        {"question": "Year?", "answer": [1999, "'99"]},
        {"question": "Town?", "answer": "Oslo", "category": "signs"},
    ]
    row = {"id": 7, "image": "sub/é.png", "questions": questions, "captions": [" A boat. "], "labelled_by": "a-model"}
    town = Question("Town?", accepted=("Oslo",), category="signs")
    expected = Example("7", str(tmp_path / "sub/é.png"), (CHOICE, OPEN, town), ("A boat.",), "a-model")
    assert load(tmp_path, row) == ([expected], Counter())


def test_rows_of_one_image_merge(tmp_path):
    rows = [{"image": name, "captions": [name]} for name in ["a.png", "b.png", "./a.png", "sub\\..\\a.png"]]
    examples, _ = load(tmp_path, *rows)
    assert [(example.id, len(example.captions)) for example in examples] == [("a.png", 3), ("b.png", 1)]


@pytest.mark.parametrize(
    ("options", "answer", "index"),
    [
        *[(["Red", "Blue"], answer, 1) for answer in ["B", " b ", "blue", "B) Blue", "(b)", "B.", "b. BLUE", 1]],
        (["B", "A"], "A", 0),
        (["X", "Y"], "Y", 1),
        (["5", "7"], 7, 1),
        (["0", "1"], 1, 1),
        ([5, 7], "5", 0),
        (["(c)", "(a)", "(b)"], "(b)", 2),
        (["mm", "Mm"], "Mm", 1),
        (["Grant", "A. Lincoln"], "A. Lincoln", 1),
    ],
)
def test_answers(tmp_path, options, answer, index):
    assert load_question(tmp_path, options, answer).answer == index


@pytest.mark.parametrize(
    ("options", "answer", "cause"),
    [
        (["1", "2", "3"], 2, "ambiguous.*B or C"),
        (["b", "a"], "a", "ambiguous"),
        (["Red", "Blue"], "C", "neither the letter nor the text"),
        (["Red", "Blue"], "A) Blue", "neither"),
        (["Red", "Blue"], "7", "neither"),
        (["Red", "Blue"], -1, "neither"),
        (["Red", "Blue"], True, "neither"),
        (["Red", "Blue"], ["A", "B"], "one answer"),
        (["Red", "", "Blue"], "B", "empty option"),
        (["Red"], "A", "2 to 25 options"),
        (list(range(26)), "A", "2 to 25 options"),
    ],
)
def test_bad_answers_name_their_place_and_cause(tmp_path, options, answer, cause):
    with pytest.raises(UserError, match=rf"rows.jsonl, line 1: question 1: .*{cause}"):
        load_question(tmp_path, options, answer)


def test_the_answer_follows_its_option_when_others_are_dropped(tmp_path):
    options = ["Red", "", "Can not answer based on the caption", "Blue"]
    assert load_question(tmp_path, options, "D") == Question("Q?", ("Red", "Blue"), 1)


def test_an_id_names_one_image(tmp_path):
    examples, left_out = load(tmp_path, {"id": 1, "image": "a.png"}, {"id": "1", "image": "b.png"})
    path = tmp_path / "rows.jsonl"
    assert examples == [Example("1", str(tmp_path / "a.png"))]
    assert left_out == {f"bad row ({path}, line 2: the id '1' names another image in {path}, line 1)": 1}


def test_images_must_exist_under_their_root(tmp_path):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/a.png").touch()
    with pytest.raises(UserError, match=r"line 1: the image 'a.png' is not at .*image_root"):
        load(tmp_path, {"image": "a.png"}, check_images=True)
    examples, _ = load(tmp_path, {"image": "a.png"}, check_images=True, image_root=str(tmp_path / "pictures"))
    assert examples[0].image == str(tmp_path / "pictures/a.png")


def test_what_is_left_out_is_counted_and_not_printed(tmp_path, capsys):
    rows = [
        {"image": "a.png", "split": "dev", "questions": [{"question": "Q?", "options": ["x", "y"]}]},
        {"image": ["b.png", "c.png"], "split": "dev"},
        {"image": "d.png", "split": "test"},
    ]
    examples, left_out = load(tmp_path, *rows, split="dev")
    assert examples == [Example("a.png", str(tmp_path / "a.png"), split="dev")]
    assert left_out == {"questions without an answer": 1, "rows with several images": 1, "rows of the split 'test'": 1}
    assert capsys.readouterr() == ("", "")
    with pytest.raises(UserError, match="no images to use: left out 2 rows of the split 'dev'"):
        load(tmp_path, *rows, split="val")


@pytest.mark.parametrize(
    ("named", "wanted", "matches"),
    [
        ("", "train", True),
        ("val", "", True),
        ("Val", "validation", True),
        ("restval", "train", True),
        ("restval", "val", False),
        ("train", "restval", False),
        ("dev", "val", False),
        ("val", "train", False),
    ],
)
def test_in_split(named, wanted, matches):
    assert in_split(named, wanted) == matches


@pytest.mark.parametrize("splits", [("train", "val"), ("val", "train"), ("", "val")])
def test_an_image_with_a_held_out_row_is_written_back_as_held_out(tmp_path, splits):
    (example,), _ = load(tmp_path, *[{"image": "a.png", "split": split} for split in splits])
    assert to_row(example, tmp_path)["split"] == "val"


@pytest.mark.parametrize(
    "option",
    [
        *["Both A and B", "A and C only", "(a), (b)", "Neither A nor B.", "A & B", "Only B", "Same as option A"],
        *["Both A and B, since it floats", "All of the above", "none of the above.", "All the above", "None above"],
        *["The first two options", "Options 1 and 2", "Neither of the previous answers", "以上都是", "A和B"],
    ],
)
def test_an_option_that_refers_to_others_keeps_the_order(option):
    assert Question("Which?", ("Red", "Blue", "Grey", option), 0).keeps_order


@pytest.mark.parametrize(
    "option",
    ["A cat and a dog", "B", "Vitamin C", "Above", "Both above the table", "None", "The first one", "X and Y", "Right"],
)
def test_other_options_may_be_shuffled(option):
    assert not Question("Which?", ("Red", "Blue", "Grey", option), 0).keeps_order


def test_our_own_captions_load_as_training_data(tmp_path):
    captions = ["A boat.", '{"title": "A pier"}']
    rows = [{"id": n, "image": f"{n}.png", "caption": captions[n], "tokens": 3, "finished": True} for n in (0, 1)]
    examples = keep_usable(load(tmp_path, *rows)[0], "file", captions=True)
    assert [example.captions for example in examples] == [(caption,) for caption in captions]
    assert examples[0].extra == {"tokens": 3, "finished": True}
    assert len({*examples, *examples}) == 2


def test_reading_data_does_not_import_torch():
    check = "import data, sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], cwd=Path(data.__file__).parent, check=True)


def test_keep_usable(capsys):
    both, only_open = Example("1", "a", (OPEN, CHOICE), ("A boat.",)), Example("2", "b", (OPEN,), ("A pier.",))
    uncaptioned = Example("3", "c", (CHOICE,))
    examples = [both, only_open, uncaptioned]
    assert keep_usable(examples, "file", questions=True) == [both, uncaptioned]
    assert capsys.readouterr().err == "file: left out 2 open questions, 1 images without a multiple-choice question\n"
    assert keep_usable(examples, "file", captions=True) == [both, only_open]
    assert keep_usable(examples, "file", questions=True, captions=True) == [both]
    with pytest.raises(UserError, match=r"file has nothing to use.*reference caption"):
        keep_usable([uncaptioned], "file", captions=True)


def test_to_row_round_trips_from_another_folder(tmp_path):
    questions = (
        CHOICE,
        OPEN,
        Question("Grade?", ("B", "A", "C"), 0, category="text"),
        Question("Who?", ("A. Smith", "B. Jones"), 1),
        Question("Is it a) wet or b) dry?", accepted=("a",)),
    )
    example = Example("1", str(tmp_path / "a.png"), questions, ("['A boat.']",), "a-model", "val", {"Source": [1]})
    (tmp_path / "far/away").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "far/away")
    row = to_row(example, tmp_path / "link")
    assert (row["image"], row["questions"][0]["answer"]) == ("../../a.png", "B")
    assert load(tmp_path / "link", row)[0] == [example]


@pytest.mark.parametrize(("count", "size"), [(10, 4), (10, 25), (1, 3)])
def test_each_epoch_is_a_permutation(count, size):
    order = [index for step in range(count) for index in batch_indices(count, step, size, seed=0)]
    epochs = [tuple(order[start : start + count]) for start in range(0, len(order), count)]
    assert all(sorted(epoch) == list(range(count)) for epoch in epochs)
    assert len(set(epochs)) == (size if count > 1 else 1)


def test_a_batch_depends_on_its_arguments_alone():
    first = batch_indices(100, 7, 8, seed=1)
    assert first != batch_indices(100, 7, 8, seed=2)
    for step in range(100):
        batch_indices(100, step, 8, seed=1)
    assert first == batch_indices(100, 7, 8, seed=1) == batch_indices(100, 14, 4, 1) + batch_indices(100, 15, 4, 1)


def test_the_command_prints_rows_and_counts(tmp_path, monkeypatch, capsys):
    (tmp_path / "é.png").touch()
    (tmp_path / "q.csv").write_text("image,query,A,B,answer\né.png,Colour?,Red,Blue,blue\né.png,Size?,S,L,\n", "utf-8")
    monkeypatch.setattr(sys, "argv", ["data.py", str(tmp_path / "q.csv"), "--fields", "question=query"])
    data.main()
    out, err = capsys.readouterr()
    question = {"question": "Colour?", "options": ["Red", "Blue"], "answer": "B"}
    assert json.loads(out) == {"id": "é.png", "image": "é.png", "questions": [question]}
    assert "1 multiple-choice questions; left out 1 questions without an answer" in err
