"""Writes version_1.tar.xz: what users stored with commit 8f7e667. Run it from a checkout of that commit:

python PATH/write_version_1.py
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from PIL import Image

TRAIN = "--policy policy --scorer scorer --train_data data/scenes.jsonl --check_scorer false --precision fp32"
TRAIN += " --images_per_step 2 --group_size 3 --max_new_tokens 6 --max_image_tokens 4 --lr 1e-3 --warmup_steps 0"
TRAIN += " --schedule constant --keep_checkpoints 1 --freeze_vision"
MODEL = "--data data/scenes.jsonl --max_image_tokens 4 --precision fp32"
COMMANDS = {
    "learned": f"train_grpo.py {TRAIN} --advantage learned --baseline_warmup 1 --out learned --steps 2",
    # Its `length` is always 1, and it has trained on its eval_data: a new run would be refused for each.
    "lora": f"train_grpo.py {TRAIN} --lora_rank 1 --reward mcq+length --eval_data data/scenes.jsonl "
    "--out lora --steps 2",
    "evaluate": f"evaluate.py {MODEL} --policy policy --scorer scorer --max_new_tokens 6 --out evaluation",
    "collect": f"curate.py collect {MODEL} --model policy --embedder embedder --min_side 8 --out collect.jsonl",
    "generate": f"curate.py generate {MODEL} --model policy --max_new_tokens 6 --out generate.jsonl",
    "filter": f"curate.py filter {MODEL} --model policy --min_with_image 0 --out filter.jsonl",
}


def main():
    checkout = Path.cwd()
    sys.path.insert(0, str(checkout))
    from bench import random_models
    from support import scenes

    random_models.TINY_TEXT |= {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    random_models.TINY_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for role, family in {"policy": "idefics3", "scorer": "llama", "embedder": "dinov2"}.items():
            random_models.save_random_model(family, folder / role)
        os.utime(folder / "policy/model.safetensors", (10**9, 10**9))  # whole seconds survive the archive
        scenes.write_scenes(folder / "data", 4, "test")
        for path in folder.glob("data/*.png"):
            Image.open(path).resize((48, 48)).save(path)
        for command in COMMANDS.values():
            script, *flags = command.split()
            subprocess.run([sys.executable, checkout / script, *flags], cwd=folder, check=True)
        with tarfile.open(Path(__file__).with_name("version_1.tar.xz"), "w:xz") as archive:
            for path in sorted(folder.rglob("*")):
                if path.is_file() and path.name != "report.html":
                    archive.add(path, path.relative_to(folder))


if __name__ == "__main__":
    main()
