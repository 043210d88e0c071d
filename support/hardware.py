"""The device, its number format, and the switches that make it fast."""

import ctypes
import os
import platform
import time

import torch


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def dtype_for(precision: str) -> torch.dtype:
    """Emulated bf16 is far slower than fp32, so `auto` takes only the native kind."""
    if precision != "auto":
        return {"bf16": torch.bfloat16, "fp32": torch.float32}[precision]
    if torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def set_up() -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(device())
        torch.backends.cuda.enable_cudnn_sdp(False)  # reported to give NaN gradients under a mask (pytorch#196678)
        return
    # oneDNN would keep kernels for a thousand shapes, twice over, and packed rows have a new shape at every step.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "128")
    if platform.libc_ver()[0] == "glibc":
        # glibc hands each large tensor back to the kernel, and faulting it in again costs more than the arithmetic.
        mallopt, fast_bins, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, 1, -1, -4
        mallopt(fast_bins, 0)  # they would keep freed tensors from merging
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)


class Stopwatch:
    """Seconds per phase of a step."""

    def __init__(self) -> None:
        self.laps: dict[str, float] = {}
        self.last = time.perf_counter()

    def lap(self, phase: str) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.laps[f"seconds_{phase}"], self.last = now - self.last, now

    def seconds(self) -> dict[str, float]:
        return {"seconds": sum(self.laps.values()), **self.laps}
