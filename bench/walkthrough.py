"""Prints the numbers of docs/walkthrough.md: one real group, through two updates.

python -m bench.walkthrough
"""

from typing import Any
from unittest.mock import patch

from torch import Tensor

import train_grpo
from support import hardware
from support.settings import parse_settings

FLAGS = ["--config=demo", "--images_per_step=1", "--group_size=4", "--max_new_tokens=32", "--seed=2"]
FLAGS += ["--updates_per_rollout=2", "--kl_coef=0.01", "--loss_average=caption"]


def main() -> None:
    hardware.set_up()
    settings = parse_settings(train_grpo.Settings, None, FLAGS)
    trainer, updates = train_grpo.Trainer(settings, *train_grpo.load_data(settings)), []

    def recorded(logprobs: Tensor, old: Tensor, *rest: Any, losses: Any = train_grpo.token_losses) -> Any:
        loss, kl, clipped = losses(logprobs, old, *rest)
        updates.append({"ratio": (logprobs - old).exp(), "kl": kl, "clipped": clipped.float(), "loss": loss})
        return loss, kl, clipped

    batch = trainer.batch(0)
    with patch.object(train_grpo, "token_losses", recorded):
        metrics, group, _ = trainer.step(0, iter([batch]))
    assert group
    print(batch.examples[0].captions[0], batch.examples[0].questions, metrics, sep="\n")
    lengths = [member["tokens"] for member in group["captions"]]
    for index, member in enumerate(group["captions"]):
        print(f"\n{member['caption']!r}\n  reward {member['reward']:.1f}, advantage {member['advantage']:+.3f}")
        print("  answers:", *(f"{answer['scorer']} ({answer['verdict']})" for answer in member["answers"]))
        for number, update in enumerate(updates, 1):
            own = {name: values.split(lengths)[index] for name, values in update.items()}
            means = (f"{name} {values.mean():.3f}" for name, values in own.items())
            print(f"  update {number}:", *means, f"ratios {own['ratio'].min():.2f} to {own['ratio'].max():.2f}")


if __name__ == "__main__":
    main()
