"""A training run's folder: whose it is, where it stopped, and when it evaluates, saves and stops."""

import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from data import Example
from support import files, preflight, ranks
from support.errors import UserError
from support.optimizer import Optimizer
from support.runs import best, checkpoints, validity
from support.runs.held_out import Evaluator
from support.runs.logs import LOGS, Logs
from support.runs.provenance import provenance
from support.runs.step_log import StepLog
from support.runs.used_images import UsedImages
from support.settings import CommonSettings, setting
from support.training.examples import train_digest
from support.training.models import model_names

if TYPE_CHECKING:
    from train_grpo import Settings, Trainer

OUTPUTS = (*LOGS, "config.yaml", "final", "best", "checkpoints", "report.html", "results.json", "captions.jsonl")


@dataclass(kw_only=True)
class RunSettings(CommonSettings):
    eval_every: int = setting(
        50, "steps between evaluations; 0: only first and last", may_change=True, section="Logs and checkpoints"
    )
    save_every: int = setting(50, "steps between checkpoints; 0: only the last", may_change=True)
    keep_checkpoints: int = setting(2, "how many of the newest checkpoints stay on disk", least=1, may_change=True)
    tracker: Literal["none", "tensorboard", "wandb"] = setting("none", "where else the logs go", may_change=True)
    dry_run: bool = setting(False, "only check, and measure the costliest step's time and memory", may_change=True)

    policy: str = setting("Qwen/Qwen2.5-VL-3B-Instruct", "the captioner: a hub id or a folder", section="What to train")
    train_data: str = setting(MISSING, "a data file, a folder or a hub id; or scenes:train for the demo's")
    eval_data: str = setting("", "held-out data; empty: no evaluation")
    eval_split: str = setting("val", "the split of eval_data, in files that have splits; training takes `train`")
    hold_out: int = setting(0, "in place of eval_data: take this many images out of train_data for evaluation")
    eval_scorer: str = setting("", "answers the held-out questions in place of the scorer, which training may please")
    steps: int = setting(1000, "how many rollouts to train on", least=1, may_change=True)
    freeze_vision: bool = setting(False, "do not train the vision tower or its projection")
    lora_rank: int = setting(0, "train only LoRA adapters of this rank, on the decoder; 0: the weights themselves")
    checkpointing: bool = setting(
        False, "gradient checkpointing: recompute activations to save memory", may_change=True
    )


