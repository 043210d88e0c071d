"""The script behind the docs' counts of false claims."""

from itertools import pairwise

import pytest

from bench.false_claims import Scene, false_claims
from data import load_examples
from support.readers import scenes

SCENE = Scene({"star": "red", "square": "green"}, "BOOK", "pink")


def test_no_reference_caption_is_false_of_its_own_scene_and_each_is_of_the_next(tmp_path):
    examples, _ = load_examples(str(scenes.write_scenes(tmp_path, 20, "test")))
    for example, other in pairwise(examples):
        for caption in example.captions:
            assert not any(false_claims(caption, Scene.of(example)))
            assert any(false_claims(caption, Scene.of(other)))


@pytest.mark.parametrize(
    ("true", "false"),
    [
        ("A red star.", "A green star."),
        ("The square is green.", "The square is red."),
        ("A star on the left and a square on the right.", "A square on the left."),
        ("A star next to the square.", "A star inside the green square."),
        ('The word "Book" is below the star.', 'The word "Book" is in the center of the star.'),
        ('It starts with "B".', 'The word "SUN".'),
        ("BOOK is written in black.", "BOOK is written in red."),
        ("Two shapes.", "Two stars."),
    ],
)
def test_each_kind_is_told_from_its_true_twin(true, false):
    assert not any(false_claims(true, SCENE))
    assert any(false_claims(false, SCENE))
