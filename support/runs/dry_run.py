"""--dry_run: the start-up checks and the costliest step that a run could meet. It writes nothing."""

import heapq
import math
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from data import Example
from evaluate import IMAGES_PER_BATCH
from model import Model
from support import hardware, preflight, ranks, sizes
from support.images import UnreadableImage, image_size
from support.runs.held_out import Evaluator
from support.runs.step_log import StepLog
from support.training.models import model_names

if TYPE_CHECKING:
    from train_grpo import Settings, Trainer

FRAGMENTATION = 0.1


def dry_run(settings: "Settings", trainer_type: type["Trainer"], train: list[Example], held_out: list[Example]) -> None:
    preflight.check_training(settings, model_names(settings, held_out))
    trainer = trainer_type(settings, train, held_out)
    evaluate = Evaluator(trainer)
    trainer.train = largest(train, settings.images_per_step)
    trainer.trains_every_caption = True
    never_stop(trainer.policy)
    evaluated = largest(held_out, IMAGES_PER_BATCH * ranks.count())

    # The first step also compiles and captures. The second is timed, and comes after an evaluation, as in a run.
    one_step(trainer, 0)
    start = hardware.clock()
    evaluate(evaluated)
    evaluation_seconds = (hardware.clock() - start) * len(held_out) / max(len(evaluated), 1)
    metrics = one_step(trainer, 1).metrics

    evaluations = 1 + math.ceil(settings.steps / (settings.eval_every or settings.steps))
    run_seconds = settings.steps * metrics["seconds"] + evaluations * evaluation_seconds
    disk = sizes.disk_bytes(sizes.shape_of(settings.policy, "policy", settings.precision), settings)
    peak = metrics["peak_memory_gb"]
    ranks.say(
        "Dry run, with the largest images and every caption at its limit:\n"
        f"  peak memory  {peak * (1 + FRAGMENTATION):.2f} GB a rank, of {preflight.gigabytes(hardware.memory_bytes())}"
        f" ({peak:.2f} measured, and a tenth for a long run's fragmentation)\n"
        f"  a step       {metrics['seconds']:.1f} s\n"
        f"  the run      {timedelta(seconds=round(run_seconds))} for {settings.steps:,} steps, without saving\n"
        f"  disk         {preflight.gigabytes(disk)} in {settings.out}"
    )


def one_step(trainer: "Trainer", step: int) -> StepLog:
    log = StepLog()
    trainer.step(trainer.batch(step), log)
    return log


def largest(examples: Sequence[Example], count: int) -> list[Example]:
    def pixels(example: Example) -> int:
        try:
            return math.prod(image_size(example.image))
        except UnreadableImage:
            return 0

    indices = ranks.on_first(lambda: heapq.nlargest(count, range(len(examples)), lambda i: pixels(examples[i])))
    return [examples[index] for index in indices]


def never_stop(policy: Model) -> None:
    penalty = torch.zeros_like(policy.banned, dtype=policy.hf.dtype)
    penalty[policy.stop_tokens] = 1000

    def lower_stop_tokens(_: object, __: object, logits: Tensor) -> Tensor:
        return logits - penalty

    policy.hf.get_output_embeddings().register_forward_hook(lower_stop_tokens)
