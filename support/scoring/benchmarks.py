"""Evaluation's files: the benchmarks and captions that go in, and the folder of results that comes out."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from data import Example, load_examples
from support import files, ranks
from support.errors import UserError
from support.images import ImageSource, image_as_text
from support.lazy import LazyMapping
from support.readers.formats import read_captions
from support.readers.left_out import say, summary, unused_fields
from support.runs import validity
from support.runs.journal import Journal
from support.scoring import results, table, text_metrics
from support.scoring.answers import Grade, Record

if TYPE_CHECKING:
    from evaluate import Settings

OUTPUTS = ("results.json", "scores.jsonl", "captions.jsonl", "coco_results.json", "unreadable.jsonl")
ONLY_FOR_SCORING = ("scorer", "the content of scorer", "judge", "the content of judge", "open_metric")
# In a comparison of two captioners, these should be the same.
CONDITIONS = ("scorer", "the content of scorer", "open_metric", "precision")
CAPTIONING_CONDITIONS = ("instruction", "max_new_tokens", "max_image_tokens", "beams", "temperature")


@dataclass
class Benchmark:
    name: str
    examples: list[Example]
    left_out: Counter[str]
    grade: Grade
    captions: Mapping[str, Record] = field(default_factory=dict)  # by id; a record has a "caption" or an "error"
    records: Collection[Record] = field(default_factory=list)  # those with a caption, once scored


def load_benchmarks(settings: "Settings") -> list[Benchmark]:
    """A benchmark is called by its file's name, or by its whole path where two files share a name."""
    sources = list(dict.fromkeys(settings.data))
    stems = Counter(Path(source).stem for source in sources)
    benchmarks = []
    for source in sources:
        name = Path(source).stem if stems[Path(source).stem] == 1 else source
        needs_images = bool(settings.policy or settings.judge)
        examples, left_out = load_examples(source, settings.image_root, settings.split, needs_images, settings.fields)
        say(summary(source, examples, left_out))
        benchmarks.append(Benchmark(name, examples, left_out, grade_for(name, settings.open_metric)))

    everything = [example for benchmark in benchmarks for example in benchmark.examples]
    unused = unused_fields(everything)
    if settings.scorer and not any(example.questions for example in everything):
        raise UserError(f"setting scorer is given, but the data has no questions for it{unused}")
    if settings.coco_metrics and not any(example.captions for example in everything):
        raise UserError(f"setting coco_metrics is on, but the data has no reference captions{unused}")
    for metric in text_metrics.COCO_METRICS if settings.coco_metrics else ():
        text_metrics.coco_scorer(metric)
    return benchmarks


def grade_for(name: str, open_metric: str) -> Grade:
    is_document_vqa = re.search("(info|infographics?|doc)[-_]?vqa", name.lower())
    if open_metric == "anls" or (open_metric == "auto" and is_document_vqa):
        return text_metrics.anls
    return text_metrics.relaxed_accuracy


