"""What goes into a model: a prefix, its branches, a batch of prompts, and their padded form for Hugging Face."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from data import Example
from support.batching import by_length, chunks, prefetched
from support.images import UnreadableImage, open_image

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from support.prompts import Prompter

Result = TypeVar("Result")


@dataclass
class Prefix:
    """The tokens that several sequences start with."""

    inputs: dict[str, Tensor]  # the processor's output: input_ids [1, P], and the pixels if there is an image
    image: Hashable = None  # names the image, so that the engine knows it again in a later step
    computed: dict[Hashable, Tensor] = field(default_factory=dict)  # what the engine has worked out from it

    def __len__(self) -> int:
        return self.inputs["input_ids"].shape[1]

    def is_per_token(self, value: Tensor) -> bool:
        return value.shape[:2] == (1, len(self))

    def cut_to(self, length: int) -> "Prefix":
        inputs = {}
        for name, value in self.inputs.items():
            inputs[name] = value[:, :length] if self.is_per_token(value) else value
        return Prefix(inputs)

    def followed_by(self, branch: Sequence[int]) -> dict[str, Tensor]:
        """The inputs of one whole sequence. Per-token inputs, such as token types, go on as they ended."""
        inputs = dict(self.inputs)
        for name, value in self.inputs.items():
            if self.is_per_token(value):
                inputs[name] = torch.cat([value, value[:, [-1] * len(branch)]], 1)
        inputs["input_ids"][0, len(self) :] = torch.tensor(branch, dtype=torch.long)
        return inputs


class Fork(NamedTuple):
    prefix: Prefix
    branches: list[list[int]]  # the tokens of each

    @property
    def longest(self) -> int:
        """The length of its longest whole sequence."""
        return len(self.prefix) + max(map(len, self.branches))


@dataclass
class Batch:
    """Examples whose images open, each with its prompt and its seed."""

    step: int = 0
    examples: list[Example] = field(default_factory=list)
    prompts: list[Prefix] = field(default_factory=list)
    seeds: list[int] = field(default_factory=list)
    forced_ids: Tensor | None = None  # [B, G, T]: see advantage.forced_starts
    unreadable: list[tuple[Example, str]] = field(default_factory=list)  # those that were left out, with the cause

    def add(self, example: Example, prompter: "Prompter", text: str, seed: int = 0, reply: str = "") -> None:
        try:
            prompt = prompter.prefix(open_image(example.image), text, reply)
        except UnreadableImage as error:
            self.unreadable.append((example, f"{example.id}: {error}"))
            return
        prompt.image = example.image
        self.examples.append(example)
        self.prompts.append(prompt)
        self.seeds.append(seed)


def prompt_batches(
    examples: Sequence[Example], size: int, prompter: "Prompter", text: str, reply: str = ""
) -> Iterator[Batch]:
    """The next batch's images are opened in the background while this one is used."""

    def prepare(part: Sequence[Example]) -> Batch:
        batch = Batch()
        for example in part:
            batch.add(example, prompter, text, reply=reply)
        return batch

    return prefetched(prepare, chunks(examples, size))


def padded_batch(forks: Sequence[Fork], hf: "PreTrainedModel", side: Literal["left", "right"]) -> dict[str, Tensor]:
    """A row for each branch, on the model's device. Zeros pad both tokens and image tiles, as the processors do."""
    rows = []
    for prefix, branches in forks:
        rows += [prefix.followed_by(branch) for branch in branches]
    batch = {}
    for name in rows[0]:
        is_per_token = all(row[name].shape[:2] == row["input_ids"].shape for row in rows)
        joined = pad_and_join([row[name] for row in rows], tokens_last=is_per_token and side == "left")
        batch[name] = joined.to(hf.device, hf.dtype if joined.is_floating_point() else None)
    return batch


def pad_and_join(parts: list[Tensor], tokens_last: bool) -> Tensor:
    """Joins along the first axis. Padding goes at the end of the others, or at the start of the token axis."""
    largest = [max(sizes) for sizes in zip(*(part.shape for part in parts))]
    padded = []
    for part in parts:
        padding = []
        for axis in reversed(range(1, part.dim())):
            missing = largest[axis] - part.shape[axis]
            padding += [missing, 0] if tokens_last and axis == 1 else [0, missing]
        padded.append(F.pad(part, padding))
    return torch.cat(padded)


def map_by_length(run: Callable[[list[Fork]], Iterable[Result]], forks: Sequence[Fork], budget: int) -> list[Result]:
    """A result for each branch, in order. `run` gets batches of like length, in which each fork has one branch."""
    sequences = []
    for prefix, branches in forks:
        sequences += [Fork(prefix, [branch]) for branch in branches]
    results: dict[int, Result] = {}
    for indices in by_length([sequence.longest for sequence in sequences], budget):
        results.update(zip(indices, run([sequences[index] for index in indices])))
    return [results[index] for index in range(len(sequences))]
