"""Prism evaluation: the captioner sees the image but not the question; the scorer, the caption but not the image.

    python evaluate.py --data val.jsonl --out runs/eval --policy runs/demo/final --scorer google/flan-t5-base

Where the data has reference captions, it also gives CIDEr-D. Without a scorer it is a resumable batch captioner.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import MISSING, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from tqdm import tqdm

from data import Example, load_examples
from model import Model, Prefix
from reward import Scorer, answer_sheet, verdict, with_cannot_answer
from rollout import Sampler
from support import files, ranks
from support.batching import chunks, prefetched
from support.errors import UserError, run_main
from support.images import UnreadableImage, open_image
from support.runs.journal import Journal
from support.scoring import benchmarks, results, text_metrics
from support.settings import CommonSettings, identity, parse_settings, require_same, setting

INSTRUCTION = "Describe this image in detail."
IMAGES_PER_BATCH = 64
Record = dict[str, Any]  # one image: its id, its caption, and the scorer's answers


@dataclass(kw_only=True)
class Settings(CommonSettings):
    data: list[str] = setting(MISSING, "one or more benchmark files, or a folder of images")
    split: str = setting("", "the split to take, in files that have splits; empty: all rows")
    policy: str = setting("", "the captioner: a hub id or a folder, whose training settings become the defaults")
    captions: str = setting("", "in place of a policy: JSONL of id and caption, or a COCO results file")
    scorer: str = setting("", "the text-only model that answers the questions")
    instruction: str = setting(INSTRUCTION, "what the captioner is asked")
    max_new_tokens: int = setting(2048, "the longest caption", least=1)
    beams: int = setting(1, "beam width; 1 is greedy", least=1)
    open_metric: Literal["auto", "relaxed", "anls"] = setting("auto", "auto is ANLS for InfoVQA and DocVQA files")
    coco_metrics: bool = setting(False, "also BLEU, ROUGE-L and METEOR, from pycocoevalcap", may_change=True)
    compare: str = setting("", "the --out of another evaluation, for the paired difference", may_change=True)


def prepare_prompts(
    policy: Model, examples: Sequence[Example], instruction: str, reply: str = ""
) -> tuple[list[tuple[Example, Prefix]], list[tuple[Example, str]]]:
    """The examples whose images open, with their prompts, and those whose images do not, with the cause."""
    ready, unreadable = [], []
    for example in examples:
        try:
            prompt = policy.prefix(open_image(example.image), instruction, reply)
            ready.append((example, policy.remember(example.image, prompt)))
        except UnreadableImage as error:
            unreadable.append((example, f"{example.id}: {error}"))
    return ready, unreadable


def write_captions(
    sampler: Sampler, examples: Sequence[Example], instruction: str, beams: int = 1, reply: str = ""
) -> Iterator[Record]:
    batches = chunks(examples, IMAGES_PER_BATCH)
    for ready, unreadable in prefetched(
        lambda part: prepare_prompts(sampler.policy, part, instruction, reply), batches
    ):
        prompts = [prompt for _, prompt in ready]
        rollout = sampler.beam_search(prompts, beams) if beams > 1 else sampler.greedy(prompts)
        for (example, _), [caption] in zip(ready, rollout.captions):
            yield {"id": example.id, "caption": str(caption), "tokens": caption.tokens, "finished": caption.finished}
        for example, cause in unreadable:
            yield {"id": example.id, "error": cause}


def answer_questions(
    scorer: Scorer, examples: Sequence[Example], captions: Sequence[str], grade: Callable[[str, Sequence[str]], float]
) -> list[Record]:
    """Per image, the scorer's answer and score for each question: the multiple-choice ones, then the open ones."""
    closed = [tuple(question for question in example.questions if question.options) for example in examples]
    opened = [tuple(question for question in example.questions if not question.options) for example in examples]
    choices, cut = scorer.choose(list(zip(captions, closed))), scorer.cut
    replies, cut = scorer.write(list(zip(captions, opened))), cut | scorer.cut
    records = []
    for index, caption in enumerate(captions):
        answers = answer_sheet(closed[index], choices[index])
        scores = [float(answer["verdict"] == "right") for answer in answers]
        for question, reply in zip(opened[index], replies[index]):
            scores.append(grade(reply, question.accepted))
            answers.append({"question": question.text, "answer": " | ".join(question.accepted), "scorer": reply})
            answers[-1]["verdict"] = "right" if scores[-1] else "wrong"
        for answer, score, question in zip(answers, scores, closed[index] + opened[index]):
            answer |= {"score": score, "category": question.category}
        records.append({"answers": answers, "cut": caption in cut})
    return records


def add_controls(
    scorer: Scorer, examples: Sequence[Example], records: list[Record], grade: Callable[[str, Sequence[str]], float]
) -> None:
    """Asks twice more: with no caption, and with leave to say that the caption does not cover the question."""
    blind = answer_questions(scorer, examples, [""] * len(examples), grade)
    extended = [tuple(with_cannot_answer(q) for q in example.questions if q.options) for example in examples]
    choices = scorer.choose([(record["caption"], asked) for record, asked in zip(records, extended)])
    for record, without_caption, asked, chosen in zip(records, blind, extended, choices):
        for answer, guess in zip(record["answers"], without_caption["answers"]):
            answer["score_without_caption"] = guess["score"]
        for answer, question, choice in zip(record["answers"], asked, chosen):
            answer["verdict_if_free_to_pass"] = verdict(question, choice)


