"""Mistakes that the user can put right end in one line, not a traceback."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType

ERROR_FILE = "CAPRL_ERROR_FILE"  # set by the launcher, which prints its ranks' first error, not one per rank
MEMORY_NOTE = "out of memory: "


class UserError(Exception):
    """Names the file, row or setting at fault."""


def run_main(main: Callable[[], object]) -> None:
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as in `python data.py FILE | head`
        sys.exit(141)
    except (UserError, OSError) as error:
        line = " ".join(str(error).split())
        if ERROR_FILE not in os.environ:
            sys.exit(f"error: {line}")
        with open(os.environ[ERROR_FILE], "a", encoding="utf-8") as file:
            file.write(line + "\n")
        sys.exit(1)


def import_extra(module: str, needed_for: str) -> ModuleType:
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{needed_for} needs {package}: pip install {package} ({error})") from error


@contextmanager
def if_out_of_memory(advice: str) -> Iterator[None]:
    """Says which setting to lower, should memory run out in this block."""
    try:
        yield
    except RuntimeError as error:
        error.add_note(f"{MEMORY_NOTE}{advice}")
        raise
