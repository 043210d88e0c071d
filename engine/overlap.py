"""From the H100 on, a kernel may start while the one before it still runs (programmatic dependent launch).

Such a kernel must wait for that one before it writes anything, or reads anything but weights.
"""

# mypy: disable-error-code="no-untyped-def"

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def overlap_options() -> dict[str, bool]:
    can_overlap = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
    return {"launch_pdl": can_overlap, "OVERLAP": can_overlap}


@triton.jit
def let_next_kernel_start(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def wait_for_last_kernel(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_wait()


@triton.jit
def prefetch(addresses, OVERLAP: tl.constexpr):
    """The 128 bytes at each go to the L2 cache."""
    if OVERLAP:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, False, 1)
