"""A scorer's answers to an image's questions, as the records of evaluation and the logs hold them."""

from collections.abc import Callable, Sequence
from typing import Any

from data import Example, Question
from model import generate
from reward import Reading, Scorer, verdict
from support.forks import Fork, map_by_length

Record = dict[str, Any]
Grade = Callable[[str, Sequence[str]], float]  # scores a reply to an open question against the accepted answers
REPLY_TOKENS = 24


def answer_questions(
    scorer: Scorer, examples: Sequence[Example], captions: Sequence[str], grade: Grade
) -> list[Record]:
    """Per image, the scorer's answer and score for each question: the multiple-choice ones, then the open ones."""
    closed = [example.multiple_choice for example in examples]
    opened = [example.open_questions for example in examples]
    choices = scorer.choose(list(zip(captions, closed)))
    replies = write_replies(scorer, list(zip(captions, opened)))
    records = []
    for index, caption in enumerate(captions):
        answers = answer_sheet(closed[index], choices[index])
        for answer, question in zip(answers, closed[index]):
            answer |= {"score": float(answer["verdict"] == "right"), "category": question.category}
        for question, reply in zip(opened[index], replies[index]):
            score = grade(reply, question.accepted)
            answer = {"question": question.text, "answer": " | ".join(question.accepted), "scorer": reply}
            answer |= {"verdict": "right" if score else "wrong", "score": score, "category": question.category}
            answers.append(answer)
        records.append({"answers": answers, "cut": caption in scorer.cut})
    return records


def answer_sheet(questions: Sequence[Question], choices: Sequence[int]) -> list[Record]:
    sheet = []
    for question, choice in zip(questions, choices):
        answer = {"question": question.text, "answer": question.options[question.answer]}
        sheet.append(answer | {"scorer": question.options[choice], "verdict": verdict(question, choice)})
    return sheet


def write_replies(scorer: Scorer, readings: Sequence[Reading]) -> list[list[str]]:
    """Answers to open questions, by batched greedy generation."""
    model = scorer.model

    def first_lines(batch: list[Fork]) -> list[str]:
        tokens, _ = generate(model.hf, batch, max_new_tokens=REPLY_TOKENS)
        texts = map(model.prompter.decode, tokens.tolist())
        return [text.partition("\n")[0].removesuffix(".") for text in texts]

    forks = scorer.forks([(caption, asked) for caption, asked in readings if asked], REPLY_TOKENS)
    replies = iter(map_by_length(first_lines, forks, model.settings.micro_batch_tokens))
    by_reading = []
    for _, asked in readings:
        by_reading.append([next(replies) for _ in asked])
    return by_reading
