"""The time and memory of captioning a large folder, with a tiny model.

python -m bench.captioning 10000 100000
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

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
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit("evaluate.py failed")
            seconds = usage.ru_utime + usage.ru_stime
            print(f"| {count:,} | {seconds:.0f} | {usage.ru_maxrss * 1024 / 1e9:.2f} |", flush=True)


if __name__ == "__main__":
    main()
