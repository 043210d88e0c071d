"""One process per GPU, on torch.distributed. Every function also works in a lone process."""

import logging
import os
import signal
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from support import hardware
from support.errors import ERROR_FILE, MEMORY_NOTE, UserError

Item = TypeVar("Item")

ROUND_TRIP_SECONDS = 180  # NCCL takes some tens of seconds to set eight GPUs up

seconds_waited = 0.0  # for other ranks, since this one started


class PeerFailed(UserError):
    """Another rank has announced an error."""


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def say(message: str) -> None:
    if rank() == 0:
        print(message, flush=True)


def share(items: Sequence[Item]) -> Sequence[Item]:
    return items[rank() :: count()]


@contextmanager
def job(requested: int, at_most: int = sys.maxsize) -> Iterator[None]:
    """Joins the torchrun job that this process belongs to, or starts one if there is work for several ranks."""
    hardware.require_driver()
    if "RANK" not in os.environ:
        gpus = torch.cuda.device_count()
        if 0 < gpus < requested:
            raise UserError(f"setting ranks is {requested}, but only {gpus} GPUs are visible")
        processes = min(requested or gpus, at_most)
        if processes > 1:
            sys.exit(launch(processes))
    hardware.set_up()
    if "RANK" in os.environ:
        # Python objects travel over gloo even beside NCCL: gloo notices a dead peer at once, where NCCL would wait.
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=12))
        if "TORCHELASTIC_RUN_ID" in os.environ:
            threading.Thread(target=exit_with_parent, args=[os.getppid()], daemon=True).start()
        require_round_trip()
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            advice = [note for note in getattr(error, "__notes__", []) if note.startswith(MEMORY_NOTE)]
            raise UserError(advice[0] if advice else f"{MEMORY_NOTE}use more ranks or smaller models") from error
        if "Connection closed by peer" in str(error) or "Connection reset by peer" in str(error):
            raise UserError(f"rank {rank()} stops because another rank has died") from error
        raise
    if dist.is_initialized():
        barrier()
        dist.destroy_process_group()


def require_round_trip() -> None:
    """NCCL connects at its first use. Better now than after the first step, when a hang would last for hours."""
    outcome: list[object] = []

    def add_up() -> None:
        try:
            if torch.cuda.is_available():
                torch.cuda.set_device(hardware.device())  # each thread has its own
            ones = torch.ones(2**20, device=hardware.device())
            dist.all_reduce(ones)
            outcome.append("" if bool((ones == count()).all()) else "gave a wrong sum")
        except RuntimeError as error:
            outcome.append(f"failed: {error}")

    thread = threading.Thread(target=add_up, daemon=True)  # a hang inside NCCL cannot be interrupted
    thread.start()
    thread.join(ROUND_TRIP_SECONDS)
    fault = outcome[0] if outcome else f"did not end in {ROUND_TRIP_SECONDS} seconds"
    if fault:
        raise UserError(
            f"a first round trip between the {count()} ranks {fault}. NCCL_DEBUG=INFO shows why. Common mends are "
            "NCCL_P2P_DISABLE=1, and in a container, more shared memory (--shm-size 16g)"
        )


def launch(processes: int) -> int:
    """Runs this same command under torchrun, and reports the first failure once."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // processes)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")  # time to finish the step and save
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as errors:
        os.environ[ERROR_FILE] = errors.name
        arguments = torchrun.parse_args(["--standalone", f"--nproc-per-node={processes}", sys.argv[0]])
        arguments.training_script_args = sys.argv[1:]
        try:
            torchrun.run(arguments)
        except SignalException as stop:
            return 128 + stop.sigval
        except ChildFailedError as failure:
            raise UserError(first_cause(failure.failures, errors.readline().strip())) from failure
        finally:
            del os.environ[ERROR_FILE]
    return 0


def first_cause(failures: Mapping[int, Any], reported: str) -> str:
    """Ranks that merely followed another may be seen to end first: on torchrun's SIGTERM, or on a closed connection."""
    if reported and "another rank has died" not in reported:
        return reported
    for failed, failure in failures.items():
        if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
            how = signal.Signals(-failure.exitcode).name
            return f"rank {failed} died ({how}), so the job has stopped. The same command continues it"
    return "a rank failed, so the job has stopped. The same command continues it"


def exit_with_parent(parent: int) -> None:
    """A killed torchrun leaves its ranks running, with the GPUs and the output folder held."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def gather(value: Item) -> list[Item]:
    """Every rank's value, on every rank."""
    global seconds_waited
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * count()
    start = time.perf_counter()
    dist.all_gather_object(values, value)
    seconds_waited += time.perf_counter() - start
    for other in values:
        if isinstance(other, PeerFailed) and not isinstance(value, PeerFailed):
            raise other
    return values


def barrier() -> None:
    """Waits for every rank. Unlike NCCL's own, it notices one that has died."""
    gather(None)


def announce(error: BaseException) -> None:
    """Makes the other ranks raise at their next `gather`, so that all are in step again and can save together."""
    if not isinstance(error, PeerFailed):
        gather(PeerFailed(f"rank {rank()}: {error}"))


def together(work: Callable[[], Item]) -> list[Item]:
    """Runs `work` on every rank. If it fails on one, all raise that error."""
    try:
        outcome: Item | Exception = work()
    except (UserError, OSError) as error:
        outcome = error
    results = []
    for result in gather(outcome):
        if isinstance(result, Exception):
            raise result
        results.append(result)
    return results


def on_first(work: Callable[[], Item]) -> Item:
    """Runs `work` on rank 0, and gives every rank its result or its error."""
    results: list[Any] = together(lambda: work() if rank() == 0 else None)
    return results[0]


def total(value: float) -> float:
    return sum(gather(value))


def mean(values: torch.Tensor) -> float | None:
    return means({"": values})[""]


def means(values: Mapping[str, torch.Tensor]) -> dict[str, float | None]:
    """The mean of each tensor's elements over all ranks; None where there were none."""
    mine = {name: (value.double().sum().item(), value.numel()) for name, value in values.items()}
    sums: dict[str, float] = defaultdict(float)
    sizes: dict[str, int] = defaultdict(int)
    for part in gather(mine):
        for name, (part_sum, size) in part.items():
            sums[name] += part_sum
            sizes[name] += size
    return {name: sums[name] / size if size else None for name, size in sizes.items()}