def score_captions(
    scorer: Scorer | None, examples: Sequence[Example], captions: dict[str, Record], metric: str, controls: bool
) -> list[Record]:
    """A record for each example that has a caption, in order, on every rank. Each rank scores its share."""
    grade = text_metrics.anls if metric == "anls" else text_metrics.relaxed_accuracy
    captioned = [example for example in examples if "caption" in captions.get(example.id, {})]
    mine: list[Record] = []
    quiet = ranks.rank() > 0 or not (scorer and controls)
    for batch in tqdm(chunks(ranks.share(captioned), IMAGES_PER_BATCH), "scoring", unit="batch", disable=quiet):
        records = [captions[example.id] | {"id": example.id} for example in batch]
        if scorer:
            answered = answer_questions(scorer, batch, [record["caption"] for record in records], grade)
            records = [record | answers for record, answers in zip(records, answered)]
            if controls:
                add_controls(scorer, batch, records, grade)
        mine += records
    by_id = {record["id"]: record for part in ranks.gather(mine) for record in part}
    return [by_id[example.id] for example in captioned]


def evaluate_held_out(
    sampler: Sampler, scorer: Scorer | None, examples: Sequence[Example], instruction: str
) -> tuple[Record, list[Record]]:
    """The evaluation during training: greedy captions, their figures and their records."""
    parts = ranks.gather(list(write_captions(sampler, ranks.share(examples), instruction)))
    captions = {record["id"]: record for part in parts for record in part}
    records = score_captions(scorer, examples, captions, "relaxed", controls=False)
    for error in (record["error"] for record in captions.values() if "error" in record):
        ranks.say(f"Skipped in eval_data: {error}")
    summary = results.summarise(records, {example.id: example.captions for example in examples})
    return summary | {"unreadable": len(examples) - len(records)}, records


def caption_benchmarks(settings: Settings, journal: Journal, named: dict[str, list[Example]]) -> dict[str, Record]:
    """A caption for each full id. An image that is in several benchmarks is captioned once."""
    everything = [
        replace(example, id=benchmarks.full_id(named, name, example.id)) for name in named for example in named[name]
    ]
    first_with = {example.image: example for example in reversed(everything)}
    if pending := journal.pending({e.id: e for e in everything if first_with[e.image] is e}):
        policy = Model(settings.policy, "policy", settings)
        sampler = Sampler(policy, settings.max_new_tokens, 1.0, settings.sampler, settings.sampling_tokens)
        written = write_captions(sampler, pending, settings.instruction, settings.beams)
        journal.record(((record["id"], record) for record in written), len(pending), "captioning")
    done = journal.results()
    return {example.id: done[first_with[example.image].id] | {"id": example.id} for example in everything}


def main(settings: Settings) -> None:
    if bool(settings.policy) == bool(settings.captions):
        raise UserError("give one of the settings policy and captions")
    out, sources = Path(settings.out), benchmarks.by_name(settings.data)
    named, not_scored = {}, {}
    for name, source in sources.items():
        needs_images = bool(settings.policy)
        named[name], not_scored[name] = load_examples(source, settings.image_root, settings.split, needs_images)
    others = benchmarks.read_scores(settings.compare) if settings.compare else None
    given = benchmarks.given_captions(settings.captions, named) if settings.captions else None
    for name in text_metrics.COCO_METRICS if settings.coco_metrics else ():
        text_metrics.coco_scorer(name)

    this_run = identity(settings) | benchmarks.fingerprints(settings, named)
    if (earlier := files.read_json(out / "results.json")).get("settings", {}).get("scorer"):
        require_same(earlier["settings"], this_run, out)
    captioning = {name: value for name, value in this_run.items() if name not in ("scorer", "open_metric")}
    with Journal(out / ".progress", captioning, [out / name for name in benchmarks.OUTPUTS]) as journal:
        scorer = None
        if settings.scorer and any(example.questions for examples in named.values() for example in examples):
            scorer = Scorer(Model(settings.scorer, "scorer", settings), settings.sampler == "generate")
        captions = given or caption_benchmarks(settings, journal, named)
        if not given:
            ranks.on_first(lambda: benchmarks.write_captions(out, captions))

        summaries, scores = {}, []
        for name, examples in named.items():
            own = {e.id: captions.get(benchmarks.full_id(named, name, e.id), {}) for e in examples}
            metric = benchmarks.open_metric(name) if settings.open_metric == "auto" else settings.open_metric
            records = score_captions(scorer, examples, own, metric, controls=True)
            not_scored[name] += Counter(benchmarks.reasons_not_scored(examples, own, scorer is not None))
            references = {example.id: example.captions for example in examples}
            summaries[name] = results.summarise(records, references, settings.coco_metrics)
            summaries[name]["not_scored"] = dict(not_scored[name])
            if others is not None:
                summaries[name]["compared"] = results.paired_difference(records, others.get(name, []))
            scores += [{"benchmark": name, **record} for record in records]
        if ranks.rank() == 0:
            files.write_lines(out / "scores.jsonl", scores)
            details = {"benchmarks": summaries, "settings": this_run}
            files.write_json(out / "results.json", results.overall(summaries) | details)
            print(results.table(summaries))


def command() -> None:
    settings = parse_settings(Settings, __doc__)
    settings = parse_settings(Settings, __doc__, **benchmarks.trained_with(settings.policy))
    with ranks.job(settings.ranks):
        main(settings)


if __name__ == "__main__":
    run_main(command)
