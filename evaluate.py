"""Prism evaluation: the captioner sees the image but not the question; the scorer, the caption but not the image.

    python evaluate.py --data val.jsonl --out runs/eval --policy runs/demo/final --scorer google/flan-t5-base

Where the data has reference captions, it also gives CIDEr-D. Without a scorer it is a resumable batch captioner.
"""

from collections.abc import Iterator, Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, Literal

from tqdm import tqdm

from data import Example
from model import Model
from reward import Scorer, verdict, with_cannot_answer
from rollout import Sampler
from support import preflight, ranks
from support.batching import chunks
from support.errors import UserError, run_main
from support.forks import prompt_batches
from support.runs import checkpoints
from support.runs.journal import Journal
from support.scoring import results, scorer_checks, text_metrics
from support.scoring.answers import Grade, Record, answer_questions, multiple_choice
from support.scoring.benchmarks import Benchmark, Evaluation
from support.settings import CommonSettings, parse_settings, setting

INSTRUCTION = "Describe this image in detail."
IMAGES_PER_BATCH = 64


@dataclass(kw_only=True)
class Settings(CommonSettings):
    data: list[str] = setting(MISSING, "one or more benchmark files, or a folder of images", section="Evaluation")
    split: str = setting("", "the split to take, in files that have splits; empty: all rows")
    policy: str = setting("", "the captioner: a hub id or a folder, whose training settings become the defaults")
    captions: str = setting("", "in place of a policy: JSONL of id and caption, or a COCO results file")
    scorer: str = setting("", "the text-only model that answers the questions")
    instruction: str = setting(INSTRUCTION, "what the captioner is asked about each image")
    max_new_tokens: int = setting(2048, "the most tokens in a caption", least=1)
    beams: int = setting(1, "the width of beam search; 1 is greedy", least=1)
    open_metric: Literal["auto", "relaxed", "anls"] = setting(
        "auto", "how open answers are graded; auto is ANLS for InfoVQA and DocVQA files, and else relaxed accuracy"
    )
    coco_metrics: bool = setting(False, "also give BLEU, ROUGE-L and METEOR, from pycocoevalcap", may_change=True)
    compare: str = setting("", "the --out of another evaluation, for the paired difference", may_change=True)

    def implied_defaults(self) -> dict[str, Any]:
        return checkpoints.trained_with(Path(self.policy)) if self.policy else {}

    def check(self) -> None:
        if bool(self.policy) == bool(self.captions):
            raise UserError("give one of the settings policy and captions")
        if self.compare and not self.scorer:
            raise UserError("setting compare needs a scorer: it compares accuracies")


# Captioning


def write_captions(sampler: Sampler, examples: Sequence[Example], instruction: str, beams: int = 1) -> Iterator[Record]:
    for batch in prompt_batches(examples, IMAGES_PER_BATCH, sampler.policy.prompter, instruction):
        rollout = sampler.beam_search(batch.prompts, beams) if beams > 1 else sampler.greedy(batch.prompts)
        for example, [caption] in zip(batch.examples, rollout.captions):
            yield {"id": example.id, "caption": str(caption), "tokens": caption.tokens, "finished": caption.finished}
        for example, cause in batch.unreadable:
            yield {"id": example.id, "error": cause}


def caption_all(settings: Settings, policy: Model, examples: Sequence[Example], journal: Journal) -> None:
    mine = ranks.share(examples)
    records = write_captions(Sampler(policy, settings.max_new_tokens), mine, settings.instruction, settings.beams)
    journal.record(((record["id"], record) for record in records), len(mine), "captioning")


# Scoring


