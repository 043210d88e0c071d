"""A training run's folder: whose it is, where it stopped, its logs and checkpoints, and stopping on a signal."""

import dataclasses
import signal
import sys
import textwrap
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import yaml
from tqdm import tqdm

from support.runs import checkpoints, collapse, report, trackers
from support import files, ranks
from support.errors import UserError
from support.optimizer import Optimizer
from support.settings import identity, require_same
from support.runs.step_log import StepLog

LOGS = ("metrics.jsonl", "eval.jsonl", "samples.jsonl")
OUTPUTS = (*LOGS, "config.yaml", "final", "checkpoints", "report.html", "results.json", "captions.jsonl")
MOST_UNREADABLE = 20
HELD_OUT_SAMPLES = 8
REPORT_SECONDS = 120


class Run(ExitStack):
    """Every rank makes the same calls; rank 0 does the writing."""

    def __init__(self, settings: Any, train: Sequence[Any], held_out: Sequence[Any]) -> None:
        super().__init__()
        self.settings, self.out, self.train, self.held_out = settings, Path(settings.out), train, held_out
        self.unreadable: set[str] = set()
        self.flags: set[str] = set()
        self.signal = 0
        self.reported = time.monotonic()
        with files.closing_on_error(self):
            self.step, self.finished = ranks.on_first(self.claim)
        if self.finished:
            ranks.say(f"{self.out} has already finished, at step {self.step}. Raise --steps to train it further.")

    def claim(self) -> tuple[int, bool]:
        data = {"the content of train_data": self.train, "the content of eval_data": self.held_out}
        self.identity = identity(self.settings) | {name: files.fingerprint(examples) for name, examples in data.items()}
        before = checkpoints.read_manifest(self.out / "run.json")
        if not before and (taken := [name for name in OUTPUTS if (self.out / name).exists()]):
            raise UserError(f"{self.out} holds another run's {taken[0]}; choose another --out")
        self.enter_context(files.lock(self.out))
        saved = checkpoints.listed(self.out)
        step, final = (checkpoints.step_of(saved[-1]) if saved else 0), checkpoints.step_of(self.out / "final")
        if saved or final or files.read_lines(self.out / "metrics.jsonl"):  # else nothing was trained, or can be lost
            require_same(before["identity"], self.identity, self.out)
        if step > max(final, self.settings.steps):
            raise UserError(f"setting steps is {self.settings.steps}, but {self.out} has reached step {step}")
        if step < final < self.settings.steps:
            raise UserError(
                f"{self.out} no longer has the checkpoint of step {final}; start from its final/ as --policy"
            )
        return max(step, final), final >= max(step, self.settings.steps)

    def start(self, policy: Any, optimizers: Mapping[str, Optimizer]) -> None:
        """Call once the models have loaded, so that a run that cannot start leaves nothing behind."""
        self.policy, self.optimizers = policy, optimizers
        if self.step:
            checkpoints.load(checkpoints.listed(self.out)[-1], optimizers)
            ranks.say(f"Resuming {self.out} from its checkpoint at step {self.step}.")
        ranks.on_first(self.open_logs)
        self.bar = self.enter_context(
            tqdm(total=self.settings.steps, initial=self.step, unit="step", disable=ranks.rank() > 0, smoothing=0.1)
        )
        for number in (signal.SIGTERM, signal.SIGINT):
            self.callback(signal.signal, number, signal.signal(number, self.on_signal))

    def open_logs(self) -> None:
        manifest = {"format_version": checkpoints.FORMAT_VERSION, "identity": self.identity}
        files.write_json(self.out / "run.json", manifest)
        resolved = yaml.safe_dump(dataclasses.asdict(self.settings), sort_keys=False, allow_unicode=True)
        files.write_text(self.out / "config.yaml", [resolved])
        for path in (self.out / name for name in LOGS):  # steps after the checkpoint will be run, and logged, again
            files.write_lines(path, [row for row in files.read_lines(path) if self.step and row["step"] <= self.step])
        self.metrics, self.evaluations = (files.read_lines(self.out / name) for name in LOGS[:2])
        self.track = self.enter_context(trackers.tracker(self.settings, self.step))

    def on_signal(self, number: int, _: object) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
        if ranks.rank() == 0:
            print("\nFinishing this step, then saving.", file=sys.stderr)

    def due(self, every: int) -> bool:
        return self.step == self.settings.steps or (every > 0 and self.step % every == 0)

    def log_step(self, log: StepLog) -> None:
        self.step += 1
        for message in dict.fromkeys(message for part in ranks.gather(log.unreadable) for message in part):
            if message not in self.unreadable and ranks.rank() == 0:
                tqdm.write(f"Skipped: {message}", sys.stderr)
            self.unreadable.add(message)
        if len(self.unreadable) > min(MOST_UNREADABLE, len(self.train) // 2):
            raise UserError(f"{len(self.unreadable)} images of train_data were unreadable, so the run has stopped")
        if ranks.rank() > 0:
            return
        self.metrics.append({"step": self.step, **log.metrics})
        files.append_lines(self.out / "metrics.jsonl", self.metrics[-1:])
        if log.group and (self.step == 1 or self.due(self.settings.eval_every)):
            files.append_lines(self.out / "samples.jsonl", [{"step": self.step, "split": "train", **log.group}])
        self.track("train", self.metrics[-1])
        self.bar.set_postfix({name: log.metrics[name] for name in ("reward", "length")}, refresh=False)
        self.bar.update()
        self.review(refresh=self.step == 1 or time.monotonic() - self.reported > REPORT_SECONDS)

    def log_evaluation(self, results: dict[str, Any], records: list[dict[str, Any]]) -> None:
        if ranks.rank() > 0 or not records:
            return
        self.evaluations.append({"step": self.step, **results})
        files.append_lines(self.out / "eval.jsonl", self.evaluations[-1:])
        samples = [{"step": self.step, "split": "held_out", **record} for record in records[:HELD_OUT_SAMPLES]]
        files.append_lines(self.out / "samples.jsonl", samples)
        self.track("eval", self.evaluations[-1])
        tqdm.write(f"step {self.step}, held out: {report.headline(results)}")
        self.review(refresh=self.step < self.settings.steps)

    def review(self, refresh: bool) -> None:
        flags = collapse.flags(self.metrics, self.evaluations)
        for name in flags.keys() - self.flags:
            tqdm.write(f"Warning, {name}: {flags[name]}", sys.stderr)
        self.flags |= flags.keys()
        if refresh:
            report.write(self.out, self.metrics, self.evaluations, flags, self.train, self.held_out)
            self.reported = time.monotonic()

    def save_if_due(self) -> None:
        """Also saves, and exits, if any rank has been asked to stop."""
        stop = max(ranks.gather(self.signal))
        if stop or self.due(self.settings.save_every):
            for name in LOGS if ranks.rank() == 0 else ():
                files.sync(self.out / name)
            self.save(self.out / "checkpoints" / f"step-{self.step:06}", self.optimizers)
            ranks.on_first(self.remove_old_checkpoints)
        if stop:
            self.bar.close()
            ranks.say(f"Stopped, and saved at step {self.step}. The same command continues the run.")
            sys.exit(128 + stop)

    def save(self, folder: Path, optimizers: Mapping[str, Optimizer]) -> None:
        used = {name: getattr(self.settings, name) for name in checkpoints.TRAINED_WITH}
        checkpoints.save(folder, self.policy, optimizers, {"step": self.step, **used})

    def remove_old_checkpoints(self) -> None:
        for folder in checkpoints.listed(self.out)[: -self.settings.keep_checkpoints]:
            files.remove_folder(folder)

    def finish(self) -> None:
        self.bar.close()
        ranks.on_first(lambda: self.review(refresh=True))
        self.save(self.out / "final", {})
        if ranks.rank() == 0 and len(self.evaluations) > 1:
            for before, after in report.before_and_after(files.read_lines(self.out / "samples.jsonl"))[:3]:
                print(f"\n{before['id']}")
                for label, sample in (("before", before), ("after", after)):
                    print(
                        textwrap.fill(sample["caption"], 110, initial_indent=f"  {label:8}", subsequent_indent=" " * 10)
                    )
            print(f"\nHeld out, before: {report.headline(self.evaluations[0])}")
            print(f"Held out, after:  {report.headline(self.evaluations[-1])}")
        ranks.say(f"The model is in {self.out / 'final'}, and the report is {self.out / 'report.html'}.")
