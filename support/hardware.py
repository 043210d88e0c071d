"""The device, its number format, and the switches that make it fast."""

import ctypes
import os
import platform
import re
import time
from pathlib import Path

import torch

from support.errors import UserError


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
        native = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    return torch.bfloat16 if native else torch.float32


def set_up() -> None:
    if torch.cuda.is_available():
        # Packed rows have a new size in every pass, which would leave fixed segments full of holes.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        torch.cuda.set_device(device())
        torch.backends.cuda.enable_cudnn_sdp(False)  # reported to give NaN gradients under a mask (pytorch#196678)
        return
    # oneDNN would keep kernels for a thousand shapes, twice over, and packed rows have a new shape at every step.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")
    if platform.libc_ver()[0] == "glibc":
        # glibc hands each large tensor back to the kernel, and faulting it in again costs more than the arithmetic.
        mallopt, fast_bins, trim_threshold, mmap_max, arena_max = ctypes.CDLL(None).mallopt, 1, -1, -4, -8
        mallopt(fast_bins, 0)  # they would keep freed tensors from merging
        mallopt(mmap_max, 0)
        mallopt(arena_max, 1)  # threads load the weights, and what is freed in a thread's arena serves no other
        mallopt(trim_threshold, 2**31 - 1)


def require_driver() -> None:
    """NVML counts GPUs with any driver, but CUDA starts only with one that is new enough for this build of torch."""
    gpus = torch.cuda.device_count()
    if gpus == 0 or torch.cuda.is_available():
        return
    version_file = Path("/sys/module/nvidia/version")
    driver = f"driver {version_file.read_text().strip()}" if version_file.exists() else "driver"
    raise UserError(
        f"{gpus} GPUs are visible, but torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot start on "
        f"their {driver}. CUDA 13 needs driver 580 or newer. Update the driver, or install the CUDA 12 wheels of torch "
        "and torchvision, which need only 525. To use the CPU instead, set CUDA_VISIBLE_DEVICES=-1"
    )


def device_name() -> str:
    return torch.cuda.get_device_name(device()) if torch.cuda.is_available() else "CPU"


def memory_bytes() -> int:
    """All that one GPU has, or without one, all that the machine has."""
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties(device()).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def spare_gpu_bytes() -> int:
    """What this process could still allocate."""
    if not torch.cuda.is_available():
        return 0
    free, _ = torch.cuda.mem_get_info()
    held = torch.cuda.memory_stats_as_nested_dict()
    return free + held["reserved_bytes"]["all"]["current"] - held["allocated_bytes"]["all"]["current"]


def peak_memory_bytes() -> int:
    """The most that this process has held so far: on its GPU, or without one, in RAM."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return peak_ram_bytes(os.getpid())


def peak_ram_bytes(process_id: int) -> int:
    """getrusage would count the memory of the process that started this one too."""
    status = Path(f"/proc/{process_id}/status").read_text()
    kilobytes = re.search(r"VmHWM:\s*(\d+)", status)
    return 1024 * int(kilobytes[1]) if kilobytes else 0  # a process that has ended has none


def clock() -> float:
    """Seconds, read once the GPU has done the work that it was given."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
