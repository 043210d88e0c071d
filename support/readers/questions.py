"""A row's questions, each with its options and its answer checked."""

from collections import Counter
from functools import lru_cache
from typing import Any, NamedTuple

from support.errors import UserError
from support.readers.fields import ANSWER, OPTIONS, QUESTIONS, Fields, Renames, named_fields, take
from support.readers.left_out import Tally
from support.readers.options import ABSTENTIONS, LETTERS, answer_index, names_an_option, split_options, strip_labels
from support.readers.values import MISSING, as_list, as_optional_text, as_text, parse_literal

MAX_OPTIONS = 25  # the last letter is for the reward's own "Can not answer", which replaces any stored one
NUMBER_ADVICE = "Write letters, or pass --fields answer_index=answer (0 is the first option) or answer_text=answer"
Answer = str | int | list[str]  # as written; "" if there is none


class ReadQuestion(NamedTuple):
    """The fields of `data.Question`."""

    text: str
    options: tuple[str, ...]
    answer: int
    accepted: tuple[str, ...]
    category: str


class QuestionReader:
    """One for each source, since only the whole of it can show what its numbers mean."""

    def __init__(self, renames: Renames, tally: Tally) -> None:
        self.renames = renames
        self.tally = tally
        self.answers: Counter[str] = Counter()  # how many of each form

    def take_questions(self, fields: Fields, where: str) -> list[ReadQuestion]:
        """A bad question is left out. If all are bad, so is the row."""
        listed = _take_listed(fields)
        if listed is None:
            return self._take_own_question(fields)
        questions = []
        faults = []
        for number, written in enumerate(listed, 1):
            try:
                questions += self._read(self.renames.apply(_question_fields(written)), is_row=False)
            except UserError as error:
                faults.append(f"question {number}: {error}")
        if faults and len(faults) == len(listed):
            raise UserError(faults[0])
        for fault in faults:
            self.tally.add_bad("question", f"{where}: {fault}")
        self.tally.good["question"] += len(listed) - len(faults)
        return questions

    def _take_own_question(self, fields: Fields) -> list[ReadQuestion]:
        """For a row that is itself one question, as in a table."""
        for name in ("question", *ANSWER):
            if fields.get(name) not in (None, ""):
                return self._read(fields, is_row=True)
        return []

    def _read(self, fields: Fields, is_row: bool) -> list[ReadQuestion]:
        """The question, or nothing if it has no answer."""
        text = as_text(fields.pop("question", None))
        if not text:
            advice = "Name it with --fields question=NAME, or read answers as captions with --fields captions=answer"
            raise UserError(f'no "question" among the filled fields ({filled(fields)}). {advice}')
        answer = _tidy_answer(take(fields, ANSWER))
        options, answer = _take_options(fields, answer)
        if answer == "":
            answer = _take_explicit_answer(fields, options)
        if not options and is_row:
            answer = _accepted_in_a_cell(answer)
        if not options and not isinstance(answer, list):
            stem, carried = split_options(text)
            if carried and names_an_option(answer, carried):  # an open question may have parts (a) and (b) too
                text, options = stem, carried
        if "hint" in fields:
            hint = as_optional_text(fields.pop("hint"))
            text = f"{hint}\n{text}".lstrip()
        category = _category(fields.pop("category")) if "category" in fields else ""

        if answer == "" or answer == []:
            unused = f" (with the unused fields {filled(fields)})" if filled(fields) and not is_row else ""
            self.tally.left_out[f"questions without an answer{unused}"] += 1
            return []
        if not options:
            _check_is_open(answer, fields)
            accepted = answer if isinstance(answer, list) else [str(answer)]
            return [ReadQuestion(text, (), -1, tuple(accepted), category)]
        self.renames.seen.add("options")  # be it in columns or in the text
        offered, index = self._choice(options, answer)
        if index < 0:
            self.tally.left_out["questions without an answer"] += 1
            return []
        return [ReadQuestion(text, offered, index, (), category)]

    def _choice(self, options: list[str], answer: Answer) -> tuple[tuple[str, ...], int]:
        """The options that are offered, and the answer's index among them: -1 for a stored "Can not answer"."""
        if isinstance(answer, list):
            if len(answer) > 1:
                raise UserError(f"a question with options takes one answer, not {answer}")
            answer = answer[0]
        kept = [option for option in options if option and option.lower() not in ABSTENTIONS]
        if not 2 <= len(kept) <= MAX_OPTIONS:
            raise UserError(f"needs 2 to {MAX_OPTIONS} options, and has {len(kept)}")
        self._count_form(answer, options)
        index = answer_index(answer, options)
        if not options[index]:
            raise UserError(f"the answer {answer!r} names an empty option")
        if len(kept) < len(options):
            if options[index] not in kept:
                return (), -1
            index = sum(option in kept for option in options[:index])
        return tuple(kept), index

    def _count_form(self, answer: str | int, options: list[str]) -> None:
        self.answers["all"] += 1
        if isinstance(answer, int):
            if answer == 0:
                self.answers["zero"] += 1
            elif answer == len(options) and str(answer) not in options:
                self.answers["one past the end"] += 1
        elif answer.isdecimal() and len(answer) <= 2:
            number = int(answer)
            could_be_index = number < len(options) or (number == len(options) and answer not in options)
            if could_be_index:
                self.answers["index as text"] += 1
            if could_be_index and options[number : number + 1] != [answer]:
                self.answers["other option as text"] += 1

    def check_numbers(self, source: str) -> None:
        """Leaving out the rows that reveal such a mistake would leave all the others misread."""
        if self.answers["one past the end"] and not self.answers["zero"]:
            raise UserError(f"{source}: its answers seem to count the options from 1. Write letters, or count from 0")
        if self.answers["other option as text"] and self.answers["index as text"] == self.answers["all"]:
            problem = "every answer is a number stored as text, which could be an option's index or its text"
            raise UserError(f"{source}: {problem}. {NUMBER_ADVICE}")