class Run(ExitStack):
    """Every rank makes the same calls; rank 0 does the writing."""

    def __init__(self, settings: "Settings", train: Sequence[Example], held_out: Sequence[Example]) -> None:
        super().__init__()
        self.settings = settings
        self.out = Path(settings.out)
        self.train = train
        self.held_out = held_out
        self.signal = 0
        self.images = UsedImages(self.out, train, held_out)

        models = model_names(settings, held_out)
        self.identity = validity.identity(settings, models)
        with files.closing_on_error(self):
            self.step, self.finished = ranks.on_first(self.claim)
            if self.finished:
                ranks.say(f"{self.out} has already finished, at step {self.step}. Raise --steps to train it further.")
            else:
                preflight.check_training(settings, models)

    def claim(self) -> tuple[int, bool]:
        """The step that the folder has reached, and whether that is the last."""
        self.identity["the content of train_data"] = train_digest(self.settings, self.train)
        self.identity["the content of eval_data"] = validity.data_digest(self.held_out)
        self.identity["the content of the reward's files"] = validity.files_digest(self.settings.reward_files)
        before = checkpoints.read_manifest(self.out / "run.json")
        taken = [name for name in OUTPUTS if (self.out / name).exists()]
        if taken and not before:
            raise UserError(f"{self.out} holds another run's {taken[0]}; choose another --out")
        self.enter_context(files.lock(self.out))

        saved = checkpoints.listed(self.out)
        step = checkpoints.step_of(saved[-1]) if saved else 0
        final = checkpoints.step_of(self.out / "final")
        self.starts = before.get("starts", [])
        self.accepted = before.get("accepted_changes", [])
        if saved or final or files.read_lines(self.out / "metrics.jsonl"):  # else nothing was trained, or can be lost
            changed = validity.changes(before["identity"], self.identity) + self.images.changes()
            validity.require_none(changed, self.out, self.settings.accept_changes)
            self.accepted += [{"step": step, "change": change} for change in changed]
        if step > max(final, self.settings.steps):
            raise UserError(f"setting steps is {self.settings.steps}, but {self.out} has reached step {step}")
        if step < final < self.settings.steps:
            raise UserError(
                f"{self.out} no longer has the checkpoint of step {final}; start from its final/ as --policy"
            )
        return max(step, final), final >= max(step, self.settings.steps)

    def start(self, trainer: "Trainer") -> None:
        """Call once the models have loaded, so that a run that cannot start leaves nothing behind."""
        self.trainer = trainer
        self.evaluator = Evaluator(trainer)
        self.optimizers: dict[str, Optimizer] = {"optimizer": trainer.optimizer}
        if trainer.estimator.baseline:
            self.optimizers["baseline"] = trainer.estimator.baseline.optimizer
        if self.step:
            checkpoints.load(checkpoints.listed(self.out)[-1], self.optimizers)
            ranks.say(f"Resuming {self.out} from its checkpoint at step {self.step}.")
        self.saved_step = self.step
        self.optimizer_steps = self.optimizer_steps_begun()

        ranks.on_first(self.open_logs)
        ranks.on_first(lambda: best.roll_back(self.out, self.logs.evaluations))
        for number in (signal.SIGTERM, signal.SIGINT):
            self.callback(signal.signal, number, signal.signal(number, self.on_signal))
        self.push(self.save_after_error)
        is_evaluated = ranks.on_first(lambda: any(row["step"] == self.step for row in self.logs.evaluations))
        if (self.step == 0 or self.due(self.settings.eval_every)) and not is_evaluated:
            self.evaluate()
        self.save_if_best()
        if ranks.rank() == 0:
            self.logs.start_bar()

    def open_logs(self) -> None:
        self.starts.append({"step": self.step, **provenance()})
        manifest = {"format_version": checkpoints.FORMAT_VERSION, "identity": self.identity}
        files.write_json(self.out / "run.json", manifest | {"starts": self.starts, "accepted_changes": self.accepted})
        self.images.rewrite()
        self.logs = self.enter_context(Logs(self.settings, self.step, self.train, self.held_out))

    def end_step(self, log: StepLog) -> None:
        self.step += 1
        self.optimizer_steps = self.optimizer_steps_begun()
        if ranks.rank() == 0:
            self.logs.add_step(self.step, log, with_sample=self.step == 1 or self.due(self.settings.eval_every))
        self.images.add_batch(log.batch)
        if self.due(self.settings.eval_every):
            self.evaluate()
            self.save_if_best()
        stop_signal = max(ranks.gather(self.signal))
        if stop_signal or self.due(self.settings.save_every):
            self.save_checkpoint()
        if stop_signal:
            self.close()
            ranks.say(f"Stopped, and saved at step {self.step}. The same command continues the run.")
            sys.exit(128 + stop_signal)
        if ranks.rank() == 0:
            self.logs.bar.unpause()  # evaluating and saving stay out of its estimate

    def due(self, every: int) -> bool:
        return self.step == self.settings.steps or (every > 0 and self.step % every == 0)

    def evaluate(self) -> None:
        if not self.held_out:
            return
        figures, records = self.evaluator(self.held_out)
        if ranks.rank() == 0 and records:
            self.logs.add_evaluation(self.step, figures, records)
            self.images.add_held_out({record["id"] for record in records})

    def finish(self) -> None:
        self.save(self.out / "final", {})
        ranks.on_first(lambda: self.logs.finish())

    # Saving and stopping

    def save_checkpoint(self) -> None:
        self.saved_step = self.step  # if it fails, it is not tried again
        ranks.on_first(lambda: self.logs.sync())
        self.save(self.out / "checkpoints" / f"step-{self.step:06}", self.optimizers)
        ranks.on_first(self.remove_old_checkpoints)

    def save_if_best(self) -> None:
        def is_best_and_unsaved() -> bool:
            is_best = best.step_in(self.logs.evaluations) == self.step
            return is_best and best.step_of(self.out / best.FOLDER) != self.step

        if ranks.on_first(is_best_and_unsaved):
            self.save(self.out / best.NEXT, {}, is_best=True)
            ranks.on_first(lambda: best.promote(self.out, self.saved_step))

    def save(self, folder: Path, optimizers: dict[str, Optimizer], **marks: bool) -> None:
        trained_with = {name: getattr(self.settings, name) for name in checkpoints.TRAINED_WITH}
        checkpoints.save(folder, self.trainer.policy, optimizers, {"step": self.step, **trained_with, **marks})

    def remove_old_checkpoints(self) -> None:
        for folder in checkpoints.listed(self.out)[: -self.settings.keep_checkpoints]:
            files.remove_folder(folder)
        files.remove_folder(self.out / best.BEFORE)

    def on_signal(self, number: int, _: object) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
        if ranks.rank() == 0:
            print("\nFinishing this step, then saving.", file=sys.stderr)

    def optimizer_steps_begun(self) -> int:
        return sum(optimizer.steps_begun for optimizer in self.optimizers.values())

    def save_after_error(self, _: Any, error: BaseException | None, __: Any) -> None:
        """The finished steps are saved, unless the step that failed had begun to change the weights."""
        if not isinstance(error, Exception) or self.step == self.saved_step:
            return
        if self.optimizer_steps_begun() != self.optimizer_steps:
            return
        with suppress(UserError, RuntimeError):  # the disk may be full, or a rank dead; the first error says more
            ranks.announce(error)
            self.save_checkpoint()
            ranks.say(f"Saved at step {self.step}. The same command continues the run.")
