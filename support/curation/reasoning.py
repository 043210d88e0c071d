"""A reasoning model thinks aloud between tags before it answers. Its drafts must never become labels."""

import re

OPENING = re.compile(r"<(?:think|thinking|thought|reasoning)>|◁think▷|\[THINK\]", re.IGNORECASE)
CLOSING = re.compile(r"</(?:think|thinking|thought|reasoning)>|◁/think▷|\[/THINK\]", re.IGNORECASE)


def without_reasoning(reply: str) -> str:
    """What follows the last closing tag, up to any opening tag that was never closed."""
    after_reasoning = CLOSING.split(reply)[-1]
    return OPENING.split(after_reasoning)[0]


def began_in_reasoning(reply: str) -> bool:
    """Some chat templates write the opening tag themselves, so that the reply has only the closing one."""
    first_part, *later_parts = CLOSING.split(reply)
    return bool(later_parts) and not OPENING.search(first_part)
