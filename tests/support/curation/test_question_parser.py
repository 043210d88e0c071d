import pytest

from support.curation.question_parser import CUT_OFF, parse_questions

KAYAK, BOATS = ("What colour is the kayak?", ("Red", "Blue"), 1, ""), ("How many boats?", ("1", "2", "3"), 0, "")
LAYOUTS = [
    "Question: What colour is the kayak?\nA. Red\nB. Blue\nAnswer: B\n\nQuestion: How many boats?\nA. 1\n"
    "B. 2\nC. 3\nAnswer: A",
    "Here are two questions:\n\n#### 1. **What colour is the kayak?**\n   - A) Red\n   - B) Blue\n\n"
    "**Answer:** B) Blue\n------\n"
    "#### 2. **How many boats?**\n   - A) 1\n   - B) 2\n   - C) 3\n\n**Answer:** A) 1\n\nI hope that these help!",
    "Q1: What colour is the kayak? (a) Red (b) Blue Answer: b\nQ2: How many boats? (a) 1 (b) 2 (c) 3 Answer: (a)",
    "**Question 1:**\nWhat colour is the kayak?\nOptions:\nA: Red\nB: Blue\nCorrect answer: Blue.\n"
    "Explanation: it is blue.\n"
    "**Question 2:**\nHow many boats?\nChoices:\nA: 1\nB: 2\nC: 3\nThe correct answer is A, as there is one.",
    "1. What colour is the kayak?\nA) Red\nB) Blue\n2. How many boats?\nA) 1\nB) 2\nC) 3\n\nAnswer key:\n1. B\n2. A",
    "Sure:\nWhat colour is the kayak?\nA) Red\nB) Blue (correct)\nHow many boats?\nA) 1 ✓\nB) 2\nC) 3",
    "<think>A? B?</think>1. Question: What colour is the kayak?\r\nA. Red\r\nB. Blue\r\n"
    "Answer with the letter.\r\nAnswer:\r\nB. Blue\r\n"
    "2. Question: How many boats?\r\nA. 1\r\nB. 2\r\nC. 3\r\nAnswer: Option A",
    '```json\n{"questions": [{"question": "What colour is the kayak?", "options": {"A": "Red", "B": "Blue"}, '
    '"answer": "B"},'
    '{"Question": "How many boats?", "choices": ["A. 1", "B. 2", "C. 3"], "correct_answer": 1}, {"question": "Cut o',
]


@pytest.mark.parametrize("reply", LAYOUTS, ids=range(len(LAYOUTS)))
def test_the_layouts_that_models_write(reply):
    assert parse_questions(reply) == [KAYAK, BOATS]


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        ("Question: What is it?\nAnswer: a boat", "malformed question"),
        ("Question: Colour?\nA. Red\nB. red.\nAnswer: A", "repeated options"),
        ("Question: Colour?\nA. Red\nB. Blue", "no answer"),
        ("Question: Colour?\nA. Red\nB. Blue\nAnswer: E", "answer is not an option"),
        ("Question: Colour?\nA. Red\nB. Blue\nAnswer: A) Blue", "answer is not an option"),
        ("Question: Colour?\nA. Red\nB. Blue\nAnswer: A. Blue", "answer is not an option"),
        ("Question: Colour?\nA. Red\nB. Blue\nAnswer: A, B", "answer is not an option"),
    ],
)
def test_a_faulty_question_is_named(reply, fault):
    assert [written.fault for written in parse_questions(reply)] == [fault]


@pytest.mark.parametrize(
    ("stem", "option"),
    [
        ("In the poll, which answer is the most common?", "Unsure"),
        ("The correct answer is circled. What does it say?", "Unsure"),
        ("What does the box marked Answer: hold?", "Unsure"),
        ("What does the form say?", "The answer is not shown"),
        ("What does the form say?", "No answer is given"),
    ],
)
@pytest.mark.parametrize("start", ["", "Question: ", "1. "])
def test_a_stem_or_an_option_may_speak_of_an_answer(start, stem, option):
    question = f"{start}{stem}\nA. Yes\nB. No\nC. {option}\nD. Refused\nAnswer: B\n"
    assert parse_questions(question * 2) == [(stem, ("Yes", "No", option, "Refused"), 1, "")] * 2


DRAFT = "Question: What colour is the kayak?\nA. Red\nB. Blue\nAnswer: A\n"
FINAL = DRAFT.replace("Answer: A", "Answer: B")


@pytest.mark.parametrize(
    "reply",
    [
        f"<think>{DRAFT}</think>{FINAL}",
        f"A first try.\n{DRAFT}No.\n</think>\n\n{FINAL}",
        f"<thinking>{DRAFT}</thinking><answer>{FINAL.strip()}</answer>",
        f"◁think▷{DRAFT}◁/think▷{FINAL}",
        f"{FINAL}[THINK]{DRAFT}",
    ],
    ids=range(5),
)
def test_reasoning_is_never_a_label(reply):
    assert parse_questions(reply) == [KAYAK]


@pytest.mark.parametrize(
    ("ending", "faults"),
    [
        ("Question: How many?\nA. 1\nB. 12\nAnswer: 1", [CUT_OFF]),
        ("Question: How many?\nA. 1 (correct)\nB. 12\n", [CUT_OFF]),
        ("Question: How ma", []),
    ],
)
def test_only_the_question_that_was_cut_is_lost(ending, faults):
    first, *others = parse_questions(FINAL + ending, cut_off=True)
    assert first == KAYAK
    assert [written.fault for written in others] == faults
