"""The mechanisms that only a GPU has. The start-up check turns off any that fails there, for the whole job."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

FLASH_ATTENTION, DECODE_KERNEL = "flash attention", "the decode kernel"
COMPILING, CUDA_GRAPHS = "compiling", "CUDA graphs"
ON = dict.fromkeys([FLASH_ATTENTION, DECODE_KERNEL, COMPILING, CUDA_GRAPHS], torch.cuda.is_available())


@contextmanager
def switched_off(*names: str) -> Iterator[None]:
    before = {name: ON[name] for name in names}
    ON.update(dict.fromkeys(names, False))
    try:
        yield
    finally:
        ON.update(before)
