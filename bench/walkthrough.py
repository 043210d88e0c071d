"""Prints the numbers of docs/walkthrough.md: one real group, through two updates.

python -m bench.walkthrough
"""

import sys
from unittest.mock import patch

import train_grpo
from support import hardware
from support.runs.step_log import StepLog
from support.settings import parse_settings
from support.training.examples import load_data
from train_grpo import Losses, Settings, Tokens, Trainer, token_losses

FLAGS = ["--config=demo", "--images_per_step=1", "--group_size=4", "--max_new_tokens=32", "--seed=15"]
FLAGS += ["--reward=mcq", "--lr=2e-5"]
FLAGS += ["--updates_per_rollout=2", "--kl_coef=0.01", "--loss_average=caption"]


def main() -> None:
    hardware.set_up()
    settings = parse_settings(Settings, None, FLAGS + sys.argv[1:])
    trainer = Trainer(settings, *load_data(settings))
    updates = []

    def recorded(tokens: Tokens, settings: Settings) -> Losses:
        losses = token_losses(tokens, settings)
        ratio = (tokens.logprobs - tokens.old_logprobs).exp()
        updates.append({"ratio": ratio, "kl": losses.kl, "clipped": losses.was_clipped.float(), "loss": losses.total})
        return losses

    batch, log = trainer.batch(0), StepLog()
    with patch.object(train_grpo, "token_losses", recorded):
        trainer.step(batch, log)
    assert log.group
    print(batch.examples[0].captions[0], batch.examples[0].questions, log.metrics, sep="\n")
    for index, member in enumerate(log.group["captions"]):
        print(f"\n{member['caption']!r}\n  reward {member['reward']:.1f}, advantage {member['advantage']:+.3f}")
        print("  answers:", *(f"{answer['scorer']} ({answer['verdict']})" for answer in member["answers"]))
        for number, update in enumerate(updates, 1):
            own = {name: values[index, : member["tokens"]] for name, values in update.items()}
            means = (f"{name} {values.mean():.3f}" for name, values in own.items())
            print(f"  update {number}:", *means, f"ratios {own['ratio'].min():.2f} to {own['ratio'].max():.2f}")


if __name__ == "__main__":
    main()
