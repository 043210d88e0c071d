"""Lettered options and their answers, as people and models write them."""

import re
from collections.abc import Sequence
from itertools import pairwise
from string import ascii_uppercase as LETTERS

from support.errors import UserError

# "A)", "A.", "A:" or "(A)", in either case, perhaps in bold and after a bullet.
_LABEL = r"(?:[-–—*•][^\S\n]+)?(?:\*\*)?\(?(?P<letter>[A-Za-z])(?:\*\*)?(?P<mark>\)[.:]?|[.:](?=[\s*]|$))(?:\*\*)?"
LABEL = re.compile(_LABEL)
LABEL_ON_NEW_LINE = re.compile(r"^[^\S\n]*" + _LABEL, re.MULTILINE)
LABEL_IN_LINE = re.compile(r"(?<!\S)" + _LABEL)
OPTIONS_HEADING = re.compile(r"\**\b(options|choices)\**:\**$", re.IGNORECASE)
HOW_TO_REPLY = re.compile(r"\b(answer|reply|respond|select|choose|pick|letter|options?|choices?)\b", re.IGNORECASE)
ABSTENTIONS = ("can not answer based on the caption", "cannot answer based on the caption", "can not answer")
PLACES = {letter: index % len(LETTERS) for index, letter in enumerate(LETTERS + LETTERS.lower())}

Run = list[re.Match[str]]  # the labels A, B... of one list of options


def split_options(text: str) -> tuple[str, list[str]]:
    """The stem and the options of a question that carries them in its text; no options if it has fewer than two.

    A letter that is skipped gets "", so that each option stays at its letter's index.
    """
    labels = _longest_run(LABEL_ON_NEW_LINE, text) or _longest_run(LABEL_IN_LINE, text)
    if not labels:
        return text.strip(), []
    stem = text[: labels[0].start()].strip()
    if stem.endswith((":", "*")):
        stem = OPTIONS_HEADING.sub("", stem).strip()

    options = [text[label.end() : following.start()].strip() for label, following in pairwise(labels)]
    if all(option.endswith((",", ";")) for option in options):  # "A: red, B: blue"
        options = [option[:-1].rstrip() for option in options]
    last, lines_after = _last_option(text, labels[-1], options)
    options.append(last)
    for line in lines_after:
        if "?" in line or not HOW_TO_REPLY.search(line):  # our prompts say themselves how to reply
            stem = f"{stem}\n{line}".strip()

    by_letter = [""] * (_place(labels[-1]) + 1)
    for label, option in zip(labels, options):
        if option.count("**") == 1:  # the end of "**A. red**"
            option = option.removesuffix("**")
        by_letter[_place(label)] = option
    return stem, by_letter


def _place(label: re.Match[str]) -> int:
    return PLACES[label["letter"]]


def _longest_run(pattern: re.Pattern[str], text: str) -> Run:
    """Labels A, B... in one style. The last run wins a tie, since a stem may mention "(A)" and "(B)" too."""
    runs: list[Run] = []
    for label in pattern.finditer(text):
        for run in runs:
            if _continues(run, label):
                run.append(label)
        if label["letter"] in "Aa":
            runs.append([label])

    longest: Run = []
    for run in runs:
        if len(run) < max(2, len(longest)):
            continue
        if not longest or not _is_text_of(longest, run):
            longest = run
    return longest


def _continues(run: Run, label: re.Match[str]) -> bool:
    previous = run[-1]
    if label["mark"] != previous["mark"]:
        return False
    step = ord(label["letter"]) - ord(previous["letter"])
    if step == 1:
        return True
    if len(run) < 2 or not 1 < step <= 4:
        return False
    # A letter may be skipped where the label cannot be mere text, as "Vitamin E." could.
    rest = label.string[label.end() :].lstrip().lower()
    return label.re is LABEL_ON_NEW_LINE or rest.startswith(ABSTENTIONS)


