"""From images to questions worth training on, in three stages. Each one's --out is the next one's --data.

    python curate.py collect  --data photos/         --out images.jsonl     drop unusable images
    python curate.py generate --data images.jsonl    --out questions.jsonl  a VLM writes questions
    python curate.py filter   --data questions.jsonl --out train.jsonl      keep those that need the image

A stage continues after a kill, and leaves what it dropped in NAME.dropped.jsonl. For its settings: STAGE --help.
"""

import sys
from typing import NamedTuple

from support import ranks
from support.curation.collect import Collect, collect
from support.curation.filter import Filter, filter_questions
from support.curation.generate import NO_REPLY, Generate, generate
from support.curation.question_parser import CUT_OFF
from support.curation.stage import StageSettings, Tally, Work, run_stage
from support.errors import UserError, run_main
from support.settings import parse_settings


class Stage(NamedTuple):
    settings: type[StageSettings]
    work: Work


STAGES = {
    "collect": Stage(Collect, collect),
    "generate": Stage(Generate, generate),
    "filter": Stage(Filter, filter_questions),
}


def main(stage: str, settings: StageSettings) -> Tally | None:
    return run_stage(stage, STAGES[stage].work, settings)


def require_success(tally: Tally) -> None:
    """The outputs are written by now. The exit status tells a script whether to go on to the next stage."""
    if tally.dropped["images", NO_REPLY]:
        raise UserError(f"some images got no reply (see {tally.dropped_file}); the same command asks for them again")
    if tally.dropped["images", CUT_OFF]:
        raise UserError("some replies were cut off before any question; a higher max_new_tokens asks for them again")
    if not tally.kept:
        raise UserError(f"nothing was kept; {tally.dropped_file} has the reasons")


def command() -> None:
    stage = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if stage in ("-h", "--help"):
        print(__doc__)
        return
    if stage not in STAGES:
        raise UserError(f"the first argument is the stage, one of {', '.join(STAGES)}; it cannot be {stage}")
    settings = parse_settings(STAGES[stage].settings, __doc__, sys.argv[2:])

    processes = settings.ranks
    if isinstance(settings, Generate) and settings.server:
        processes = 1  # the server has the GPUs
    with ranks.job(processes):
        tally = main(stage, settings)
    if tally:  # on the first rank
        require_success(tally)


if __name__ == "__main__":
    run_main(command)
