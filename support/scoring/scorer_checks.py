"""Whether a scorer can do its job. One that cannot still gives numbers, and they are noise."""

from collections.abc import Sequence

from data import Example, Question
from reward import Scorer
from support.errors import UserError
from support.readers import scenes

LEAST_ACCURACY = (1 / 4 + 1) / 2  # halfway from chance to perfect
SAMPLED_QUESTIONS = 1000
MOST_ILLEGIBLE = 0.1


def reading_fault(scorer: Scorer) -> str:
    """Tries it on captions that state the answer. Empty if it passes."""
    readings = []
    for caption, text, options, answer in scenes.stated_facts(48):
        readings.append((caption, (Question(text, options, answer),)))
    right = [choice == question.answer for (_, [question]), [choice] in zip(readings, scorer.choose(readings))]
    accuracy = sum(right) / len(right)
    if accuracy >= LEAST_ACCURACY:
        return ""
    return (
        f"{scorer.model.name} gets {accuracy:.2f} right from captions that state the answer "
        f"(chance is 0.25, and {LEAST_ACCURACY} is needed)"
    )


def require_reading(scorer: Scorer, examples: Sequence[Example], consequence: str) -> None:
    """Both checks, for training."""
    require_legible(scorer, examples)
    fault = reading_fault(scorer)
    if fault:
        raise UserError(f"setting {scorer.model.role}: {fault}, so {consequence}. Use a stronger one")


def require_legible(scorer: Scorer, examples: Sequence[Example]) -> None:
    """Refuses questions in a script that the scorer's vocabulary lacks, as flan-t5's does Chinese."""
    questions: list[Question] = []
    for example in examples:
        questions += example.questions
    sample = questions[:: 1 + len(questions) // SAMPLED_QUESTIONS]
    illegible = [question for question in sample if not is_legible(scorer, question)]
    if len(illegible) > MOST_ILLEGIBLE * len(sample):
        raise UserError(
            f"setting {scorer.model.role}: {scorer.model.name} has no tokens for {len(illegible) / len(sample):.0%} "
            f"of the questions, such as {illegible[0].text!r}, so its answers would be noise. Use one that has"
        )


def is_legible(scorer: Scorer, question: Question) -> bool:
    tokenizer = scorer.model.prompter.tokenizer
    if tokenizer.unk_token_id is None:
        return True
    for text in (question.text, " ".join(question.options or question.accepted)):
        tokens = tokenizer.encode(text, add_special_tokens=False)
        known = tokenizer.decode([token for token in tokens if token != tokenizer.unk_token_id])
        if letters(known) < letters(text) / 2:
            return False
    return True


def letters(text: str) -> int:
    return sum(character.isalnum() for character in text)
