"""Lettered options and their answers, as people and models write them."""

import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

from support.errors import UserError

# "A)", "A.", "A:" or "(A)", in either case, perhaps in bold and after a bullet.
_LABEL = r"(?:[-–—*•][^\S\n]+)?(?:\*\*)?\(?(?P<letter>[A-Za-z])(?:\*\*)?(?P<mark>\)[.:]?|[.:](?=[\s*]|$))(?:\*\*)?"
LABEL = re.compile(_LABEL)
LABEL_ON_NEW_LINE = re.compile(r"^[^\S\n]*" + _LABEL, re.MULTILINE)
LABEL_IN_LINE = re.compile(r"(?<!\S)" + _LABEL)
OPTIONS_HEADING = re.compile(r"\**\b(options|choices)\**:\**$", re.IGNORECASE)

# "All of the above", "the first two options", "neither of the previous answers"
BY_PLACE = re.compile(
    r"\b(?:(?:all|none|both|neither|either|any|each|one|two|three) (?:of )?(?:the )?(?:above|below)(?! \w)"
    r"|the (?:above|foregoing|former|latter)\b|of the (?:below|preceding|previous|following)\b"
    r"|(?:above|preceding|previous|first|second|third|last)(?: two| three)? (?:option|answer|choice)s?\b"
    r"|(?:option|answer|choice)s? (?:above|below|\(?[a-h1-9]\b(?! \w{4}))|(?:all|none) above are\b)"
    r"|以上[都均皆全]|上述",
    re.IGNORECASE,
)
# An option is about letters if nothing else is left of it without these words: "Both A and B", "(a), (c) only"
LINKING_WORDS = re.compile(
    r"\b(?:both|and|or|n?either|nor|only|not|but|all|none|of|except|same|as|is|are|options?|answers?|choices?"
    r"|(?:in)?correct|true|false|right|wrong)\b|[和与或都]",
    re.IGNORECASE,
)


def refers_to_others(options: Sequence[str]) -> bool:
    """Whether some option names other options by their letter or their place."""
    letters = set(LETTERS[: len(options)])
    for option in options:
        if BY_PLACE.search(option):
            return True
        named = re.findall(r"\w+", LINKING_WORDS.sub(" ", option).upper())
        is_phrase = len(re.findall(r"\w+", option)) > 1 or len(named) > 1  # a lone "B" is a label in the image
        if named and is_phrase and letters.issuperset(named):
            return True
    return False


def split_options(text: str) -> tuple[str, list[str]]:
    """The stem and the options of a question that carries them in its text; no options if it has fewer than two."""
    labels = _longest_run(LABEL_ON_NEW_LINE, text) or _longest_run(LABEL_IN_LINE, text)
    if not labels:
        return text.strip(), []
    ends = [label.start() for label in labels[1:]] + [len(text)]
    options = [text[label.end() : end].strip() for label, end in zip(labels, ends)]
    if all(option.endswith((",", ";")) for option in options[:-1]):  # "A: red, B: blue"
        options[:-1] = [option[:-1].rstrip() for option in options[:-1]]
    options = [option if option.count("**") != 1 else option.removesuffix("**") for option in options]  # "**A. red**"
    return OPTIONS_HEADING.sub("", text[: labels[0].start()].strip()).strip(), options


def _longest_run(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """Labels A, B... in one style. The last run wins a tie, since a stem may mention "(A)" and "(B)" too."""
    runs: list[list[re.Match[str]]] = []
    for label in pattern.finditer(text):
        if label["letter"] in "Aa":
            runs.append([label])
        for run in runs:
            if ord(label["letter"]) == ord(run[0]["letter"]) + len(run) and label["mark"] == run[0]["mark"]:
                run.append(label)
    return max((run for run in reversed(runs) if len(run) > 1), key=len, default=[])


def strip_labels(options: list[str]) -> list[str]:
    """Removes "A) ", "B) "... where every option carries its own letter."""
    stripped = []
    for letter, option in zip(LETTERS, options):
        label = LABEL.match(option)
        if not label or label["letter"].upper() != letter or label.end() == len(option):
            return options
        stripped.append(option[label.end() :].strip())
    return stripped + options[len(LETTERS) :]


def names_an_option(answer: str | int, options: list[str]) -> bool:
    """Whether the answer has the form of a choice, be it a valid one or not."""
    if isinstance(answer, int):
        return 0 <= answer < len(options)
    return bool(_answer_label(answer)) or answer.casefold() in map(str.casefold, options)


def _answer_label(answer: str) -> re.Match[str] | None:
    return LABEL.match(answer + ")" if len(answer) == 1 else answer)


def answer_index(answer: str | int, options: Sequence[str]) -> int:
    """Which option a letter, an option's text, both ("B) Blue") or a 0-based integer names."""
    if isinstance(answer, str) and len(answer) == 1 and answer in LETTERS[: len(options)]:
        return LETTERS.index(answer)  # a capital is a letter even if some option reads the same
    text = str(answer)
    meant = {index for index, option in enumerate(options) if option == text}
    meant = meant or {index for index, option in enumerate(options) if option.casefold() == text.casefold()}
    if isinstance(answer, int):
        meant |= {answer} if 0 <= answer < len(options) else set()
    elif label := _answer_label(text):
        index, rest = LETTERS.index(label["letter"].upper()), text[label.end() :].strip()
        if index < len(options) and rest.casefold() in ("", options[index].casefold()):
            meant.add(index)
    if len(meant) > 1:
        letters = " or ".join(LETTERS[index] for index in sorted(meant))
        raise UserError(
            f"the answer {answer!r} is ambiguous, as it could mean option {letters}: write the capital letter"
        )
    if not meant:
        raise UserError(f"the answer {answer!r} is neither the letter nor the text of an option in {list(options)}")
    return meant.pop()


def protect_labels(options: list[str]) -> list[str]:
    """The inverse of strip_labels, so that "A. Lincoln" and "B. Obama" keep their initials when read back."""
    if strip_labels(options) == options:
        return options
    return [f"{letter}) {option}" for letter, option in zip(LETTERS, options)]
