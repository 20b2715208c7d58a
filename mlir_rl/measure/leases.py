"""Leasing cores across processes, so that no two workers on a machine run on the same one."""

import fcntl
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from mlir_rl.machine import usable_cores

_POLL_SECONDS = 0.002


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold a lock that the kernel drops if this process dies. Raises `BlockingIOError` rather than not wait."""
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


@contextmanager
def leased(cores: Sequence[int], count: int) -> Iterator[int]:
    """Wait for `count` of `cores`, and keep this process's threads on them. Gives how many there are to have."""
    with _held(cores, count) as taken:
        pin(taken)
        yield len(taken)


@contextmanager
def own_core() -> Iterator[None]:
    """Let this thread work beside the workers, on a core that none of them is timing on."""
    cores = usable_cores()
    place = getattr(os, "sched_setaffinity", lambda *_: None)
    with _held(cores, 1) as taken:
        place(0, taken)
        try:
            yield
        finally:
            place(0, cores)


@contextmanager
def _held(cores: Sequence[int], count: int) -> Iterator[list[int]]:
    # Not the cache folder: runs with different caches share cores, and machines that share a cache do not.
    folder = Path(tempfile.gettempdir()) / f"mlir-rl-cores-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    with ExitStack() as held:
        taken: list[int] = []
        # One process gathers at a time. Otherwise two could each hold half of what both need.
        with locked(folder / "queue"):
            while len(taken) < min(count, len(cores)):
                if (core := _take_free(folder, [core for core in cores if core not in taken], held)) is None:
                    time.sleep(_POLL_SECONDS)
                else:
                    taken.append(core)
        yield taken


def pin(cores: Sequence[int]) -> None:
    if hasattr(os, "sched_setaffinity"):
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)


def _take_free(folder: Path, cores: Sequence[int], held: ExitStack) -> int | None:
    for core in cores:
        with suppress(BlockingIOError):
            held.enter_context(locked(folder / str(core), wait=False))
            return core
    return None