def _is_text_of(outer: Run, inner: Run) -> bool:
    """As "(A)" and "(B)" are in "A: (A), B: (B)"."""
    for label, other in zip(outer, inner):
        if other.start() < label.end() or label.string[label.end() : other.start()].strip():
            return False
    return True


def _last_option(text: str, label: re.Match[str], earlier: list[str]) -> tuple[str, list[str]]:
    """The last option, and the lines after it, which no label sets apart."""
    rest = text[label.end() :].strip()
    if "\n" not in rest:
        return rest, []
    lines = rest.split("\n")
    others_wrap = any("\n" in option for option in earlier)
    label_indent = _indent(label[0])
    count = 1
    for line in lines[1:]:
        is_instruction = HOW_TO_REPLY.search(line) and _indent(line) <= label_indent
        wraps = others_wrap or line[:1].islower() or _indent(line) > label_indent
        if is_instruction or not wraps or not line.strip():
            break
        count += 1
    after = [line.strip() for line in lines[count:] if line.strip()]
    return "\n".join(lines[:count]).strip(), after


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def strip_labels(options: list[str]) -> list[str]:
    """Removes "A) ", "B) "... where every option carries its own letter."""
    stripped = []
    for letter, option in zip(LETTERS, options):
        if option.startswith(letter + ") "):  # by far the commonest form, and quicker than the pattern
            stripped.append(option[3:].strip())
            continue
        label = LABEL.match(option)
        if not label or label["letter"].upper() != letter or label.end() == len(option):
            return options
        stripped.append(option[label.end() :].strip())
    return stripped + options[len(LETTERS) :]


def protect_labels(options: list[str]) -> list[str]:
    """The inverse of strip_labels, so that "A. Lincoln" and "B. Obama" keep their initials when read back."""
    if strip_labels(options) == options:
        return options
    return [f"{letter}) {option}" for letter, option in zip(LETTERS, options)]


def names_an_option(answer: str | int, options: list[str]) -> bool:
    """Whether the answer has the form of a choice, be it a valid one or not."""
    if isinstance(answer, int):
        return 0 <= answer < len(options)
    if not answer:
        return False
    return bool(_answer_label(answer)) or answer.casefold() in map(str.casefold, options)


def _answer_label(answer: str) -> re.Match[str] | None:
    if len(answer) == 1:
        answer += ")"
    return LABEL.match(answer)


def answer_index(answer: str | int, options: Sequence[str]) -> int:
    """Which option a letter, an option's text, both ("B) Blue") or a 0-based integer names."""
    if isinstance(answer, str) and len(answer) == 1 and answer in LETTERS[: len(options)]:
        return LETTERS.index(answer)  # a capital is a letter even if some option reads the same
    meant = _by_text(str(answer), options)
    if isinstance(answer, int):
        if 0 <= answer < len(options):
            meant.add(answer)
    elif not (answer in options and answer.startswith("(") and answer.islower()):  # a figure's panel, such as "(b)"
        meant |= _by_label(answer, options)

    if not meant:
        raise UserError(f"the answer {answer!r} is neither the letter nor the text of an option in {list(options)}")
    if len(meant) > 1:
        letters = " or ".join(LETTERS[index : index + 1] for index in sorted(meant))
        problem = f"the answer {answer!r} is ambiguous, as it could mean option {letters}"
        raise UserError(f"{problem}: write the capital letter")
    return meant.pop()


def _by_text(answer: str, options: Sequence[str]) -> set[int]:
    exact = {index for index, option in enumerate(options) if option == answer}
    if exact:
        return exact
    return {index for index, option in enumerate(options) if option.casefold() == answer.casefold()}


def _by_label(answer: str, options: Sequence[str]) -> set[int]:
    label = _answer_label(answer)
    if not label or _place(label) >= len(options):
        return set()
    index = _place(label)
    text = answer[label.end() :].strip()
    if text and text.casefold() != options[index].casefold():
        return set()
    return {index}
