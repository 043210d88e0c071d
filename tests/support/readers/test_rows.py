"""Bad rows, other names for fields, and forms that could be misread."""

import json

import pytest

from data import Question, keep_usable, load_and_report, load_examples, to_row
from support.errors import UserError

LAMP = {"image": "a.png", "question": "On?"}
YES_NO = Question("On?", ("Yes", "No"), 1)


def load(folder, *rows, name="rows.jsonl", **options):
    lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
    (folder / name).write_text("\n".join(lines) + "\n")
    return load_examples(str(folder / name), **{"check_images": False, **options})


def questions(folder, *rows, **options):
    (example,), _ = load(folder, *rows, **options)
    return list(example.questions)


def good(count):
    return [{"image": f"{number}.png", "caption": "A tile."} for number in range(count)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"image": "b",', "not valid JSON"),
        ({"caption": "A tile."}, 'no "image"'),
        ({"image": "b.png", "caption": "Cut \ud83d"}, "half of a character"),
        (LAMP | {"options": ["Yes", "No"], "answer": "D"}, "neither the letter"),
        (LAMP | {"options": ["4", "7", "7"], "answer": "7"}, "ambiguous"),
    ],
)
@pytest.mark.parametrize("place", [0, 2])
def test_a_bad_row_is_left_out_named_and_counted(tmp_path, row, cause, place):
    rows = good(2)
    rows.insert(place, row)
    examples, left_out = load(tmp_path, *rows)
    assert [example.id for example in examples] == ["0.png", "1.png"]
    ((reason, count),) = left_out.items()
    assert count == 1 and f"rows.jsonl, line {place + 1}" in reason and cause in reason


def test_a_bad_question_leaves_the_others_of_its_image(tmp_path):
    asked = [{"question": "On?", "options": ["Yes", "No"], "answer": answer} for answer in "BFB"]
    (example,), left_out = load(tmp_path, {"image": "a.png", "questions": asked})
    assert example.questions == (YES_NO, YES_NO)
    assert ["line 1: question 2" in reason for reason in left_out] == [True]


def test_many_bad_rows_are_counted_and_a_largely_bad_file_stops(tmp_path):
    examples, left_out = load(tmp_path, *good(270), *["{}"] * 30)
    assert (len(examples), left_out.total(), left_out["more bad rows"]) == (270, 30, 10)
    with pytest.raises(UserError, match="31 of 301 rows cannot be read. The first is .*line 271"):
        load(tmp_path, *good(270), *["{}"] * 31)
    with pytest.raises(UserError, match="2 of 3 rows"):
        load(tmp_path, *good(1), "{}", "{}")


def test_a_stray_quote_costs_at_most_its_own_line(tmp_path):
    lines = ["a.png,One.", 'b.png,"Unclosed', "c.png,Three.", 'd.png,"Four, too."', "e.png,5,5"]
    examples, left_out = load(tmp_path, "image,caption", *lines, name="a.csv")
    assert [example.captions for example in examples] == [("One.",), ("Three.",), ("Four, too.",)]
    assert ["line 3" in reason or "line 6" in reason for reason in left_out] == [True, True]
    lines = ["image_name| comment_number| comment", 'a.png| 0| " Open " is painted .', "a.png| 1| A door ."]
    (example,), left_out = load(tmp_path, *lines, name="a.csv")
    assert (example.captions, left_out) == (('" Open " is painted .', "A door ."), {})


def test_a_row_may_share_the_image_of_a_bad_row(tmp_path):
    lines = ["index\timage\tquestion\tA\tB\tanswer", "1\ta.png\tOn?\tYes\tNo\tF", "2\t1\tOn?\tYes\tNo\tB"]
    assert questions(tmp_path, *lines, name="a.tsv") == [YES_NO]


