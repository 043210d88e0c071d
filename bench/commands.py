"""Each command's wall time on a small and a large input, start-up included.

    python -m bench.commands DATA

DATA is a data file of at least 24 photographs with multiple-choice questions.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.random_models import save_random_model

SIZES = 3, 24  # images
VLM, SCORER = "HuggingFaceTB/SmolVLM-256M-Instruct", "google/flan-t5-base"


def commands(data: Path, images: int, llava: str) -> dict[str, str]:
    curate = f"--data {data} --model {VLM} --max_image_tokens 64"
    evaluate = f"evaluate.py --data {data} --policy {VLM} --scorer {SCORER} --max_image_tokens 64 --max_new_tokens 48"
    train = f"train_grpo.py --config demo --reward mcq --train_data {data} --eval_data= --save_every 0 --steps 1"
    train += f" --images_per_step {images // 3} --group_size 4 --questions_per_caption 2"
    return {
        "collect": f"curate.py collect {curate}",
        "generate": f"curate.py generate --data {data} --config generate_small",
        "filter": f"curate.py filter {curate} --min_questions 1",
        "evaluate": evaluate,
        "one step": train,
        "one step, --sampler generate": f"{train} --sampler generate",
        "one step, a tiny LLaVA": f"{train} --policy {llava}",
    }


def main() -> None:
    source = Path(sys.argv[1]).resolve()
    rows = [json.loads(line) for line in source.read_text(encoding="utf-8").splitlines()]
    with tempfile.TemporaryDirectory() as folder:
        llava = save_random_model("llava", Path(folder, "llava"))
        for images in SIZES:
            data = Path(folder, "data.jsonl")
            lines = [json.dumps(row | {"image": str(source.parent / row["image"])}) for row in rows[:images]]
            data.write_text("\n".join(lines), encoding="utf-8")
            for name, command in commands(data, images, llava).items():
                with tempfile.TemporaryDirectory() as out:
                    start = time.perf_counter()
                    arguments = [sys.executable, *command.split(), f"--out={out}/out.jsonl"]
                    subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
                    print(f"{name}, {images} images: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
