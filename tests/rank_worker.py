"""One rank of test_ranks.py: a step per case, of which it saves the raw gradient and the weights."""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from helpers import take_step, trainer_from

from support import ranks
from support.errors import run_main

CASES = {
    "caption": ["--kl_coef=0"],
    "token": ["--loss_average=token", "--updates_per_rollout=2", "--advantage=batch_mean"],
    "constant": ["--loss_average=constant", "--advantage=q_difference", "--stride=4", "--completions=2"],
}


def odd_images_tie(examples, captions):
    """On two ranks, the second gets only groups of equal rewards."""
    return [
        [sum(map(ord, text)) % 7 * (example.id in FIRST_RANK) for text in group]
        for example, group in zip(examples, captions)
    ]


FIRST_RANK = {"test-2", "test-3", "test-1"}


def one_step(flags):
    trainer = trainer_from(flags)
    head = trainer.policy.hf.lm_head
    bias = torch.zeros(head.out_features, device=head.weight.device).index_fill(
        0, torch.tensor(trainer.policy.stop_tokens), 3
    )
    head.register_forward_hook(lambda _, __, logits: logits + bias)  # captions of unequal length
    optimizer, gradients = trainer.optimizer, []
    reduce = optimizer.reduced_gradient
    optimizer.reduced_gradient = lambda: gradients.append((reduced := reduce()).clone()) or reduced
    log = take_step(trainer)
    return {
        "gradient": gradients[0],
        "weights": optimizer.weights,
        "metrics": log.metrics,
        "images": [example.id for example in log.batch.examples],
        "state_bytes": sum(
            flat.untyped_storage().nbytes() for name, flat in optimizer.state.items() if name != "master"
        ),
    }


def all_cases(flags):
    return {name: one_step(flags + case) for name, case in CASES.items()}


def main():
    with ranks.job(0):
        torch.save(all_cases(sys.argv[2:]), Path(sys.argv[1]) / f"{ranks.rank()}.pt")


if __name__ == "__main__":
    run_main(main)
