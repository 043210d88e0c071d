import pytest

from support.readers.options import split_options

OPTIONS = ["007", "None", "Left, then right"]


@pytest.mark.parametrize("gap", ["\n", " ", "\r\n\r\n  ", "\n\u00a0"])
@pytest.mark.parametrize(
    "label", ["X)", "X.", "(X)", "X:", "- X)", "– X)", "**X.**", "**X**.", "* **X)**", "x)", "(x)"]
)
def test_split_options(label, gap):
    labels = [label.replace("X", letter).replace("x", letter.lower()) for letter in "ABC"]
    text = gap.join(["What does the sign say?", *map(" ".join, zip(labels, OPTIONS))])
    assert split_options(text) == ("What does the sign say?", OPTIONS)


@pytest.mark.parametrize(
    ("text", "stem", "options"),
    [
        ("Which?\nOptions: A: red, B: blue", "Which?", ["red", "blue"]),
        ("Which?\n**A. red**\n**B. blue**", "Which?", ["red", "blue"]),
        ("Is (A) above (B)? (A) yes (B) no", "Is (A) above (B)?", ["yes", "no"]),
        ("Which?\nA. Vitamin B. Surely\nB. Vitamin C.", "Which?", ["Vitamin B. Surely", "Vitamin C."]),
        ("Which? A: (A), B: (B), C: (C)", "Which?", ["(A)", "(B)", "(C)"]),
        ("Which? Options: A: (B), B: (A)", "Which?", ["(B)", "(A)"]),
        ("Which?\nA. Left\nB. Right\nReply with the letter only.", "Which?", ["Left", "Right"]),
        ("Which? (A) Left (B) Right\n\nanswer with a letter", "Which?", ["Left", "Right"]),
        ("Which?\nA. Left\nB. Right\nThe bin is blue.", "Which?\nThe bin is blue.", ["Left", "Right"]),
        ("A. Left\nB. Right\nWhich option fits?", "Which option fits?", ["Left", "Right"]),
        ("Which?\nA. Left\nB. Right of\n   the Bin", "Which?", ["Left", "Right of\n   the Bin"]),
        ("Which?\nA. Left\nB. Right\nD. Ahead", "Which?", ["Left", "Right", "", "Ahead"]),
        ("Which? A) Left B) Right E) Can not answer", "Which?", ["Left", "Right", "", "", "Can not answer"]),
        ("Which? A. Iron B. Vitamin E. Surely", "Which?", ["Iron", "Vitamin E. Surely"]),
        ("Look at plan A. Is it wide?", "Look at plan A. Is it wide?", []),
    ],
)
def test_split_options_tells_labels_from_text(text, stem, options):
    assert split_options(text) == (stem, options)
