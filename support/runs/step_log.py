"""What one training step leaves in the logs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from reward import Scores, pairs, verdict
from rollout import Caption, Rollout
from support import hardware, ranks
from support.forks import Batch
from support.scoring.answers import answer_sheet

if TYPE_CHECKING:
    from train_grpo import Losses, Tokens

TOKEN_FIGURES = ("loss", "cross_entropy", "kl", "clip_fraction")


class StepLog:
    def __init__(self) -> None:
        self.metrics: dict[str, Any] = {}  # a line of metrics.jsonl
        self.group: dict[str, Any] | None = None  # one group in full, for samples.jsonl
        self.batch = Batch()
        self.seconds = {"seconds_wait": 0.0}
        self.token_figures: dict[str, list[Tensor]] = defaultdict(list)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """The wait for the slowest rank is a phase of its own, wherever it falls."""
        start, waited_before = hardware.clock(), ranks.seconds_waited
        yield
        waited = ranks.seconds_waited - waited_before
        self.seconds[f"seconds_{name}"] = hardware.clock() - start - waited
        self.seconds["seconds_wait"] += waited

    def add(self, **metrics: float | None) -> None:
        self.metrics |= metrics

    def add_tokens(self, tokens: "Tokens", losses: "Losses", has_reference: bool) -> None:
        """Of one micro-batch: each figure, at the tokens that it applies to."""
        sampled = tokens.mask & ~tokens.forced
        self.token_figures["loss"].append(losses.total.detach()[tokens.mask])
        self.token_figures["cross_entropy"].append(-tokens.logprobs.detach()[tokens.forced])
        self.token_figures["clip_fraction"].append(losses.was_clipped[sampled])
        if has_reference:
            self.token_figures["kl"].append(losses.kl.detach()[sampled])

    def describe(self, batch: Batch, rollout: Rollout, scores: Scores, advantages: Tensor) -> None:
        """Every rank calls this, at the end of the step."""
        self.batch = batch
        figures = {"reward": scores.total} | answer_shares(batch, rollout, scores)
        for name, values in scores.terms.items():
            figures[f"reward_{name}"] = values
        figures |= caption_figures(rollout)
        spread = scores.total.amax(1) - scores.total.amin(1)  # [B]
        figures["zero_variance_groups"] = spread == 0
        for name in TOKEN_FIGURES:
            figures[name] = torch.cat(self.token_figures[name] or [torch.zeros(0)])

        self.metrics = ranks.means(figures) | self.metrics
        self.metrics["peak_memory_gb"] = max(ranks.gather(hardware.peak_memory_bytes())) / 1e9
        self.metrics |= {"seconds": sum(self.seconds.values()), **self.seconds}
        if batch.examples:
            self.group = one_group(int(spread.argmax()), batch, rollout, scores, advantages)


def answer_shares(batch: Batch, rollout: Rollout, scores: Scores) -> dict[str, Tensor]:
    shares = defaultdict(list)
    for (example, caption), choices in zip(pairs(batch.examples, rollout.captions), scores.choices):
        verdicts = list(map(verdict, example.multiple_choice, choices))
        for kind in ("right", "not_covered", "wrong"):
            shares[kind].append(verdicts.count(kind) / len(verdicts))
        shares["cut"].append(float(caption in scores.cut))
    return {name: torch.tensor(values, dtype=torch.float64) for name, values in shares.items()}


def caption_figures(rollout: Rollout) -> dict[str, Tensor]:
    truncated, identical = [], []
    for group in rollout.captions:
        truncated += [not caption.finished for caption in group]
        if len(group) > 1:
            identical.append(share_of_repeats(group))
    return {
        "length": rollout.mask.sum(-1),
        "truncated": torch.tensor(truncated),
        "identical": torch.tensor(identical),
        "entropy": rollout.entropy[rollout.sampled],
    }


def share_of_repeats(group: Sequence[Caption]) -> float:
    return (len(group) - len(set(group))) / (len(group) - 1)


def one_group(image: int, batch: Batch, rollout: Rollout, scores: Scores, advantages: Tensor) -> dict[str, Any]:
    example, captions = batch.examples[image], rollout.captions[image]
    mean_advantages = advantages[image].sum(-1) / rollout.sampled[image].sum(-1).clamp(min=1)  # [G]
    members = []
    for index, caption in enumerate(captions):
        member: dict[str, Any] = {"caption": caption, "tokens": caption.tokens}
        member["reward"] = float(scores.total[image, index])
        member["advantage"] = float(mean_advantages[index])
        if scores.choices:
            member["answers"] = answer_sheet(example.multiple_choice, scores.choices[image * len(captions) + index])
        members.append(member)
    return {"id": example.id, "captions": members}
