"""Multiple-choice questions out of a model's reply, in the layouts that models write."""

import json
import re
from collections.abc import Iterator
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from support.errors import UserError
from support.readers.options import LABEL, answer_index, split_options, strip_labels

NUMBER = re.compile(r"(?:(?:question|q)\s*(\d*)\s*(?:[.:)]|$)|(\d+)[.:)](?!\d))\s*", re.IGNORECASE)
ANSWER = re.compile(
    r"(?:^[-•\s]*|\s)(?:(?:the\s+)?(?:correct|right)\s+(?:answer|option|choice)|(?:the\s+)?answer)(?:\s+is:?|\s*:)\s*",
    re.IGNORECASE,
)
KEY_HEADING = re.compile(r"^\s*(?:answer key|(?:correct )?answers)\s*(?::|$)", re.IGNORECASE | re.MULTILINE)
KEY_ENTRY = re.compile(r"(\d+)\s*[.:)-]\s*\(?([A-Za-z])\b")
MARKED_RIGHT = re.compile(r"\s*(?:[(\[]correct(?: answer)?[)\]]|[✓✔✅]\ufe0f?)\s*$", re.IGNORECASE)
EXPLANATION = re.compile(r"\s+[-–—(]|(?<=\w\w)\.\s|,?\s(?:as|because|since)\s")
HEADING = re.compile(r"(?:answer )?(?:options|choices):?$|answer with |[-=_]{3,}$|```", re.IGNORECASE)


class Written(NamedTuple):
    text: str
    options: tuple[str, ...]
    answer: int  # -1 if there is a fault
    fault: str


def parse_questions(reply: str) -> list[Written]:
    reply = re.sub(r"<think>.*?</think>", "", reply, flags=re.DOTALL)
    return [checked(*parts) for parts in list(from_json(reply)) or from_text(reply)]


def checked(text: str, options: list[str], answer: str | int) -> Written:
    marked = [index for index, option in enumerate(options) if MARKED_RIGHT.search(option)]
    options = [MARKED_RIGHT.sub("", option).strip() for option in options]
    answer = LETTERS[marked[0]] if answer == "" and len(marked) == 1 else answer
    index, fault = -1, ""
    if not text or not 2 <= len(options) < len(LETTERS) or not all(options):
        fault = "malformed question"
    elif len({option.casefold().rstrip(".") for option in options}) < len(options):
        fault = "repeated options"
    elif answer == "":
        fault = "no answer"
    elif (index := meant_option(answer, options)) < 0:
        fault = "answer is not an option"
    return Written(text, tuple(options), index, fault)


def meant_option(answer: str | int, options: list[str]) -> int:
    if isinstance(answer, int):  # a model may count from 0 or from 1, so a number is taken only as an option's text
        return options.index(str(answer)) if str(answer) in options else -1
    bare = [option.rstrip(".") for option in options]
    answer = re.sub(r"^option\s+", "", answer, flags=re.IGNORECASE)
    # The whole answer first, then without an explanation: "B) Blue - the kayak is ...", "B, as the kayak is ..."
    for attempt in (answer.rstrip("."), EXPLANATION.split(answer)[0]):
        try:
            return answer_index(attempt.strip(), bare)
        except UserError:
            continue
    return -1


def from_json(reply: str) -> Iterator[tuple[str, list[str], str | int]]:
    """Every object with a question, wherever it stands: in a list, under a key, in a code fence, or before a cut."""
    for brace in re.finditer("{", reply):
        try:
            found: dict[str, Any] = json.JSONDecoder().raw_decode(reply, brace.start())[0]
        except ValueError:
            continue
        found = {key.lower(): value for key, value in found.items()}
        if isinstance(found.get("question"), str):
            options = found.get("options") or found.get("choices") or [found[key] for key in "abcde" if key in found]
            options = [options[key] for key in sorted(options)] if isinstance(options, dict) else options
            options = strip_labels([str(option) for option in options]) if isinstance(options, list) else []
            text, options = (found["question"].strip(), options) if options else split_options(found["question"])
            answer = found.get("answer", found.get("correct_answer", ""))
            yield text, options, answer if isinstance(answer, int) else str(answer).strip()


def from_text(reply: str) -> Iterator[tuple[str, list[str], str]]:
    body, *key_text = KEY_HEADING.split(re.sub(r"\*\*|^[ \t]*#+", "", reply, flags=re.MULTILINE), maxsplit=1)
    key = dict(KEY_ENTRY.findall("".join(key_text)))
    for number, lines, answer in blocks(body):
        text, options = split_options("\n".join(lines))
        if options or answer or "?" in text:  # anything else is the model's own remark
            yield text, options, answer or key.get(number, "")


def blocks(body: str) -> Iterator[tuple[str, list[str], str]]:
    """Per question: its number, its lines up to the last option, and its answer."""
    number, answer, awaiting_answer = "", "", False
    lines: list[str] = []
    for line in filter(None, map(str.strip, body.splitlines())):
        if HEADING.match(line):
            continue
        if awaiting_answer:
            answer, awaiting_answer = line, False
            continue
        line, *stated = ANSWER.split(line, maxsplit=1)
        past_options = split_options("\n".join(lines))[1] and not LABEL.match(line)
        past_remark = "?" in line and not number and not LABEL.match(line) and "".join(lines).endswith(":")
        if line and (NUMBER.match(line) or answer or past_options or past_remark):
            yield number, lines, answer
            number, lines, answer = number if not lines else "", [], ""
        while numbered := NUMBER.match(line):  # "1. Question: ..."
            number, line = numbered[1] or numbered[2] or number, line[numbered.end() :]
        lines += [line] if line else []
        if stated and not answer:
            answer, awaiting_answer = stated[0], not stated[0]
    yield number, lines, answer
