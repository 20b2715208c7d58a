"""A connection to SQLite that is safe across a fork, and on a network file system."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

BUSY_SECONDS = 60
_LOCAL_FILE_SYSTEMS = ("apfs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs")


class Database:
    """Connects on first use, and again after `close` or a fork."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None
        with _in_use:
            _databases.add(self)

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with _in_use:
            if self._connection is None:
                self._connection = sqlite3.connect(self._path, BUSY_SECONDS, check_same_thread=False)
                self._connection.execute("PRAGMA synchronous = NORMAL")
            with self._connection:
                yield self._connection

    def close(self) -> None:
        with _in_use:
            if self._connection:
                self._connection.close()
                self._connection = None


def journal_mode(folder: Path) -> str:
    """A write-ahead log commits far sooner, but needs memory that all its users share, which hosts do not."""
    path = folder.resolve()
    mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    kind = next((mounts[each] for each in (path, *path.parents) if each in mounts), None)
    return "WAL" if kind in _LOCAL_FILE_SYSTEMS else "DELETE"


def _close_all() -> None:
    """A child inherits SQLite's record of the locks, but not the locks, and would take itself for their holder."""
    _in_use.acquire()
    for database in list(_databases):
        database.close()


_in_use = threading.RLock()
_databases: weakref.WeakSet[Database] = weakref.WeakSet()
os.register_at_fork(before=_close_all, after_in_parent=_in_use.release, after_in_child=_in_use.release)
