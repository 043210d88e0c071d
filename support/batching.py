"""Work cut to a token budget, padded into a batch, or prepared ahead of its turn."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

Item = TypeVar("Item")
Result = TypeVar("Result")


def derive_seed(*parts: object) -> int:
    """A seed that depends on these alone, and so not on the rank, the batch or an interruption."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def pack(
    prefix_lengths: Sequence[int], branch_lengths: Sequence[Sequence[int]], budget: int, shared: bool = True
) -> Iterator[list[tuple[int, int]]]:
    """Lists of (prefix, branch) indices that fit the budget, in order. Branches of length 0 are left out.

    A group is split, and its prefix run again, only if it cannot fit a pass of its own. No pass is empty.
    """
    chosen: list[tuple[int, int]] = []
    used = 0
    for index, (prefix, branches) in enumerate(zip(prefix_lengths, branch_lengths)):
        if chosen and used + prefix + sum(branches) > budget:
            yield chosen
            chosen, used = [], 0
        for member, length in enumerate(branches):
            if length == 0:
                continue
            cost = length if shared and chosen and chosen[-1][0] == index else prefix + length
            if chosen and used + cost > budget:
                yield chosen
                chosen, used, cost = [], 0, prefix + length
            chosen.append((index, member))
            used += cost
    if chosen:
        yield chosen


def by_length(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Batches of indices with like lengths, whose padded size fits the budget."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while order:
        size = max(1, budget // lengths[order[0]])
        yield order[:size]
        order = order[size:]


def chunks(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def collate(rows: Sequence[dict[str, Tensor]], pad_left: bool) -> dict[str, Tensor]:
    """Joins processor outputs into one batch. Zeros pad both tokens and image tiles, as the processors do."""
    batch = {}
    for name in rows[0]:
        shape = [max(sizes) for sizes in zip(*(row[name].shape for row in rows))]
        before = pad_left and all(row[name].shape[:2] == row["input_ids"].shape for row in rows)
        parts = []
        for row in rows:
            padding = []
            for axis in reversed(range(1, len(shape))):
                missing = shape[axis] - row[name].shape[axis]
                padding += [missing, 0] if before and axis == 1 else [0, missing]
            parts.append(F.pad(row[name], padding))
        batch[name] = torch.cat(parts)
    return batch


def prefetched(prepare: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """map(prepare, items), with the next result made in the background while this one is used."""
    # On a CPU, a second OpenMP team would slow every operation of the first. On a GPU the count is left alone:
    # autograd's thread would inherit it, and compile everything again.
    one_thread = None if torch.cuda.is_available() else lambda: torch.set_num_threads(1)
    with ThreadPoolExecutor(1, initializer=one_thread) as background:
        ahead = None
        for item in items:
            ready, ahead = ahead, background.submit(prepare, item)
            if ready:
                yield ready.result()
        if ahead:
            yield ahead.result()
