"""Mistakes that the user can put right end in one line, not a traceback."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import NoReturn

ERROR_FILE = "CAPRL_ERROR_FILE"  # set by the launcher, which prints its ranks' first error, not one per rank
MEMORY_NOTE = "out of memory: "


class UserError(Exception):
    """Names the file, row or setting at fault."""


def run_main(main: Callable[[], object]) -> NoReturn:
    code = exit_code(main)
    if "RANK" in os.environ:
        # gloo's threads may still be releasing tensors, and abort the process if Python shuts down under them.
        sys.stdout.flush()
        os._exit(code)
    sys.exit(code)


def exit_code(main: Callable[[], object]) -> int:
    try:
        main()
    except SystemExit as stop:
        if isinstance(stop.code, str):
            raise
        return stop.code or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `python data.py FILE | head`
        return 141
    except (UserError, OSError) as error:
        line = " ".join(str(error).split())
        if ERROR_FILE in os.environ:
            with open(os.environ[ERROR_FILE], "a", encoding="utf-8") as file:
                file.write(line + "\n")
        else:
            print(f"error: {line}", file=sys.stderr)
        return 1
    return 0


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
