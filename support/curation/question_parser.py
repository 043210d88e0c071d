"""Multiple-choice questions out of a model's reply, in the layouts that models write."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from support.curation.reasoning import without_reasoning
from support.errors import UserError
from support.readers.options import LABEL, answer_index, split_options, strip_labels

CUT_OFF = "cut off by max_new_tokens"

# "Question:", "Q2." or "2)"
NUMBER = re.compile(r"(?:(?:question|q)\s*(\d*)\s*(?:[.:)]|$)|(\d+)[.:)](?!\d))\s*", re.IGNORECASE)
# "Answer:" or "The correct option is"
ANSWER = re.compile(
    r"(?:^[-•\s]*|\s)(?:(?:the\s+)?(?:correct|right)\s+(?:answer|option|choice)|(?:the\s+)?answer)(?:\s+is\b:?|\s*:)\s*",
    re.IGNORECASE,
)
# "Answer key:" at the end of a reply, and its entries, such as "1. B"
KEY_HEADING = re.compile(r"^\s*(?:answer key|(?:correct )?answers)\s*(?::|$)", re.IGNORECASE | re.MULTILINE)
KEY_ENTRY = re.compile(r"(\d+)\s*[.:)-]\s*\(?([A-Za-z])\b")
# "(correct)" or a tick, after an option
MARKED_RIGHT = re.compile(r"\s*(?:[(\[]correct(?: answer)?[)\]]|[✓✔✅]\ufe0f?)\s*$", re.IGNORECASE)
# What follows the answer in "B) Blue - the kayak is..." or "B, as the kayak is..."
EXPLANATION = re.compile(r"\s+[-–—(]|(?<=\w\w)\.\s|,?\s(?:as|because|since)\s")
# Lines that say nothing: "Options:", a rule or a code fence
HEADING = re.compile(r"(?:answer )?(?:options|choices):?$|answer with |[-=_]{3,}$|```", re.IGNORECASE)
MARKUP = re.compile(r"\*\*|^[ \t]*#+|</?answer>", re.MULTILINE)


class Parts(NamedTuple):
    """A question as the reply has it."""

    text: str
    options: list[str]
    answer: str | int  # "" if none is stated


class Written(NamedTuple):
    text: str
    options: tuple[str, ...]
    answer: int  # -1 if there is a fault
    fault: str


def parse_questions(reply: str, cut_off: bool = False) -> list[Written]:
    reply = without_reasoning(reply)
    in_json = list(from_json(reply))
    if in_json:  # an object that was cut off is not valid JSON, and so is not among them
        return [checked(parts) for parts in in_json]

    found = list(from_text(reply))
    whole = whole_questions(reply) if cut_off else found
    questions = []
    for parts in found:
        if parts in whole:
            questions.append(checked(parts))
        else:
            questions.append(Written(parts.text, tuple(parts.options), -1, CUT_OFF))
    return questions


def whole_questions(cut_reply: str) -> list[Parts]:
    """Those that owe nothing to the last line, whose "Answer: 1" may be the start of "Answer: 12"."""
    finished_lines, _, _ = cut_reply.rpartition("\n")
    found = list(from_text(finished_lines))
    if found and found[-1].answer == "":  # it may have had more options
        found.pop()
    return found


def checked(parts: Parts) -> Written:
    marked = [index for index, option in enumerate(parts.options) if MARKED_RIGHT.search(option)]
    options = [MARKED_RIGHT.sub("", option).strip() for option in parts.options]
    distinct = {option.casefold().rstrip(".") for option in options}

    index, fault = -1, ""
    if not parts.text or not 2 <= len(options) < len(LETTERS) or not all(options):
        fault = "malformed question"
    elif len(distinct) < len(options):
        fault = "repeated options"
    elif parts.answer != "":
        index = meant_option(parts.answer, options)
        fault = "answer is not an option" if index < 0 else ""
    elif len(marked) == 1:
        index = marked[0]
    else:
        fault = "no answer"
    return Written(parts.text, tuple(options), index, fault)


def meant_option(answer: str | int, options: list[str]) -> int:
    """The index of the option that the answer names, or -1."""
    if isinstance(answer, int):  # a model may count from 0 or from 1, so a number is taken only as an option's text
        return options.index(str(answer)) if str(answer) in options else -1
    bare_options = [option.rstrip(".") for option in options]
    answer = re.sub(r"^option\s+", "", answer, flags=re.IGNORECASE)
    unexplained = EXPLANATION.split(answer)[0]
    for attempt in (answer.rstrip("."), unexplained):
        try:
            return answer_index(attempt.strip(), bare_options)
        except UserError:
            continue
    return -1


# Replies in JSON


def from_json(reply: str) -> Iterator[Parts]:
    """Every object with a question, wherever it stands: in a list, under a key, in a code fence, or before a cut."""
    for brace in re.finditer("{", reply):
        try:
            found, _ = json.JSONDecoder().raw_decode(reply, brace.start())
        except ValueError:
            continue
        fields = {name.lower(): value for name, value in found.items()}
        if not isinstance(fields.get("question"), str):
            continue
        text, options = fields["question"].strip(), json_options(fields)
        if not options:
            text, options = split_options(text)
        answer = fields.get("answer", fields.get("correct_answer", ""))
        if not isinstance(answer, int):
            answer = str(answer).strip()
        yield Parts(text, options, answer)


def json_options(fields: dict[str, Any]) -> list[str]:
    options = fields.get("options") or fields.get("choices")
    if not options:
        options = [fields[letter] for letter in "abcde" if letter in fields]
    if isinstance(options, dict):
        options = [options[letter] for letter in sorted(options)]
    if not isinstance(options, list):
        return []
    return strip_labels([str(option) for option in options])


# Replies in text


@dataclass
class Block:
    """The lines of one question up to its last option, or those of a remark."""

    number: str = ""
    lines: list[str] = field(default_factory=list)
    answer: str = ""

    def stem_and_options(self, *more_lines: str) -> tuple[str, list[str]]:
        return split_options("\n".join([*self.lines, *more_lines]))

    def ends_before(self, line: str) -> bool:
        if NUMBER.match(line) or self.answer:
            return True
        if LABEL.match(line):
            return False
        _, options = self.stem_and_options()
        is_remark = not self.number and "".join(self.lines).endswith(":")  # "Here are two questions:"
        return bool(options) or (is_remark and "?" in line)

    def add(self, line: str) -> None:
        numbered = NUMBER.match(line)
        if numbered:
            self.number = numbered[1] or numbered[2] or self.number
            self.add(line[numbered.end() :])  # which may be numbered again, as in "1. Question: ..."
        elif line:
            self.lines.append(line)


def from_text(reply: str) -> Iterator[Parts]:
    body, *key_text = KEY_HEADING.split(MARKUP.sub("", reply), maxsplit=1)
    key = dict(KEY_ENTRY.findall("".join(key_text)))
    for block in blocks(body):
        text, options = block.stem_and_options()
        if options or block.answer or "?" in text:  # anything else is the model's own remark
            yield Parts(text, options, block.answer or key.get(block.number, ""))


def blocks(body: str) -> Iterator[Block]:
    block = Block()
    awaiting_answer = False  # after a bare "Answer:"
    for line in body.splitlines():
        line = line.strip()
        if not line or HEADING.match(line):
            continue
        if awaiting_answer:
            block.answer, awaiting_answer = line, False
            continue
        line, answer = split_answer(line, block)
        if line and block.ends_before(line):
            yield block
            block = Block(number="" if block.lines else block.number)
        block.add(line)
        if answer is not None and not block.answer:
            block.answer = answer
            awaiting_answer = not answer
    yield block


def split_answer(line: str, block: Block) -> tuple[str, str | None]:
    """The line up to the answer that it states, and that answer. A stem or an option may say "answer is" too."""
    for found in ANSWER.finditer(line):
        before, answer = line[: found.start()], line[found.end() :]
        if not before:
            is_statement = not answer.endswith("?")
        else:
            starts_anew = block.ends_before(before)
            _, options = split_options(before) if starts_anew else block.stem_and_options(before)
            words = found[0].strip()
            after_options = bool(options) and all(options)
            is_statement = after_options and (words[0].isupper() or words.endswith(":") or len(answer) <= 3)
        if is_statement:
            return before, answer
    return line, None
