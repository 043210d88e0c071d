"""Mistakes that the user can put right end in one line, not a traceback."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType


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
        sys.exit("error: " + " ".join(str(error).split()))


def import_extra(module: str, needed_for: str) -> ModuleType:
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{needed_for} needs {package}: pip install {package} ({error})") from error