@pytest.mark.parametrize(
    "value",
    [
        "A tile.",
        ["A tile."],
        [{"from": "human", "value": "<image>\nDescribe it."}, {"from": "gpt", "value": "A tile."}],
        [{"role": "user", "content": "Go."}, {"role": "assistant", "content": [{"type": "text", "text": "A tile."}]}],
    ],
)
def test_an_unused_field_is_named_and_fields_reads_it(tmp_path, capsys, value):
    examples, _ = load(tmp_path, {"image": "a.png", "Their Text": value})
    assert to_row(examples[0], tmp_path) == {"id": "a.png", "image": "a.png", "Their Text": value}
    with pytest.raises(UserError, match="unused fields: Their Text .*--fields"):
        keep_usable(examples, "file", captions=True)
    load_and_report(str(tmp_path / "rows.jsonl"), check_images=False)
    assert "unused fields: Their Text" in capsys.readouterr().out
    (example,) = load_and_report(str(tmp_path / "rows.jsonl"), check_images=False, fields=["captions=Their Text"])
    assert (example.captions, example.extra) == (("A tile.",), {})


def test_fields_reach_tables_and_listed_questions(tmp_path):
    fields = ["image=photo", "id=key", "question=q", "options=x,y", "answer=label"]
    from_table, _ = load(tmp_path, "key,photo,q,x,y,label", "7,a.png,On?,Yes,No,B", name="a.csv", fields=fields)
    row = {"key": 7, "photo": "a.png", "questions": [{"q": "On?", "x": "Yes", "y": "No", "label": "B"}]}
    assert load(tmp_path, row, fields=fields)[0] == from_table
    assert (from_table[0].id, from_table[0].questions) == ("7", (YES_NO,))


def test_a_named_field_replaces_ours_and_ours_serves_without_it(tmp_path, capsys):
    row = {"image": "a.png", "caption": "Short."}
    assert load(tmp_path, row | {"long": "Long."}, fields=["captions=long"])[0][0].captions == ("Long.",)
    assert load(tmp_path, row, fields=["captions=long"])[0][0].captions == ("Short.",)
    assert capsys.readouterr().err.count("has no field 'long'") == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (["captions=txet"], "no field 'txet' for captions. It has image, text"),
        (["captions=text,more"], "no field 'more'"),
        (["text=captions"], "not ours=theirs"),
        (["captions"], "not ours=theirs"),
        (["captions=text", "captions=more"], "set twice"),
    ],
)
def test_wrong_fields_are_refused(tmp_path, fields, message):
    with pytest.raises(UserError, match=f"setting fields: .*{message}"):
        load(tmp_path, {"image": "a.png", "text": "A tile."}, fields=fields)


@pytest.mark.parametrize(
    "row",
    [
        {"option1": "Yes", "option2": "No", "option3": ""},
        {"choice_0": "Yes", "choice_1": "No"},
        {"candidates": ["Yes", "No"]},
        {"hint": "nan", "A": "Yes", "B": "No", "C": "nan", "D": "nan", "category": "nan"},
        {"options": ["Yes", "No", "nan", "nan"]},
        {"question": "On?\nA. Yes\nB. No\nReply with the letter only."},
        {"question": "On?\n - A) Yes\n - B) No\n - E) Can not answer based on the caption"},
    ],
)
def test_forms_of_options(tmp_path, row):
    assert questions(tmp_path, LAMP | {"answer": "B"} | row) == [YES_NO]


def test_nan_as_the_answer(tmp_path):
    columns = LAMP | {"A": "Rice", "B": "Roti", "C": "nan", "D": "nan"}
    assert questions(tmp_path, columns | {"answer": "C"}) == [Question("On?", ("Rice", "Roti", "nan"), 2)]
    assert load(tmp_path, columns | {"answer": "nan"})[1] == {"questions without an answer": 1}
    assert questions(tmp_path, LAMP | {"options": ["0", "nan"], "answer": "nan"}) == [Question("On?", ("0", "nan"), 1)]


@pytest.mark.parametrize(
    ("unused", "named"), [({"picks": ["Yes", "No"]}, "picks"), ({"opt_a": "Yes", "opt_b": "No"}, "opt_a,opt_b")]
)
def test_options_under_unknown_names_do_not_make_an_open_question(tmp_path, unused, named):
    row = LAMP | {"answer": "B"} | unused
    with pytest.raises(UserError, match=f"--fields options={named}"):
        load(tmp_path, row)
    assert questions(tmp_path, row, fields=[f"options={named}"]) == [YES_NO]
    assert questions(tmp_path, LAMP | {"answer": "B", "source": "web"}) == [Question("On?", accepted=("B",))]