def filled(fields: Fields) -> str:
    return ", ".join(name for name, value in fields.items() if value not in (None, ""))


def _take_listed(fields: Fields) -> list[Any] | None:
    listed = take(fields, QUESTIONS)
    if listed is None and "reward_model" in fields:  # verl's
        reward_model = named_fields(parse_literal(fields.pop("reward_model")))
        listed = reward_model.get("ground_truth")
    if listed is None:
        return None
    for name in (*QUESTIONS, "reward_model"):
        fields.pop(name, None)  # kept as an extra, an unfiltered list would come back once curation empties ours
    return as_list(listed)


def _question_fields(written: Any) -> Fields:
    if isinstance(written, dict) or not isinstance(written, list | tuple) or len(written) != 2:
        return named_fields(written, "questions in valid JSON or Python")
    return {"question": written[0], "answer": written[1]}


def _tidy_answer(answer: Any) -> Answer:
    if type(answer) is int:  # not a bool
        return answer
    if isinstance(answer, list):
        return list(filter(None, map(as_text, answer)))
    return as_text(answer)


def _take_explicit_answer(fields: Fields, options: list[str]) -> Answer:
    """`answer_index` and `answer_text` say what a number means. Each becomes the letter, which is never in doubt."""
    index = _tidy_answer(fields.pop("answer_index", None))
    if index != "":
        places = dict(zip(map(str, range(len(options))), LETTERS))
        if options and str(index).isdecimal() and str(index) not in places:
            raise UserError(f"the answer_index {index} is not among 0 to {len(options) - 1}")
        return places.get(str(index), index)
    text = _tidy_answer(fields.pop("answer_text", None))
    if text != "" and options[:MAX_OPTIONS].count(str(text)) == 1:
        return LETTERS[options.index(str(text))]
    return str(text) if isinstance(text, int) else text


def _accepted_in_a_cell(answer: Answer) -> Answer:
    """A table holds a list of accepted answers as text."""
    accepted = parse_literal(answer)
    if isinstance(accepted, list) and all(isinstance(item, str | int | float) for item in accepted):
        return _tidy_answer(accepted)
    return answer


def _category(category: Any) -> str:
    if isinstance(category, list):
        return "; ".join(map(as_text, category))
    return as_optional_text(category)


def _take_options(fields: Fields, answer: Answer) -> tuple[list[str], Answer]:
    """The options, with "" for an unused place, and the answer, which is "" if it is such a place's "nan"."""
    listed = parse_literal(take(fields, OPTIONS))
    if isinstance(listed, list | tuple):
        options = strip_labels(list(map(as_text, listed)))
        if options.count(MISSING) < 2:  # a list needs no padding, so a lone "nan" is meant
            return options, answer
    elif listed is None:
        options = _take_columns(fields, answer)
    else:
        by_letter = named_fields(listed, "a list of options")
        options = _take_columns(by_letter, answer)
        if by_letter:
            raise UserError(f"the options are {listed!r:.60}, not a list or an object with the keys A, B...")
    if not options:
        return options, answer

    for index in reversed(range(min(len(options), len(LETTERS)))):
        if options[index] not in (MISSING, "") or answer in (index, LETTERS[index], LETTERS[index].lower()):
            break
        options[index] = ""
    if not any(options):
        return [], answer
    if answer == MISSING and MISSING not in options:
        return options, ""
    return options, answer


def _take_columns(fields: Fields, answer: Answer) -> list[str]:
    columns = _option_columns(tuple(fields))
    if not columns:
        return []
    if columns[0].endswith("1") and isinstance(answer, int):
        raise UserError(f"beside {columns[0]!r}, the answer {answer} could count from 0 or from 1: write the letter")
    return [as_text(fields.pop(name)) for name in columns]


@lru_cache(maxsize=1024)
def _option_columns(names: tuple[str, ...]) -> list[str]:
    """A, B... or option_a, option_b... or choice1, choice2..., as far as they go without a gap."""
    by_label = {}
    for name in names:
        label = name.removeprefix("option").removeprefix("choice").removeprefix("_")
        if label != name or not label.isdecimal():  # a column that is only a number could be anything
            by_label[label] = name
    numbers = [str(number) for number in range(len(LETTERS))]
    for labels in (LETTERS.lower(), numbers, numbers[1:]):
        columns = []
        for label in labels:
            if label not in by_label:
                break
            columns.append(by_label[label])
        if columns:
            return columns
    return []


def _check_is_open(answer: Answer, unused: Fields) -> None:
    """An answer such as "B" beside unused fields that look like options is not an open question's."""
    if not isinstance(answer, str) or len(answer) != 1 or answer not in LETTERS[:8]:
        return
    for name, value in unused.items():
        items = as_list(value)
        is_list = len(items) > 1 and all(isinstance(item, str) for item in items)
        next_name = name[:-1] + chr(ord(name[-1:] or " ") + 1)
        is_first_column = name.endswith(("a", "0", "1")) and next_name in unused
        if is_list or is_first_column:
            example = name if is_list else f"{name},{next_name},..."
            raise UserError(
                f"the answer {answer!r} is a letter, and no options were found. "
                f"Name them, as in --fields options={example}, or write an open question's answer as a list"
            )
