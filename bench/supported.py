"""How well `supported` tells true captions from false ones: the AUC for each kind of falsehood.

python -m bench.supported FILE [JUDGE]     a data file of photographs with reference captions
"""

import random
import sys
from statistics import fmean

from data import load_examples
from model import Model
from reward import supported_reward
from support import hardware
from support.scoring.claims import check_claims, judging_fault
from support.settings import ModelSettings

OBJECTS = [
    "dog",
    "bicycle",
    "umbrella",
    "laptop",
    "horse",
    "pizza",
    "clock",
    "bench",
    "cat",
    "boat",
    "vase",
    "backpack",
]


def auc(true: list[float], false: list[float]) -> float:
    """The chance that a true caption scores above a false one, of any image. A tie counts half."""
    return fmean(fmean((one > other) + (one == other) / 2 for other in false) for one in true)


def main() -> None:
    hardware.set_up()
    examples = load_examples(sys.argv[1])[0]
    name = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolVLM-500M-Instruct"
    judge = Model(name, "judge", ModelSettings(max_image_tokens=64))
    print(judging_fault(judge) or f"{name} passes the quick test.")
    rng = random.Random(0)
    scores: dict[str, list[float]] = {}
    for index, example in enumerate(examples):
        true = example.captions[0].strip().rstrip(".")
        unmentioned = [thing for thing in OBJECTS if thing not in " ".join(example.captions).lower()]
        thing = rng.choice(unmentioned)
        thing = f"an {thing}" if thing[0] in "aeiou" else f"a {thing}"
        captions = {
            "true": f"{true}.",
            "an invented object, in a sentence of its own": f"{true}. There is {thing}.",
            "an invented object, in the true sentence": f"{true}, next to {thing}.",
            "another image's caption": examples[index - len(examples) // 2].captions[0],
            "nothing but 'This is an image.'": "This is an image.",
        }
        for kind, claims in zip(captions, check_claims(judge, [example], [list(captions.values())])):
            scores.setdefault(kind, []).append(supported_reward(claims))
    for kind, values in scores.items():
        print(f"| {kind} | mean {fmean(values):.2f} | AUC {auc(scores['true'], values):.2f} |")


if __name__ == "__main__":
    main()
