"""TensorBoard and Weights & Biases."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from support.errors import UserError, import_extra

if TYPE_CHECKING:
    from train_grpo import Settings


def scalars(section: str, row: dict[str, Any]) -> dict[str, float]:
    return {f"{section}/{key}": value for key, value in row.items() if isinstance(value, int | float) and key != "step"}


@contextmanager
def tracker(settings: "Settings", first_step: int) -> Iterator[Callable[[str, dict[str, Any]], object]]:
    """Gives a function that takes a section's name and one row of its log."""
    out = Path(settings.out).resolve()
    if settings.tracker == "tensorboard":
        import_extra("tensorboard", "--tracker tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(str(out / "tensorboard"), purge_step=first_step + 1 if first_step else 0) as board:

            def add(section: str, row: dict[str, Any]) -> None:
                for name, value in scalars(section, row).items():
                    board.add_scalar(name, value, row["step"])

            yield add
    elif settings.tracker == "wandb":
        wandb = import_extra("wandb", "--tracker wandb")
        same_on_resume = hashlib.sha256(f"{out} {(out / '.lock').stat().st_ino}".encode()).hexdigest()[:16]
        names = {"project": "nano-caprl", "name": out.name, "id": same_on_resume}
        try:
            run = wandb.init(**names, dir=out, config=dataclasses.asdict(settings), resume="allow")
        except wandb.Error as error:
            raise UserError(f"setting tracker: {error}") from error
        with run:
            yield lambda section, row: run.log(scalars(section, row), step=row["step"])
    else:
        yield lambda section, row: None
