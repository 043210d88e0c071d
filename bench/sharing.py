"""The filter, the causal scorer and the CIDEr-D reward, each beside the plain way of doing the same.

python -m bench.sharing FILE     a data file with questions and reference captions
"""

import sys
import time
from collections.abc import Callable
from itertools import cycle, islice
from statistics import fmean

import torch
import transformers
from pycocoevalcap.cider.cider import Cider as TheirCider
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from data import Example, keep_usable, load_examples
from model import Model
from reward import Scorer, draw_questions, question_text
from rollout import Caption
from support import hardware, loading
from support.curation.filter import Filter, balanced_shuffles, two_sided_accuracy
from support.images import open_image
from support.prompts import cap_image_tokens
from support.scoring import cider
from support.settings import ModelSettings

VLM, SCORER = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


def race(name: str, ours: Callable[[], object], plain: Callable[[], object]) -> None:
    ours()
    seconds = []
    for work in (plain, ours):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    print(f"| {name} | {seconds[0]:.3f} | {seconds[1]:.3f} | {seconds[0] / seconds[1]:.1f}x |", flush=True)


def race_filter(examples: list[Example]) -> None:
    settings = Filter(data="", out="", max_image_tokens=64)
    vlm, images = Model(VLM, "model", settings), [open_image(example.image) for example in examples]
    stock, processor = loading.load_pretrained(VLM, "model", "auto")
    cap_image_tokens(processor, settings.max_image_tokens)

    def plain() -> None:
        for example, image in zip(examples, images):
            for order in (order for question in example.questions for order in balanced_shuffles(question, 4, 0)):
                for shown in ([image], None):
                    text = vlm.prompter.render(question_text(order), bool(shown), "Answer:")
                    stock(**processor(text=text, images=shown, return_tensors="pt").to(stock.device), logits_to_keep=1)

    name = f"Filter: {len(examples)} images x 5 questions x 4 shuffles"
    race(name, lambda: two_sided_accuracy(vlm, settings, examples, images), plain)


def race_scorer(examples: list[Example]) -> None:
    scorer = Scorer(Model(SCORER, "scorer", ModelSettings()))
    stock, tokenizer = loading.load_pretrained(SCORER, "scorer", "auto")
    tokenizer.padding_side = "left"
    captions = [tokenizer.decode([*islice(cycle(tokenizer.encode(" ".join(e.captions))), 300)]) for e in examples]

    def plain() -> None:
        for caption, example in zip(captions, examples):
            texts = [
                scorer.model.prompter.render(f"Caption: {caption}\n\n{question_text(q)}") for q in example.questions
            ]
            stock(**tokenizer(texts, padding=True, return_tensors="pt").to(stock.device), logits_to_keep=1)

    readings = [(caption, example.questions) for caption, example in zip(captions, examples)]
    race(f"Scorer: {len(examples)} captions of 300 tokens x 5 questions", lambda: scorer.choose(readings), plain)


def race_cider(examples: list[Example], everything: list[Example]) -> None:
    metric = cider.Cider((example.captions for example in everything), count_end=True)
    captions = [[Caption(text) for text in islice(cycle(example.captions), 5)] for example in reversed(examples)]
    pairs = [(caption, example.captions) for example, group in zip(examples, captions) for caption in group]
    samples = {row: [" ".join(cider.words(caption))] for row, (caption, _) in enumerate(pairs)}
    references = {row: [" ".join(cider.words(text)) for text in texts] for row, (_, texts) in enumerate(pairs)}

    def ours() -> None:
        metric.reference_vector.cache_clear()  # as when every step brings new images
        for caption, its_references in pairs:
            metric.score(caption, its_references)

    race(f"CIDEr-D: {len(examples)} images x 5 captions", ours, lambda: TheirCider().compute_score(references, samples))


def compare_cider(examples: list[Example]) -> None:
    """End to end, each with its own tokenizer: every image's first reference is scored against the others."""
    theirs = [
        PTBTokenizer().tokenize({e.id: [{"caption": text} for text in e.captions[part]] for e in examples})
        for part in (slice(1, None), slice(1))
    ]
    metric = cider.Cider((example.captions[1:] for example in examples), count_end=False)
    ours = fmean(metric.score(example.captions[0], example.captions[1:]) for example in examples)
    print(f"\nCIDEr-D: ours {ours:.4f}, pycocoevalcap {TheirCider().compute_score(*theirs)[0]:.4f}")


@torch.no_grad()
def main() -> None:
    hardware.set_up()
    transformers.logging.set_verbosity_error()
    usable = keep_usable(load_examples(sys.argv[1])[0], sys.argv[1], questions=True, captions=True)
    examples = [draw_questions(example, 5, 0) for example in usable]
    print("| Work | Plain (s) | Ours (s) | Ratio |\n|---|---|---|---|")
    for contest, sizes in ((race_filter, (1, 3)), (race_scorer, (2, 16))):
        for size in sizes:
            contest(examples[:size])
    for size in (5, 40):
        race_cider(examples[:size], examples)
    compare_cider(examples)


if __name__ == "__main__":
    main()
