"""Examples back to rows of our layout."""

from pathlib import Path
from typing import TYPE_CHECKING

from support.images import image_as_text
from support.readers.fields import Fields
from support.readers.options import LETTERS, protect_labels

if TYPE_CHECKING:
    from data import Example, Question


def to_row(example: "Example", folder: Path) -> Fields:
    """The example in our layout, for a file in `folder`, followed by its extra fields. Ours are omitted if empty."""
    row = _filled(
        id=example.id,
        image=image_as_text(example.image, folder),
        questions=[_question_row(question) for question in example.questions],
        captions=list(example.captions),
        labelled_by=example.labelled_by,
        split=example.split,
    )
    for name, value in example.extra.items():
        row.setdefault(name, value)
    return row


def _question_row(question: "Question") -> Fields:
    return _filled(
        question=question.text,
        options=protect_labels(list(question.options)),
        answer=LETTERS[question.answer] if question.options else list(question.accepted),
        category=question.category,
    )


def _filled(**fields: object) -> Fields:
    return {name: value for name, value in fields.items() if value}
