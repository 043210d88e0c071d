"""Each command's wall time on a small and a large input, start-up included, and what each further image costs.

    python -m bench.commands DATA [WORD ...]

DATA is a data file of at least 32 photographs with multiple-choice questions. Words pick the rows whose names have one.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from data import load_examples, to_row
from support import files

VLM, SCORER = "HuggingFaceTB/SmolVLM-256M-Instruct", "google/flan-t5-base"
CURATE = f"--data {{data}} --model {VLM} --max_image_tokens 64"
FILTER = f"curate.py filter {CURATE} --min_questions 1 --min_with_image 0"
EVALUATE = f"evaluate.py --data {{data}} --policy {VLM} --max_image_tokens 64 --max_new_tokens 48"
TRAIN = "train_grpo.py --config demo --reward mcq --train_data {data} --eval_data= --steps 1 --images_per_step {images}"
PLAIN = " --sampler generate"
# The same model, as the code would treat it if the engine did not know its family.
OUTSIDE = "import runpy, sys; from engine import shared; shared.SHARED_FAMILIES.clear(); sys.argv.pop(0); "
OUTSIDE += "runpy.run_path(sys.argv[0], run_name='__main__')"

ROWS = {  # the command, and the images of its small and its large input
    "collect": (f"curate.py collect {CURATE}", 2, 32),
    "generate": ("curate.py generate --data {data} --config generate_small", 2, 32),
    "filter": (FILTER, 2, 32),
    "filter, outside the engine": (FILTER, 1, 4),
    "filter, plain": (FILTER + PLAIN, 1, 4),
    "caption": (EVALUATE, 2, 32),
    "caption, plain": (EVALUATE + PLAIN, 2, 32),
    "evaluate": (f"{EVALUATE} --scorer {SCORER}", 2, 32),
    "train": (TRAIN, 1, 8),
    "train, outside the engine": (TRAIN, 1, 4),
    "train, plain": (TRAIN + PLAIN, 1, 4),
}


def seconds_for(name: str, source: str, images: int) -> float:
    examples, _ = load_examples(source)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.jsonl")
        files.write_lines(data, (to_row(example, data.parent) for example in examples[:images]))
        python = [sys.executable, "-c", OUTSIDE] if "outside" in name else [sys.executable]
        command = ROWS[name][0].format(data=data, images=images).split()
        start = time.perf_counter()
        finished = subprocess.run([*python, *command, f"--out={folder}/out.jsonl"], capture_output=True, text=True)
        if finished.returncode:
            sys.exit(f"{name} failed:\n{finished.stderr[-3000:]}")
        return time.perf_counter() - start


def main() -> None:
    source, *words = sys.argv[1:]
    print("| Command | Images | Seconds | Seconds for each further image |\n|---|---|---|---|")
    for name, (_, few, many) in ROWS.items():
        if not words or any(word in name for word in words):
            short, long = seconds_for(name, source, few), seconds_for(name, source, many)
            each = (long - short) / (many - few)
            print(f"| {name} | {few}, {many} | {short:.0f}, {long:.0f} | {each:.2f} |", flush=True)


if __name__ == "__main__":
    main()
