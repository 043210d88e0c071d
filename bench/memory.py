"""One GPU's memory in a step of each of the paper's configs, on random weights of the true shapes.

    python -m bench.memory

Every layer is recomputed, so this is what a run needs, and not the spare room that it would use to save time. Without
a GPU it runs on tiny models, which checks only this script.
"""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

import torch

from bench import workloads
from engine.graphs import WORKSPACE
from support import hardware
from support.runs.step_log import StepLog
from support.settings import parse_settings
from support.training.examples import load_data
from train_grpo import Settings, Trainer

RANKS = {"caprl": 8, "caprl_released": 8, "caprl_lora": 1}
IMAGE_TOKENS = 1024


def measure(config: str, folder: Path) -> dict[str, int]:
    """Bytes, by what they hold."""
    hardware.set_up()
    files = [f"--policy={folder}/qwen2_5_vl", f"--scorer={folder}/qwen2", f"--train_data={folder}/data.jsonl"]
    settings = parse_settings(Settings, None, [f"--config={config}", *files, "--check_scorer=false"])
    settings.images_per_step //= RANKS[config]
    if not torch.cuda.is_available():
        settings.max_new_tokens = 16
    trainer = workloads.one_of_eight(settings) if RANKS[config] == 8 else Trainer(settings, *load_data(settings))
    at_rest = torch.cuda.memory_allocated()
    with patch("support.hardware.spare_gpu_bytes", return_value=0):
        trainer.step(workloads.batch_with_set_lengths(trainer, 0), StepLog())

    optimizer = sum(flat.nbytes for flat in (trainer.optimizer.gradient, *trainer.optimizer.state.values()))
    cache, peak = WORKSPACE.storage.nbytes, torch.cuda.max_memory_allocated()
    parts = {"weights": at_rest - optimizer, "gradient and optimizer": optimizer, "KV cache": cache}
    return parts | {"activations": peak - at_rest - cache, "peak": peak, "reserved": torch.cuda.max_memory_reserved()}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh_process:
        true_size = torch.cuda.is_available()
        workloads.random_workload(Path(folder), true_size, 16, IMAGE_TOKENS if true_size else 16, 512)
        torch.cuda.empty_cache()
        for config in RANKS:
            parts = fresh_process.submit(measure, config, Path(folder)).result()
            print(f"{config}, in GB:", ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items()))


if __name__ == "__main__":
    main()
