"""Prism evaluation: the captioner sees the image but not the question; the scorer, the caption but not the image.

    python evaluate.py --data val.jsonl --out runs/eval --policy runs/demo/final --scorer google/flan-t5-base

Where the data has reference captions, it also gives CIDEr-D. Without a scorer it is a resumable batch captioner.
"""

from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from tqdm import tqdm

from data import Example
from model import Model
from reward import Scorer, supported_reward, verdict, with_cannot_answer
from rollout import Sampler
from support import preflight, ranks
from support.batching import chunks, derive_seed
from support.errors import UserError, run_main
from support.forks import prompt_batches
from support.lazy import LazyMapping
from support.runs import checkpoints
from support.runs.journal import Journal
from support.scoring import scorer_checks
from support.scoring.answers import Grade, Record, answer_questions
from support.scoring.benchmarks import Benchmark, Evaluation
from support.scoring.claims import Claim, check_claims, judging_fault
from support.settings import CommonSettings, parse_settings, setting

INSTRUCTION = "Describe this image in detail."
IMAGES_PER_BATCH = 64 if torch.cuda.is_available() else 16


@dataclass(kw_only=True)
class Settings(CommonSettings):
    data: list[str] = setting(MISSING, "one or more benchmark files, or a folder of images", section="Evaluation")
    split: str = setting("", "the split to take, in files that have splits; empty: all rows")
    policy: str = setting("", "the captioner: a hub id or a folder, whose training settings become the defaults")
    captions: str = setting("", "in place of a policy: JSONL of id and caption, or a COCO results file")
    scorer: str = setting("", "the text-only model that answers the questions")
    judge: str = setting("", "the VLM that checks each sentence against the image, for the figure `supported`")
    instruction: str = setting(INSTRUCTION, "what the captioner is asked about each image")
    max_new_tokens: int = setting(2048, "the most tokens in a caption", least=1)
    beams: int = setting(1, "the width of beam search; 1 is greedy", least=1)
    temperature: float = setting(0.0, "sample the captions at this temperature; 0 is greedy")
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
        if self.temperature and self.beams > 1:
            raise UserError("give one of the settings temperature and beams")
        if 0 < self.temperature < 0.01:
            raise UserError("setting temperature must be 0, or at least 0.01")
        if self.compare and not self.scorer:
            raise UserError("setting compare needs a scorer: it compares accuracies")


# Captioning


def write_captions(
    sampler: Sampler, examples: Sequence[Example], instruction: str, beams: int = 1, seed: int | None = None
) -> Iterator[Record]:
    """With a seed, they are sampled."""
    for batch in prompt_batches(examples, IMAGES_PER_BATCH, sampler.policy.prompter, instruction):
        if seed is not None:
            rollout = sampler.sample(batch.prompts, 1, [derive_seed(seed, example.id) for example in batch.examples])
        elif beams > 1:
            rollout = sampler.beam_search(batch.prompts, beams)
        else:
            rollout = sampler.greedy(batch.prompts)
        for example, [caption] in zip(batch.examples, rollout.captions):
            yield {"id": example.id, "caption": str(caption), "tokens": caption.tokens, "finished": caption.finished}
        for example, cause in batch.unreadable:
            yield {"id": example.id, "error": cause}


def caption_all(settings: Settings, policy: Model, examples: Sequence[Example], journal: Journal) -> None:
    mine = ranks.share(examples)
    sampler = Sampler(policy, settings.max_new_tokens, settings.temperature or 1.0)
    seed = settings.seed if settings.temperature else None
    records = write_captions(sampler, mine, settings.instruction, settings.beams, seed)
    journal.record(((record["id"], record) for record in records), len(mine), "captioning")


# Scoring


