"""The evaluation during training."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tqdm import tqdm

from data import Example
from evaluate import add_claims, score_captions, write_captions
from support import preflight, ranks
from support.scoring import results, text_metrics
from support.scoring.answers import Record
from support.training.models import load_eval_scorer

if TYPE_CHECKING:
    from train_grpo import Trainer


class Evaluator:
    def __init__(self, trainer: "Trainer") -> None:
        self.sampler = trainer.sampler
        self.instruction = trainer.settings.instruction
        self.scorer = load_eval_scorer(trainer)
        self.judge = trainer.judge if "supported" in trainer.settings.reward_terms else None
        scorers = [scorer.model for scorer in (trainer.scorer, self.scorer) if scorer]
        preflight.say_what_is_on(trainer.policy, *scorers, trainer.judge)  # every model has loaded by now

    def __call__(self, examples: Sequence[Example]) -> tuple[Record, list[Record]]:
        """The figures of greedy captions, and their records. Every rank calls this."""
        mine = ranks.share(examples)
        written = write_captions(self.sampler, mine, self.instruction)
        progress = tqdm(written, "held-out captions", len(mine), leave=False, unit="image", disable=ranks.rank() > 0)
        captions = {}
        for part in ranks.gather(list(progress)):
            for record in part:
                captions[record["id"]] = record
                if "error" in record:
                    ranks.say(f"Skipped in the held-out data: {record['error']}")

        records = list(score_captions(self.scorer, examples, captions, text_metrics.relaxed_accuracy, controls=False))
        if self.judge:
            add_claims(self.judge, examples, records)
        return results.summarise(records, examples) | {"unreadable": len(examples) - len(records)}, records
