"""What a run tells its user: the log files, the progress bar, warnings, the tracker and the report. First rank only."""

import dataclasses
import sys
import textwrap
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from tqdm import tqdm

from data import Example
from support import files
from support.runs import collapse, report, run_logs, trackers
from support.runs.step_log import StepLog

if TYPE_CHECKING:
    from train_grpo import Settings

LOGS = ("metrics.jsonl", "eval.jsonl", "samples.jsonl")
HELD_OUT_SAMPLES = 8
REPORT_SECONDS = 120


class Logs(ExitStack):
    def __init__(self, settings: "Settings", step: int, train: Sequence[Example], held_out: Sequence[Example]) -> None:
        super().__init__()
        self.out = Path(settings.out)
        self.last_step = settings.steps
        self.train = train
        self.held_out = held_out
        self.warned: set[str] = set()
        self.reported = time.monotonic()

        resolved = dataclasses.asdict(dataclasses.replace(settings, accept_changes=False))
        files.write_text(self.out / "config.yaml", [yaml.safe_dump(resolved, sort_keys=False, allow_unicode=True)])
        for name in LOGS:  # steps after the checkpoint will be run, and logged, again
            rows = files.read_lines(self.out / name) if step else []
            files.write_lines(self.out / name, [row for row in rows if row["step"] <= step])
        self.metrics = files.read_lines(self.out / "metrics.jsonl")
        self.evaluations = files.read_lines(self.out / "eval.jsonl")
        self.track = self.enter_context(trackers.tracker(settings, step))
        self.first_step = step

    def start_bar(self) -> None:
        bar = tqdm(total=self.last_step, initial=self.first_step, unit="step", smoothing=0.1, mininterval=0, miniters=1)
        self.bar = self.enter_context(bar)

    def add_step(self, step: int, log: StepLog, with_sample: bool) -> None:
        row = {"step": step, **log.metrics}
        self.metrics.append(row)
        files.append_lines(self.out / "metrics.jsonl", [row])
        if log.group and with_sample:
            files.append_lines(self.out / "samples.jsonl", [{"step": step, "split": "train", **log.group}])
        self.track("train", row)
        self.bar.set_postfix(reward=row["reward"], length=row["length"], refresh=False)
        self.bar.update()
        self.review(refresh_report=step == 1 or time.monotonic() - self.reported > REPORT_SECONDS)

    def add_evaluation(self, step: int, figures: dict[str, Any], records: list[dict[str, Any]]) -> None:
        row = {"step": step, **figures}
        self.evaluations.append(row)
        files.append_lines(self.out / "eval.jsonl", [row])
        samples = [{"step": step, "split": "held_out", **record} for record in records[:HELD_OUT_SAMPLES]]
        files.append_lines(self.out / "samples.jsonl", samples)
        self.track("eval", row)
        tqdm.write(f"step {step}, held out: {report.headline(figures)}")
        self.review(refresh_report=step < self.last_step)

    def review(self, refresh_report: bool) -> None:
        flags = collapse.flags(self.metrics, self.evaluations)
        for name in sorted(flags.keys() - self.warned):
            tqdm.write(f"Warning, {name}: {flags[name]}", sys.stderr)
        self.warned |= flags.keys()
        if refresh_report:
            run_logs.add_thumbnails(self.out, {"train": self.train, "held_out": self.held_out})
            report.write([run_logs.read(self.out)], self.out / "report.html")
            self.reported = time.monotonic()

    def sync(self) -> None:
        for name in LOGS:
            files.sync(self.out / name)

    def finish(self) -> None:
        self.bar.close()
        self.review(refresh_report=True)
        if len(self.evaluations) > 1:
            for before, after in list(run_logs.read(self.out).before_and_after().values())[:3]:
                print(f"\n{before['id']}")
                print(textwrap.fill(before["caption"], 110, initial_indent="  before  ", subsequent_indent=" " * 10))
                print(textwrap.fill(after["caption"], 110, initial_indent="  after   ", subsequent_indent=" " * 10))
            print(f"\nHeld out, before: {report.headline(self.evaluations[0])}")
            print(f"Held out, after:  {report.headline(self.evaluations[-1])}")
        print(f"The model is in {self.out / 'final'}, and the report is {self.out / 'report.html'}.", flush=True)
