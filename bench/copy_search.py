"""Times the near-duplicate search among tables of one template, which differ in their numbers alone.

python -m bench.copy_search 30000 300000

Each table is eight rows from a pool of drawn rows, so that its sketch can be put together without drawing it.
One in 200 is a resized JPEG of an earlier one. The embeddings are random, with a cosine of 0.993 between any two.
The search opens the pairs that it proposes, as it does in `curate.py collect`.
"""

import io
import resource
import sys
import time
from base64 import b64encode
from collections.abc import Sequence
from functools import partial

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from support.curation.collect import Collect
from support.curation.copies import Signature, find_copies
from support.curation.image_checks import SKETCH_SIZE, sketch
from support.images import EmbeddedImage, open_image

ROWS, POOL, WIDTH, ROW_HEIGHT = 8, 2000, 640, 48
COPY_EVERY = 200


def draw_row(rng: np.random.Generator) -> Image.Image:
    row = Image.new("L", (WIDTH, ROW_HEIGHT), "white")
    pen = ImageDraw.Draw(row)
    font = ImageFont.load_default(16)
    for column in range(5):
        pen.text((30 + 120 * column, 14), f"{rng.uniform(0, 9999):.1f}", "black", font)
    return row


def table_file(rows: Sequence[Image.Image], as_copy: bool) -> bytes:
    table = Image.fromarray(np.concatenate([np.asarray(row) for row in rows]))
    file = io.BytesIO()
    if as_copy:
        table.resize((WIDTH * 5 // 8, table.height * 5 // 8)).save(file, "JPEG", quality=50)
    else:
        table.save(file, "PNG", compress_level=1)
    return file.getvalue()


def make_signatures(count: int) -> tuple[list[Signature], dict[int, int]]:
    """The signatures, and the original of each copy."""
    rng = np.random.default_rng(0)
    pool = [draw_row(rng) for _ in range(POOL)]
    strip_size = (SKETCH_SIZE[0], SKETCH_SIZE[1] // ROWS)
    strips = np.stack([np.asarray(row.resize(strip_size, Image.Resampling.BILINEAR)) for row in pool])
    tables = rng.integers(POOL, size=(count, ROWS))
    template = rng.normal(size=384)

    signatures, originals = [], {}
    for place in range(count):
        is_copy = place % COPY_EVERY == COPY_EVERY - 1
        if is_copy:
            originals[place] = int(rng.integers(place // 2)) * 2  # copies have odd places
        chosen = tables[originals.get(place, place)]
        rows = [pool[row] for row in chosen]
        image = EmbeddedImage(str(place), "memory", partial(table_file, rows, is_copy))
        tiny = sketch(open_image(image)) if is_copy else b64encode(strips[chosen].tobytes()).decode()
        embedding = template + rng.normal(scale=0.084, size=384)
        embedding = (embedding / np.linalg.norm(embedding)).astype(np.float16)
        signatures.append(Signature(image, tiny, b64encode(embedding.tobytes()).decode()))
    return signatures, originals


def main() -> None:
    print("| Signatures | CPU seconds | Seconds | Peak GB | Copies found | Distinct tables dropped |")
    for count in map(int, sys.argv[1:]):
        signatures, originals = make_signatures(count)
        cpu_start, start = time.process_time(), time.perf_counter()
        copies = list(find_copies(signatures, Collect.similarity))
        cpu_seconds, seconds = time.process_time() - cpu_start, time.perf_counter() - start

        found = sum(originals.get(copy.copy) == copy.original for copy in copies)
        wrong = sum(copy.copy not in originals for copy in copies)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        costs = f"{cpu_seconds:.0f} | {seconds:.0f} | {peak:.1f}"
        print(f"| {count:,} | {costs} | {found} of {len(originals)} | {wrong} |", flush=True)


if __name__ == "__main__":
    main()