@pytest.mark.parametrize("options", [["1", "4", "6"], ["leaf", "root", "stem"]])
def test_an_index_stored_as_text_is_not_guessed(tmp_path, options):
    row = LAMP | {"options": options, "answer": "1"}
    with pytest.raises(UserError, match="--fields answer_index=answer"):
        load(tmp_path, row)
    assert questions(tmp_path, row, fields=["answer_index=answer"])[0].answer == 1


def test_numbers_are_option_texts_if_the_user_or_another_row_says_so(tmp_path):
    rows = [LAMP | {"options": ["1", "4", "6"], "answer": answer} for answer in "16"]
    assert [question.answer for question in questions(tmp_path, *rows)] == [0, 2]
    assert questions(tmp_path, rows[0], fields=["answer_text=answer"])[0].answer == 0


def test_answers_that_count_from_one_stop_the_load(tmp_path):
    with pytest.raises(UserError, match="count the options from 1"):
        load(tmp_path, *[LAMP | {"options": ["x", "y", "z"], "answer": answer} for answer in (1, 2, 1, 3)])
    with pytest.raises(UserError, match="could count from 0 or from 1"):
        load(tmp_path, LAMP | {"option1": "x", "option2": "y", "answer": 1})


def test_a_list_of_categories(tmp_path):
    asked = {"question": "On?", "choices": ["Yes", "No"], "answer": "No", "category": ["State", "Light"]}
    assert questions(tmp_path, {"image": "a.png", "questions": [asked]})[0].category == "State; Light"


def test_an_unfiltered_list_of_questions_is_not_written_back(tmp_path):
    (example,), _ = load(tmp_path, {"image": "a.png", "qas": [], "qa_list": [["On?", "Yes"]], "category": "lamps"})
    assert (example.questions, example.extra) == ((), {"category": "lamps"})


@pytest.mark.parametrize("elsewhere", ["/mnt/elsewhere/", "D:\\sets\\"])
def test_image_root_finds_an_absolute_path_from_another_machine(tmp_path, elsewhere):
    (tmp_path / "pics/cats").mkdir(parents=True)
    (tmp_path / "pics/cats/a.png").touch()
    (tmp_path / "pics/a.png").touch()
    rows = [{"image": elsewhere + name} for name in ("cats/a.png", "a.png", "dogs/a.png")]
    with pytest.raises(UserError, match="set image_root"):
        load(tmp_path, *rows, check_images=True)
    examples, left_out = load(tmp_path, *rows, check_images=True, image_root=str(tmp_path / "pics"))
    assert [example.image for example in examples] == [str(tmp_path / "pics/cats/a.png"), str(tmp_path / "pics/a.png")]
    assert ["line 3: under image_root, both" in reason for reason in left_out] == [True]


def test_an_accent_may_be_composed_in_one_place_and_not_in_the_other(tmp_path):
    names = ["caf\u00e9.png", "the\u0301.png"]
    for name in names:
        (tmp_path / name).touch()
    examples, _ = load(tmp_path, {"image": "cafe\u0301.png"}, {"image": "th\u00e9.png"}, check_images=True)
    assert [example.image for example in examples] == [str(tmp_path / name) for name in names]


def test_a_bad_coco_annotation_is_left_out(tmp_path):
    images = [{"id": number, "file_name": f"{number}.png"} for number in (1, 2)]
    annotations = [{"image_id": 1, "caption": "One."}, {"image_id": 2}, {"image_id": 9, "caption": "Nine."}]
    examples, left_out = load(tmp_path, {"images": images, "annotations": annotations}, name="coco.json")
    assert [example.captions for example in examples] == [("One.",), ()]
    assert ["annotation 2" in reason or "image_id 9" in reason for reason in left_out] == [True, True]
