import pytest

from support.scoring.text_metrics import anls, relaxed_accuracy


@pytest.mark.parametrize("grade", [relaxed_accuracy, anls])
def test_a_final_full_stop_makes_no_difference_on_either_side(grade):
    for reply, accepted in [("U.K.", "U.K."), ("U.K", "U.K."), ("u.k.", "U.K"), ("Apple Inc", "Apple Inc.")]:
        assert grade(reply, [accepted]) == 1
    assert grade("", ["."]) == 0


def test_a_decimal_point_counts():
    assert [relaxed_accuracy(reply, ["1.5"]) for reply in ("1.5.", "15", ".15")] == [1, 0, 0]