def score_captions(
    scorer: Scorer | None, examples: Sequence[Example], captions: dict[str, Record], grade: Grade, controls: bool
) -> list[Record]:
    """A record for each example that has a caption, in order, on every rank. Each rank scores its share."""
    captioned = [example for example in examples if "caption" in captions.get(example.id, {})]
    records = {example.id: captions[example.id] | {"id": example.id} for example in captioned}
    if not scorer:
        return list(records.values())

    # Each image is also given the caption of the one that is halfway round the list: neighbours may be alike.
    texts = [record["caption"] for record in records.values()]
    half = len(texts) // 2
    other_caption = dict(zip(records, texts[half:] + texts[:half])) if half else {}

    mine: dict[str, Record] = {}
    batches = chunks(ranks.share(captioned), IMAGES_PER_BATCH)
    for batch in tqdm(batches, "scoring", unit="batch", disable=ranks.rank() > 0 or not controls):
        own_captions = [records[example.id]["caption"] for example in batch]
        answered = answer_questions(scorer, batch, own_captions, grade)
        if controls:
            add_control("score_without_caption", scorer, batch, [""] * len(batch), answered, grade)
            if other_caption:
                others = [other_caption[example.id] for example in batch]
                add_control("score_with_other_caption", scorer, batch, others, answered, grade)
            add_verdicts_if_free_to_pass(scorer, batch, own_captions, answered)
        mine.update(zip((example.id for example in batch), answered))

    for part in ranks.gather(mine):
        for image_id, answers in part.items():
            records[image_id] |= answers
    return list(records.values())


def add_control(
    name: str, scorer: Scorer, examples: Sequence[Example], captions: list[str], records: list[Record], grade: Grade
) -> None:
    """Asks the same questions again, with captions that cannot tell of this image."""
    for record, control in zip(records, answer_questions(scorer, examples, captions, grade)):
        for answer, guess in zip(record["answers"], control["answers"]):
            answer[name] = guess["score"]


def add_verdicts_if_free_to_pass(
    scorer: Scorer, examples: Sequence[Example], captions: list[str], records: list[Record]
) -> None:
    """Asks again, with leave to say that the caption does not cover the question."""
    extended = [tuple(map(with_cannot_answer, multiple_choice(example))) for example in examples]
    for record, questions, choices in zip(records, extended, scorer.choose(list(zip(captions, extended)))):
        for answer, question, choice in zip(record["answers"], questions, choices):
            answer["verdict_if_free_to_pass"] = verdict(question, choice)


def evaluate_held_out(
    sampler: Sampler, scorer: Scorer | None, examples: Sequence[Example], instruction: str
) -> tuple[Record, list[Record]]:
    """The evaluation during training: the figures of greedy captions, and their records."""
    captions = {}
    for part in ranks.gather(list(write_captions(sampler, ranks.share(examples), instruction))):
        for record in part:
            captions[record["id"]] = record
            if "error" in record:
                ranks.say(f"Skipped in eval_data: {record['error']}")
    records = score_captions(scorer, examples, captions, text_metrics.relaxed_accuracy, controls=False)
    return results.summarise(records, examples) | {"unreadable": len(examples) - len(records)}, records


# The command


def load_scorer(settings: Settings, benchmarks: Sequence[Benchmark]) -> tuple[Scorer | None, list[str]]:
    """With any warning about it."""
    if not settings.scorer:
        return None, []
    scorer = Scorer(Model(settings.scorer, "scorer", settings))
    for benchmark in benchmarks:
        scorer_checks.require_legible(scorer, benchmark.examples)
    fault = scorer_checks.reading_fault(scorer)
    if not fault:
        return scorer, []
    warning = f"Warning: {fault}, so its accuracy here says little about the captions."
    ranks.say(warning)
    return scorer, [warning]


def main(settings: Settings) -> None:
    with Evaluation(settings) as evaluation:  # the benchmarks, and the output folder
        pending = evaluation.images_to_caption()
        preflight.check_inference(
            settings, evaluation.models, IMAGES_PER_BATCH if pending else 0, settings.max_new_tokens
        )
        scorer, warnings = load_scorer(settings, evaluation.benchmarks)
        policy = Model(settings.policy, "policy", settings) if pending else None
        preflight.say_what_is_on(policy, scorer.model if scorer else None)
        if policy:
            caption_all(settings, policy, pending, evaluation.journal)
        evaluation.collect_captions()
        for benchmark in evaluation.benchmarks:
            examples, captions = benchmark.examples, benchmark.captions
            benchmark.records = score_captions(scorer, examples, captions, benchmark.grade, controls=True)
        ranks.on_first(lambda: evaluation.write_results(warnings))


def command() -> None:
    settings = parse_settings(Settings, __doc__)
    with ranks.job(settings.ranks):
        main(settings)


if __name__ == "__main__":
    run_main(command)
