from collections import Counter

from helpers import train, write_rows

from support.curation.question_parser import CUT_OFF

KAYAK = "Question: What colour is the kayak?\nA. Red\nB. Blue\nAnswer: B\n"


def test_generated_questions_are_model_labelled_and_train_as_they_are(stage, tiny, data, flags, tmp_path):
    start = KAYAK + "Question: How many?\nA. 1\nB. 2\nAnswer: A\n" + KAYAK + "Question: Why?"
    kept, dropped = stage("generate", data, "--model", tiny("qwen2_5_vl"), "--reply_start", start, "--max_new_tokens=3")
    assert {(row["labelled_by"], len(row["questions"])) for row in kept} == {(tiny("qwen2_5_vl"), 2)}
    assert Counter(row["reason"] for row in dropped) == {"repeated question": 5, CUT_OFF: 5}
    assert (train(flags(train_data=tmp_path / "curated/generate.jsonl")) / "final").is_dir()


def test_a_journal_of_the_first_release_continues(stage, tiny, data, tmp_path):
    arguments = "generate", data, "--model", tiny("qwen2_5_vl"), "--reply_start", KAYAK + "Why?", "--max_new_tokens=3"
    stage(*arguments)
    journal = tmp_path / "curated/.generate.jsonl.progress/rank-0.jsonl"
    write_rows(journal, [["test-0", {"replies": [KAYAK.replace("kayak", "door")]}]])
    kept, _ = stage(*arguments)
    assert ["door" in row["questions"][0]["question"] for row in kept] == [True, False, False, False, False]
