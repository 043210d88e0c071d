"""The time and memory of captioning a large folder, with a tiny model.

python -m bench.captioning 10000 100000
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from support.hardware import peak_ram_bytes
from tests.random_models import save_random_model


def main() -> None:
    print("| Images | CPU seconds | Peak GB |\n|---|---|---|")
    for count in map(int, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "images").mkdir()
            for index in range(count):
                Image.new("RGB", (32, 32), index).save(folder / f"images/{index}.png")
            flags = [f"--policy={save_random_model('idefics3', folder / 'policy')}", f"--out={folder}/out"]
            flags += [f"--data={folder}/images", "--max_new_tokens=4", "--max_image_tokens=4", "--precision=fp32"]
            quiet = subprocess.DEVNULL
            process = subprocess.Popen([sys.executable, "evaluate.py", *flags], stdout=quiet, stderr=quiet)
            start, peak = os.times(), 0
            while process.poll() is None:
                peak = max(peak, peak_ram_bytes(process.pid))
                time.sleep(0.1)
            if process.returncode:
                sys.exit("evaluate.py failed")
            end = os.times()
            seconds = end.children_user + end.children_system - start.children_user - start.children_system
            print(f"| {count:,} | {seconds:.0f} | {peak / 1e9:.2f} |", flush=True)


if __name__ == "__main__":
    main()
