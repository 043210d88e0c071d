"""What the checks on saved work add to the start of a job on 75,000 images of 100 kB. It needs 8 GB of disk.

python -m bench.validity
"""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from data import Example
from support.runs import validity
from support.runs.journal import Journal
from support.runs.used_images import UsedImages
from support.training.examples import ids_of_copies

IMAGES, HELD_OUT = 75_000, 500


def timed(name: str, work: Callable[[], object]) -> None:
    start, start_cpu = time.perf_counter(), time.process_time()
    work()
    print(f"| {name} | {time.perf_counter() - start:.1f} | {time.process_time() - start_cpu:.1f} |", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        examples = [Example(str(index), f"{name}/{index}.jpg") for index in range(IMAGES)]
        for index, example in enumerate(examples):
            Path(str(example.image)).write_bytes(os.urandom(16) + bytes(80_000 + index % 40_000))

        def start_journal(finish: bool = False) -> None:
            with Journal(folder / "journal", {}, [folder / "out"], dict) as journal:
                pending = journal.pending({example.id: example for example in examples})
                if finish:
                    journal.record(((example.id, {"caption": "x" * 2000}) for example in pending), 0, "")

        start_journal(finish=True)
        UsedImages(folder, examples, []).add("train_data", {one.id: validity.stamp(one.image) for one in examples})
        print("| Check | Seconds | CPU seconds |\n|---|---|---|")
        timed("Evaluation or curation resumes", start_journal)
        timed("Training resumes", UsedImages(folder, examples, []).changes)
        timed(
            "Training looks for held-out images",
            lambda: ids_of_copies(examples[HELD_OUT:], examples[:HELD_OUT]),
        )
        timed("A model of 7.5 GB", lambda: validity.model_digest(sparse_model(folder), "policy"))
        for example in examples:
            os.utime(str(example.image))
        timed("Evaluation resumes after every file's date has changed", start_journal)


def sparse_model(folder: Path) -> str:
    for shard in range(2):
        with (folder / f"{shard}.safetensors").open("wb") as file:
            file.truncate(3_750_000_000)
    return str(folder)


if __name__ == "__main__":
    main()
