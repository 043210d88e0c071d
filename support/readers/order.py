"""Options that refer to other options, and so mean something else once they are shuffled."""

import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

BY_PLACE = re.compile(
    r"""
      \b(?:all|none|both|neither|either|any|each)\s(?:of\s)?(?:the\s)?(?:above|below)
        (?:\s*(?:$|[^\w\s])|\s(?:is|are)\b)                  # "All above", but not "Both above the table"
    | \b(?:the\s(?:above|foregoing|former|latter)(?![\w-]))  # "None of the above", "The latter"
    | \bof\sthe\s(?:below|preceding|previous|following)\b
    | \b(?:above|preceding|previous|first|second|third|last)(?:\stwo|\sthree)?\s(?:option|answer|choice)s?\b
    | \b(?:option|answer|choice)s?\s(?:above|below|\(?[1-9])\b
    | 以上[都均皆全] | 上述                                   # Chinese for "all of the above" and "the above"
    """,
    re.IGNORECASE | re.VERBOSE,
)
# "Both A and B, since...": here more words may follow.
BY_LETTER = re.compile(r"\b(?i:both|either|neither|options?|answers?|choices?) \(?[A-H]\)? (?:and|n?or|&) \(?[A-H]\b")
# Without these words, only letters are left of "A and C only" or "Same as (b)".
LINKING_WORDS = re.compile(
    r"\b(?:both|and|or|n?either|nor|only|not|but|all|none|of|except|same|as|is|are|options?|answers?|choices?"
    r"|(?:in)?correct|true|false|right|wrong)\b|[和与或都]",
    re.IGNORECASE,
)
WORD = re.compile(r"\w+")


def refers_to_others(options: Sequence[str]) -> bool:
    """Whether some option names other options by their letter or their place."""
    letters = set(LETTERS[: len(options)])
    for option in options:
        if BY_PLACE.search(option) or BY_LETTER.search(option):
            return True
        named = WORD.findall(LINKING_WORDS.sub(" ", option).upper())
        is_phrase = len(WORD.findall(option)) > 1 or len(named) > 1  # a lone "B" is a label in the image
        if named and is_phrase and letters.issuperset(named):
            return True
    return False
