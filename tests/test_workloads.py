"""The benchmark's work is what its floor assumes."""

import numpy as np
import transformers
from random_models import qwen

from bench import floor, workloads
from data import Question
from reward import question_text
from support.prompts import Prompter


def test_the_scorer_reads_as_many_tokens_as_the_floor_counts(tmp_path):
    for part in qwen("qwen2", true_size=True):
        part.save_pretrained(tmp_path)
    prompter = Prompter(transformers.AutoTokenizer.from_pretrained(tmp_path), 0, "scorer")
    rng = np.random.default_rng(0)
    caption = prompter.decode(rng.integers(0, 151_000, 300).tolist())
    assert len(prompter.tokenizer.encode(f" {caption}")) == 300

    texts = [[workloads.random_words(count, rng) for count in (12, 3, 3, 3, 3)] for _ in range(2)]
    fork = prompter.fork(None, [question_text(Question(text, tuple(options), 0)) for text, *options in texts])
    assert [len(branch) for branch in fork.branches] == [floor.QUESTION_TOKENS] * 2
