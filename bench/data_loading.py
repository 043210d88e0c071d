"""Time and peak memory of load_examples on large files, which are made in a temporary folder and then deleted.

python bench/data_loading.py [--scale 0.1]
"""

import argparse
import base64
import io
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))

from data import load_examples
from support.images import open_image

OPTIONS = ["a red kayak", "a blue canoe", "a white sailing boat", "a grey ferry"]
OPENED = 200  # embedded images, to time one


def write_jsonl(path: Path, rows: int) -> None:
    with path.open("w") as file:
        for row in range(rows):
            (path.parent / f"{row}.jpg").touch()
            questions = []
            for place in range(5):
                text = f"What is at place {place} in picture {row}?"
                questions.append({"question": text, "options": OPTIONS, "answer": "B"})
            line = json.dumps({"id": row, "image": f"{row}.jpg", "questions": questions})
            print(line, file=file)


def write_tsv(path: Path, rows: int) -> None:
    jpeg = io.BytesIO()
    noise = Image.effect_noise((500, 375), 60)
    noise.convert("RGB").save(jpeg, "JPEG", quality=90)
    with path.open("w") as file:
        print("index", "image", "question", *"ABCD", "answer", sep="\t", file=file)
        for row in range(rows):
            tail = str(row).encode().ljust(20_000)  # a decoder ignores this; it makes the images differ
            image = base64.b64encode(jpeg.getvalue() + tail).decode()
            print(row, image, "What is on the lake?", *OPTIONS, "B", sep="\t", file=file)


def measure(path: Path) -> None:
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    examples, _ = load_examples(str(path))
    wall = time.perf_counter() - wall_start
    cpu = time.process_time() - cpu_start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB
    print(f"{path.name}: {len(examples):,} rows, {path.stat().st_size / 1e6:,.0f} MB", end=": ")
    print(f"{wall:.1f} s wall, {cpu:.1f} s CPU, peak memory {peak / 1e6:,.0f} MB", flush=True)
    if isinstance(examples[0].image, str):
        return
    start = time.perf_counter()
    for example in random.choices(examples, k=OPENED):
        open_image(example.image)
    milliseconds = (time.perf_counter() - start) / OPENED * 1000
    print(f"  open_image in random order: {milliseconds:.1f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every file's rows")
    scale = parser.parse_args().scale
    for name, write, rows in [
        ("paper_size.jsonl", write_jsonl, 75_000),
        ("ten_times.jsonl", write_jsonl, 750_000),
        ("embedded.tsv", write_tsv, 5_000),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, name)
            write(path, round(rows * scale))
            process = multiprocessing.get_context("spawn").Process(target=measure, args=(path,))  # its own peak
            process.start()
            process.join()


if __name__ == "__main__":
    main()