def score_captions(
    scorer: Scorer | None, examples: Sequence[Example], captions: Mapping[str, Record], grade: Grade, controls: bool
) -> Collection[Record]:
    """A record for each example that has a caption, in order, on every rank. Each rank scores its share."""
    captioned = [example for example in examples if "caption" in captions.get(example.id, {})]
    ids = dict.fromkeys(example.id for example in captioned)
    on_demand = LazyMapping(ids, lambda image_id: captions[image_id] | {"id": image_id})
    if not scorer:  # there may be millions
        return on_demand.values()
    records = dict(on_demand)

    # Each image is also given the caption of the one that is halfway round the list: neighbours may be alike.
    texts = [record["caption"] for record in records.values()]
    half = len(texts) // 2
    other_caption = dict(zip(records, texts[half:] + texts[:half])) if half else {}

    mine: dict[str, Record] = {}
    batches = chunks(ranks.share(captioned), IMAGES_PER_BATCH)
    for batch in tqdm(batches, "scoring", unit="batch", leave=controls, disable=ranks.rank() > 0):
        own_captions = [records[example.id]["caption"] for example in batch]
        answered = answer_questions(scorer, batch, own_captions, grade)
        if controls:
            add_control("score_without_caption", scorer, batch, [""] * len(batch), answered, grade)
            if other_caption:
                others = [other_caption[example.id] for example in batch]
                add_control("score_with_other_caption", scorer, batch, others, answered, grade)
            add_verdicts("verdict_if_free_to_pass", scorer, batch, own_captions, answered)
            add_verdicts("verdict_without_caption", scorer, batch, [""] * len(batch), answered)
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


def add_verdicts(
    name: str, scorer: Scorer, examples: Sequence[Example], captions: list[str], records: list[Record]
) -> None:
    """Asks again, with leave to say that the caption does not cover the question."""
    extended = [tuple(map(with_cannot_answer, example.multiple_choice)) for example in examples]
    for record, questions, choices in zip(records, extended, scorer.choose(list(zip(captions, extended)))):
        for answer, question, choice in zip(record["answers"], questions, choices):
            answer[name] = verdict(question, choice)


def add_claims(judge: Model, examples: Sequence[Example], records: Sequence[Record]) -> None:
    """The judge sees the image, and checks each claim of its caption. Each rank checks its share."""
    by_id = {example.id: example for example in examples}
    mine: dict[str, list[Claim]] = {}
    batches = chunks(ranks.share(records), IMAGES_PER_BATCH)
    for batch in tqdm(batches, "checking claims", unit="batch", leave=False, disable=ranks.rank() > 0):
        ids = [record["id"] for record in batch]
        groups = [[record["caption"]] for record in batch]  # of one caption each
        mine.update(zip(ids, check_claims(judge, [by_id[image_id] for image_id in ids], groups)))
    checked = ChainMap(*ranks.gather(mine))
    for record in records:
        record["claims"] = [claim._asdict() for claim in checked[record["id"]]]
        record["supported"] = supported_reward(checked[record["id"]])


# The command


def find_faults(scorer: Scorer | None, judge: Model | None, benchmarks: Sequence[Benchmark]) -> list[str]:
    """Warnings about a scorer or a judge that fails its quick test."""
    faults = []
    if scorer:
        for benchmark in benchmarks:
            scorer_checks.require_legible(scorer, benchmark.examples)
        faults.append(scorer_checks.reading_fault(scorer))
    if judge:
        faults.append(judging_fault(judge))
    return [f"Warning: {fault}, so its figures say little about the captions." for fault in faults if fault]


def main(settings: Settings) -> None:
    with Evaluation(settings) as evaluation:  # the benchmarks, and the output folder
        pending = evaluation.images_to_caption()
        rows = IMAGES_PER_BATCH if pending else 0
        preflight.check_inference(settings, evaluation.models, rows, settings.max_new_tokens)
        scorer = Scorer(Model(settings.scorer, "scorer", settings)) if settings.scorer else None
        judge = Model(settings.judge, "judge", settings) if settings.judge else None
        policy = Model(settings.policy, "policy", settings) if pending else None
        preflight.say_what_is_on(policy, scorer.model if scorer else None, judge)
        warnings = find_faults(scorer, judge, evaluation.benchmarks)
        for warning in warnings:
            ranks.say(warning)

        if policy:
            caption_all(settings, policy, pending, evaluation.journal)
        evaluation.collect_captions()
        for benchmark in evaluation.benchmarks:
            examples, captions = benchmark.examples, benchmark.captions
            benchmark.records = score_captions(scorer, examples, captions, benchmark.grade, controls=True)
            if judge:
                benchmark.records = list(benchmark.records)
                add_claims(judge, examples, benchmark.records)
        ranks.on_first(lambda: evaluation.write_results(warnings))


def command() -> None:
    settings = parse_settings(Settings, __doc__)
    with ranks.job(settings.ranks):
        main(settings)


if __name__ == "__main__":
    run_main(command)
