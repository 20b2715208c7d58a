"""File locks that the kernel drops when their holder dies, and that no forked child keeps."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_open_descriptors: set[int] = set()


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Raises `BlockingIOError` rather than not wait."""
    pid, descriptor = os.getpid(), os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)  # NFS needs the write
    _open_descriptors.add(descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        try:
            yield
        finally:
            if pid == os.getpid():
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that has just been forked may still have a copy
    finally:
        if pid == os.getpid():
            _open_descriptors.remove(descriptor)
            os.close(descriptor)


def _close_inherited() -> None:
    while _open_descriptors:
        os.close(_open_descriptors.pop())


os.register_at_fork(after_in_child=_close_inherited)
