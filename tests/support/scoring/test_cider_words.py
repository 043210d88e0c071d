import pytest

from support.scoring.cider import Cider, can_split_words, words


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A man's well-fed dog, _sitting_.", ["a", "man", "'s", "well-fed", "dog", "sitting"]),
        ("एक लाल किताब।", ["एक", "लाल", "किताब"]),
        ("கருப்பு நாய்", ["கருப்பு", "நாய்"]),
        ("cafe\u0301s \u2764\ufe0f", ["cafe\u0301s"]),
    ],
)
def test_words(text, expected):
    assert words(text) == expected


@pytest.mark.parametrize(
    ("captions", "references"),
    [
        (["मेरी नीली नाव", "सफ़ेद बिल्ली"], ["मेरी नाली नींव", "सफ़ेद बल्ला"]),
        (["แมว สีดำ", "หมา ตัวใหญ่"], ["แมว สีดี", "หมู ตัวใหญ่"]),
    ],
)
def test_words_that_differ_in_their_marks_score_as_in_pycocoevalcap(captions, references):
    theirs = pytest.importorskip("pycocoevalcap.cider.cider").Cider()
    groups = [[reference] for reference in references]
    _, expected = theirs.compute_score(dict(enumerate(groups)), {0: captions[:1], 1: captions[1:]})
    ours = Cider(groups, count_end=False)
    assert list(map(ours.score, captions, groups)) == pytest.approx(list(expected))


def test_can_split_words():
    assert not any(map(can_split_words, ["一只黑色的狗。", "แมวสีดำ", "黒い犬がいます", "一辆 BMW 停在路边"]))
    assert all(map(can_split_words, ["A dog.", "एक लाल किताब", "검은 개", "A red sign that says 出口.", ""]))
