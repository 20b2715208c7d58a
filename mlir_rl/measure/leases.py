"""Leasing cores across processes, so that no two workers on a machine run on the same one."""

import os
import tempfile
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from pathlib import Path

import psutil

from mlir_rl import cpus
from mlir_rl.locks import locked
from mlir_rl.machine import usable_cores

SPIN_MILLISECONDS = 5
"""For which a worker's OpenMP threads wait for more work before they sleep."""
_POLL_SECONDS = 0.002
_SHARED_MEMORY = Path("/dev/shm")
_CAN_PIN = hasattr(os, "sched_setaffinity")
_PLACING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "OMP_THREAD_LIMIT", "OMP_DYNAMIC", "GOMP_CPU_AFFINITY")


@contextmanager
def leased(cores: Sequence[int], count: int) -> Iterator[int]:
    """Wait for `count` of `cores`, and keep this process's threads on them. Gives how many there are to have."""
    with _held(cores, count) as taken:
        pin(taken)
        try:
            yield len(taken)
        finally:
            pin(cores)  # so that Linux wakes this process on an idle core


@contextmanager
def own_core(count: int = 1) -> Iterator[None]:
    """Let this thread work beside the workers, on a core that none of them is timing on."""
    before = current_cores()
    place = getattr(os, "sched_setaffinity", lambda *_: None)
    with _held(usable_cores(), count) as taken:
        place(0, taken)
        try:
            yield
        finally:
            place(0, before)


def current_cores() -> set[int]:
    """Those that this thread is kept on."""
    return os.sched_getaffinity(0) if _CAN_PIN else cpus.allowed_cpus()


def pin(cores: Collection[int], pid: int | None = None) -> None:
    if _CAN_PIN:
        with suppress(psutil.NoSuchProcess):
            for thread in psutil.Process(pid).threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, cores)


def spread_threads() -> None:
    """Give this thread and each native one a core of the lease. Linux may take longer to part them than a timing."""
    own, *others = sorted(current_cores())
    if _CAN_PIN and others:
        python = {thread.native_id for thread in threading.enumerate()}
        native = sorted(thread.id for thread in psutil.Process().threads() if thread.id not in python)
        for thread, core in [(0, own), *zip(native, cycle(others))]:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, [core])


def child_environment() -> dict[str, str]:
    """For a process that times. Leases place its threads, and the user's OpenMP settings would undo that."""
    kept = {name: value for name, value in os.environ.items() if name not in _PLACING_VARIABLES}
    return kept | {"KMP_AFFINITY": "disabled"}


@contextmanager
def _held(cores: Sequence[int], count: int) -> Iterator[list[int]]:
    # Runs with different caches or temporary folders share cores, and machines that share such a folder do not.
    parent = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else Path(tempfile.gettempdir())
    folder = parent / f"mlir-rl-cores-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    count = min(count, len(cores))
    with ExitStack() as held:
        if (quota := cpus.quota()) and quota.cores < len(cores):
            count, name = min(count, quota.cores), f"cgroup-{quota.cgroup}"
            shares = {number: folder / f"{name}-{number}" for number in range(quota.cores)}
            _gather(shares, count, folder / f"{name}-queue", held)
        locks = {cpu: folder / str(cpus.core_of(cpu)) for cpu in _idlest_first(cores)}
        yield _gather(locks, count, folder / "queue", held)


def _idlest_first(cores: Sequence[int]) -> list[int]:
    """Another container's leases are out of sight, but Linux sees its load, and has placed this process by it."""
    current = psutil.Process().cpu_num() if _CAN_PIN else 0
    load = dict(enumerate(psutil.cpu_percent(percpu=True)))
    return sorted(cores, key=lambda cpu: (cpu != current, round(load.get(cpu, 0), -1), cpu < current, cpu))


def _gather(locks: Mapping[int, Path], count: int, queue: Path, held: ExitStack) -> list[int]:
    """Wait for `count` of `locks`. One process gathers at a time, or two could each hold half of what both need."""
    taken: list[int] = []
    with locked(queue):
        while True:
            for number in (number for number in locks if number not in taken):
                with suppress(BlockingIOError):
                    held.enter_context(locked(locks[number], wait=False))
                    taken.append(number)
                if len(taken) == count:
                    return taken
            time.sleep(_POLL_SECONDS)