class Evaluation(ExitStack):
    """It finds every fault that it can before a model loads. Every rank makes the same calls."""

    def __init__(self, settings: "Settings") -> None:
        super().__init__()
        self.settings = settings
        self.out = Path(settings.out)
        self.benchmarks = load_benchmarks(settings)
        self.other_scores = read_scores(Path(settings.compare)) if settings.compare else None
        if settings.captions:
            self.take_given_captions()

        roles = {"policy": settings.policy, "scorer": settings.scorer, "judge": settings.judge}
        self.models = {role: name for role, name in roles.items() if name}
        self.identity = validity.identity(settings, self.models)
        self.identity["the content of captions"] = settings.captions and files.digest(Path(settings.captions))
        earlier = files.read_json(self.out / "results.json").get("settings", {})
        if earlier.get("scorer") or earlier.get("judge"):  # its results would be lost; adding the other loses none
            given = {name: value for name, value in earlier.items() if value or name not in ONLY_FOR_SCORING}
            validity.require_none(validity.changes(given, self.identity), self.out, settings.accept_changes)

        captioning = {name: value for name, value in self.identity.items() if name not in ONLY_FOR_SCORING}
        outputs = [self.out / name for name in OUTPUTS]
        journal = Journal(self.out / ".progress", captioning, outputs, self.version_1_identity, settings.accept_changes)
        self.journal = self.enter_context(journal)

    def version_1_identity(self) -> validity.Identity:
        weights = sorted(Path(self.settings.policy).glob("*.safetensors")) if self.settings.policy else []
        return {
            "the content of data": [validity.data_digest(benchmark.examples) for benchmark in self.benchmarks],
            "the date of the policy's weights": [path.stat().st_mtime for path in weights],
        }

    def all_examples(self) -> Iterator[tuple[Benchmark, Example, str]]:
        """Each with an id that is its own among all the benchmarks."""
        for benchmark in self.benchmarks:
            prefix = f"{benchmark.name}/" if len(self.benchmarks) > 1 else ""
            for example in benchmark.examples:
                yield benchmark, example, prefix + example.id

    def take_given_captions(self) -> None:
        """The file may name an image by `benchmark/id`, or by its id if that is unambiguous."""
        path = self.settings.captions
        captions = read_captions(path)
        images_with_id = defaultdict(set)
        for _, example, _ in self.all_examples():
            images_with_id[example.id].add(example.image)
        for benchmark in self.benchmarks:
            found: dict[str, Record] = {}
            benchmark.captions = found
            for example in benchmark.examples:
                long_id = f"{benchmark.name}/{example.id}"
                if long_id in captions:
                    found[example.id] = {"caption": captions[long_id]}
                elif example.id in captions and len(images_with_id[example.id]) > 1:
                    raise UserError(f"{path}: the id {example.id!r} is in several benchmarks; write it as '{long_id}'")
                elif example.id in captions:
                    found[example.id] = {"caption": captions[example.id]}
        if not any(benchmark.captions for benchmark in self.benchmarks):
            theirs, ours = next(iter(captions), None), next(iter(images_with_id))
            raise UserError(
                f"{path} has a caption for none of the images: its ids are like {theirs!r}, the data's {ours!r}"
            )

    def images_to_caption(self) -> list[Example]:
        """An image that is in several benchmarks is captioned once."""
        if not self.settings.policy:
            return []
        self.first_with: dict[ImageSource, Example] = {}
        for _, example, full_id in self.all_examples():
            self.first_with.setdefault(
                example.image, example if full_id == example.id else replace(example, id=full_id)
            )
        return self.journal.pending({example.id: example for example in self.first_with.values()})

    def collect_captions(self) -> None:
        if not self.settings.policy:
            return
        done = self.journal.results()

        def caption_of(images: dict[str, ImageSource], image_id: str) -> Record:
            return done[self.first_with[images[image_id]].id]

        for benchmark in self.benchmarks:
            images = {example.id: example.image for example in benchmark.examples}
            benchmark.captions = LazyMapping(images, partial(caption_of, images))
        ranks.on_first(self.write_captions)

    def write_captions(self) -> None:
        """captions.jsonl is a data file: its image paths start from its own folder."""

        def rows_with(key: str) -> Iterator[tuple[Record, ImageSource]]:
            for benchmark, example, full_id in self.all_examples():
                record = benchmark.captions[example.id]
                if key in record:
                    yield record | {"id": full_id}, example.image

        folder = self.out.resolve()
        rows = ({"id": row["id"], "image": image_as_text(image, folder)} | row for row, image in rows_with("caption"))
        files.write_lines(self.out / "captions.jsonl", rows)
        files.write_lines(self.out / "unreadable.jsonl", (row for row, _ in rows_with("error")))
        as_coco = ({"image_id": coco_id(row["id"]), "caption": row["caption"]} for row, _ in rows_with("caption"))
        files.write_json_array(self.out / "coco_results.json", as_coco)

    def scores(self) -> Iterator[Record]:
        for benchmark in self.benchmarks:
            for record in benchmark.records:
                yield {"benchmark": benchmark.name, **record}

    def write_results(self, warnings: list[str]) -> None:
        summaries = {}
        for benchmark in self.benchmarks:
            figures = results.summarise(benchmark.records, benchmark.examples, self.settings.coco_metrics)
            figures["not_scored"] = dict(benchmark.left_out + Counter(self.reasons_not_scored(benchmark)))
            if self.other_scores is not None:
                others = self.other_scores.get(benchmark.name, [])
                figures["compared"] = results.paired_difference(benchmark.records, others)
                differences = self.differences_from_other()
                if differences:
                    figures["compared"]["other_differences"] = differences
            summaries[benchmark.name] = figures

        files.write_lines(self.out / "scores.jsonl", self.scores())
        details = {"benchmarks": summaries, "settings": self.identity, "warnings": warnings}
        files.write_json(self.out / "results.json", results.overall(summaries) | details)
        print("\n".join([table.as_text(summaries), *warnings]))
        if not any(figures.get("questions" if self.settings.scorer else "images") for figures in summaries.values()):
            raise UserError(f"nothing was scored; {self.out / 'results.json'} counts the reasons")

    def reasons_not_scored(self, benchmark: Benchmark) -> Iterator[str]:
        for example in benchmark.examples:
            record = benchmark.captions.get(example.id, {})
            if "caption" not in record:
                yield "unreadable images" if "error" in record else "images without a caption"
            elif self.settings.scorer and not example.questions:
                yield "images without a question"

    def differences_from_other(self) -> list[str]:
        """Besides the captioner: what else the difference in accuracy may come from."""
        other = files.read_json(Path(self.settings.compare) / "results.json").get("settings", {})
        both_captioned = self.settings.policy and other.get("policy")
        names = CONDITIONS + CAPTIONING_CONDITIONS if both_captioned else CONDITIONS
        return validity.changes(other, {name: self.identity[name] for name in names})


def coco_id(image_id: str) -> int | str:
    return int(image_id) if re.fullmatch("0|[1-9][0-9]*", image_id) else image_id


def read_scores(folder: Path) -> dict[str, list[Record]]:
    rows = files.read_lines(folder / "scores.jsonl")
    if not any(row.get("answers") for row in rows):
        raise UserError(f"setting compare: {folder} is not the --out of an evaluation with a scorer")
    by_benchmark = defaultdict(list)
    for row in rows:
        by_benchmark[row["benchmark"]].append(row)
    return by_benchmark
