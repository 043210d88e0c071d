"""How a step's time and memory grow with the group, the image and the caption, and whether memory grows over a run.

python -m bench.growth tiny     tiny random models, on any machine
python -m bench.growth paper    the true shapes, on a GPU
"""

import sys
import tempfile
from pathlib import Path

from bench import workloads
from bench.versus_trl import measure, medians

SHAPES = [(group, 1000, 512) for group in (4, 8, 16)]
SHAPES += [(8, 256, 512), (8, 2000, 512), (8, 1000, 128), (8, 1000, 1024)]


def main() -> None:
    workload, *extra = sys.argv[1:] or ["tiny"]
    print("| G | Image tokens | Mean caption | Sample (s) | Reward (s) | Update (s) | Step (s) | Peak (GB) |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for group, image, caption in SHAPES:
            flags = workloads.random_workload(Path(folder), workload == "paper", 2, image, caption)
            flags += [f"--group_size={group}", "--steps=4", *extra]
            found = medians([measure(workload, "ours", flags)])
            names = "seconds_sample", "seconds_reward", "seconds_update", "seconds", "peak_gb"
            print(f"| {group} | {image} | {caption} |", *(f"{found[name]:.2f} |" for name in names), flush=True)
        if workload == "tiny":
            flags = [*workloads.random_workload(Path(folder), False, 2, 16, 8), "--steps=500"]
            steps = measure(workload, "ours", flags)["steps"]
            print(
                "\nPeak GB after 50, 250 and 500 steps:",
                *(f"{steps[n - 2]['peak_memory_gb']:.3f}" for n in (50, 250, 500)),
            )


if __name__ == "__main__":
    main()
