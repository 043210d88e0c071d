"""For whoever has a GPU: the GPU tests, then two steps of the paper's recipe with evaluation. Nothing is downloaded.

    make gpu-check        or        python -m bench.gpu_check [--setting value ...]

The models have the true shapes and random weights, and the images have mixed sizes. It takes 14 GB of temporary disk.
Cards that cannot hold the whole recipe get LoRA. Without a GPU it runs on tiny models, which checks only this script.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from PIL import Image

from bench import workloads
from engine.graphs import WORKSPACE
from engine.switches import ON
from support import hardware, preflight, sizes
from support.errors import UserError, run_main
from support.runs.held_out import Evaluator
from support.runs.step_log import StepLog
from support.settings import parse_settings
from support.training.examples import load_data
from support.training.models import model_names
from train_grpo import Settings, Trainer

ROOT = Path(__file__).resolve().parent.parent
IMAGES, HELD_OUT = 8, 3


def gpu_tests(table: dict[str, str]) -> bool:
    chosen = ["-m", "gpu", "tests/engine"] if torch.cuda.is_available() else ["tests/engine/test_gpu.py"]
    command = [sys.executable, "-m", "pytest", "-q", *chosen]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    print(finished.stdout + finished.stderr)
    table["GPU tests"] = finished.stdout.strip().rpartition("\n")[2]
    return finished.returncode == 0


def workload(folder: Path) -> Settings:
    true_size = torch.cuda.is_available()
    image_tokens, caption_tokens = (1000, 200) if true_size else (64, 8)
    flags = workloads.random_workload(folder, true_size, IMAGES + HELD_OUT, image_tokens, caption_tokens)
    torch.cuda.empty_cache()
    for index in range(IMAGES + HELD_OUT):
        with Image.open(folder / f"{index}.jpg") as image:
            resized = image.resize((image.width // (1 + index % 3), image.height // (1 + index % 2)))
        resized.save(folder / f"{index}.jpg")

    flags += [f"--out={folder}/out", f"--images_per_step={IMAGES // 2}", "--steps=2", "--micro_batch_tokens=6144"]
    settings = parse_settings(Settings, None, flags + sys.argv[1:])
    shapes = sizes.shapes_of(model_names(settings, []), settings.precision)
    if sum(sizes.training_memory(shapes, settings, 1).values()) > 0.8 * hardware.memory_bytes():
        settings.lora_rank = 16
    return settings


def two_steps(table: dict[str, str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        settings = workload(Path(folder))
        examples, _ = load_data(settings)
        trainer = Trainer(settings, examples[:IMAGES], examples[IMAGES:])
        evaluate = Evaluator(trainer)
        assert trainer.scorer
        table["Training"] = "LoRA" if settings.lora_rank else "every weight"
        checked = {"the policy's engine": trainer.policy.engine, "the scorer's engine": trainer.scorer.model.engine}
        checked_off = [name for name, is_on in {**checked, **ON}.items() if not is_on]
        table["Turned off"] = ", ".join(checked_off) or "nothing"

        for step in range(settings.steps):
            evaluate(trainer.held_out)
            log = StepLog()
            trainer.step(trainer.batch(step), log)
            figures = {name: log.metrics[name] for name in ("seconds", "peak_memory_gb", "logprob_gap", "grad_norm")}
            table[f"Step {step + 1}"] = ", ".join(f"{name} {value:.3g}" for name, value in figures.items() if value)
        table["CUDA graphs captured"] = str(WORKSPACE.captures)
        return trainer.optimizer.updates == settings.steps and not (checked_off and torch.cuda.is_available())


def main() -> None:
    hardware.require_driver()
    hardware.set_up()
    start = time.monotonic()
    table = {"Device": f"{hardware.device_name()}, {preflight.gigabytes(hardware.memory_bytes())}"}
    table["GPUs"] = str(torch.cuda.device_count())
    table["Versions"] = f"torch {torch.__version__}, transformers {transformers.__version__}"
    passed = False
    try:
        passed = gpu_tests(table) & two_steps(table)
    finally:
        table["Result"] = f"{'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s"
        print("\n| nano-caprl GPU check | |\n|---|---|")
        for name, value in table.items():
            print(f"| {name} | {value} |")
    if not passed:
        raise UserError("the check failed; please report the table, and the output above it")


if __name__ == "__main__":
    run_main(main)
