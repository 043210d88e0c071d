"""Work cut to a token budget, or prepared ahead of its turn."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")
Pass = list[tuple[int, int]]  # the branches of one forward pass, each as (its prefix, its place among that one's)


def derive_seed(*parts: object) -> int:
    """A seed that depends on these alone, and so not on the rank, the batch or an interruption."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def pack_forks(
    prefix_lengths: Sequence[int], branch_lengths: Sequence[Sequence[int]], budget: int, enough: float = math.inf
) -> list[Pass]:
    """Passes that fit the budget, where a prefix counts once for all its branches. Empty branches are left out.

    A fork is split, and its prefix run again, only if it cannot fit a pass of its own. A pass with `enough`
    tokens takes no further fork.
    """
    passes: list[Pass] = [[]]
    used = 0
    for index, (prefix, branches) in enumerate(zip(prefix_lengths, branch_lengths)):
        if used >= enough or used + prefix + sum(branches) > budget:
            passes.append([])
            used = 0
        has_prefix = False
        for member, length in enumerate(branches):
            if length == 0:
                continue
            if has_prefix and used + length > budget:
                passes.append([])
                used, has_prefix = 0, False
            used += length if has_prefix else prefix + length
            has_prefix = True
            passes[-1].append((index, member))
    return [one for one in passes if one]


def pack_sequences(
    prefix_lengths: Sequence[int], branch_lengths: Sequence[Sequence[int]], budget: int, branch_budget: int
) -> list[Pass]:
    """Passes that fit both budgets, where each branch has its own prefix and is padded to the pass's longest."""
    passes: list[Pass] = [[]]
    prefix_tokens = longest = 0
    for index, (prefix, branches) in enumerate(zip(prefix_lengths, branch_lengths)):
        for member, length in enumerate(branches):
            if length == 0:
                continue
            branch_tokens = (len(passes[-1]) + 1) * max(longest, length)
            if prefix_tokens + prefix + branch_tokens > budget or branch_tokens > branch_budget:
                passes.append([])
                prefix_tokens = longest = 0
            prefix_tokens += prefix
            longest = max(longest, length)
            passes[-1].append((index, member))
    return [one for one in passes if one]


def blocks(images: int, group_size: int, per_image: int, per_row: int, budget: int) -> list[tuple[slice, slice]]:
    """Slices of the images and of their groups whose tokens fit the budget. A group is split only if it must be."""
    rows_at_once = min(group_size, max(1, (budget - per_image) // per_row))
    images_at_once = max(1, budget // (per_image + rows_at_once * per_row))
    found = []
    for image in range(0, images, images_at_once):
        for row in range(0, group_size, rows_at_once):
            found.append((slice(image, image + images_at_once), slice(row, row + rows_at_once)))
    return found


def by_length(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Batches of indices with like lengths, whose padded size fits the budget."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while order:
        size = max(1, budget // lengths[order[0]])
        yield order[:size]
        order = order[size:]


def chunks(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def prefetched(prepare: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """map(prepare, items), with the next result made in the background while this one is used."""
    # On a CPU, a second OpenMP team would slow every operation of the first. On a GPU the count is left alone:
    # autograd's thread would inherit it, and compile everything again.
    one_thread = None if torch.cuda.is_available() else lambda: torch.set_num_threads(1)
    with ThreadPoolExecutor(1, initializer=one_thread) as background:
        ahead = None
        for item in items:
            ready = ahead
            ahead = background.submit(prepare, item)
            if ready:
                yield ready.result()
        if ahead:
            yield ahead.result()
