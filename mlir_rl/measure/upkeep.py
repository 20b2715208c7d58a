"""What `mlir-rl cache` does to a cache: count, copy, merge and prune it."""

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from mlir_rl import store
from mlir_rl.errors import MlirRLError
from mlir_rl.files import replacing
from mlir_rl.machine import host
from mlir_rl.measure import references
from mlir_rl.measure.cache import FILE_NAME, Cache, format_of, toolchain
from mlir_rl.measure.database import BUSY_SECONDS
from mlir_rl.measure.job import FINAL
from mlir_rl.measure.session import ROOT

_ROWS_PER_COMMIT = 5000
"""Runs that share the cache wait for one commit at most."""
_COLUMNS = {
    "programs": ("hash", "code"),
    "measurements": ("program", "machine", "toolchain", "threads", "schedule", "status", "time_ns", "detail"),
}
_UNSOUND = f"""
SELECT count(*) FROM measurements WHERE status NOT IN {FINAL} OR typeof(threads) != 'integer'
    OR (status = 'ok') != (typeof(time_ns) = 'integer' AND time_ns > 0) OR (status != 'ok' AND time_ns NOT NULL)
"""
_BEYOND_FASTEST = """
DELETE FROM measurements WHERE (program, machine, toolchain, threads, schedule) IN (
    SELECT program, machine, toolchain, threads, schedule FROM (
        SELECT *, row_number() OVER (
            PARTITION BY program, machine, toolchain, threads ORDER BY time_ns IS NULL, time_ns
        ) AS place FROM measurements WHERE schedule != ?
    ) WHERE place > ?
)
"""


class Group(NamedTuple):
    machine: str
    toolchain: str
    programs: int
    measurements: int
    failures: int


def groups(cache: Cache) -> list[Group]:
    query = (
        "SELECT machine, toolchain, count(DISTINCT program), count(*), sum(status != 'ok') FROM measurements "
        "GROUP BY machine, toolchain"
    )
    with cache.database() as database:
        return [Group(*row) for row in database.execute(query)]


def export(cache: Cache, path: Path) -> None:
    """One consistent file, even while runs write to the cache."""
    if path.exists():
        raise MlirRLError(f"{path}: it exists already; remove it, or choose another name")
    with replacing(path) as draft:
        draft.touch()  # so that a missing folder is blamed on this path, not on the cache
        with cache.database() as database:
            database.execute("VACUUM INTO ?", (str(draft.absolute()),))


def merge(cache: Cache, source: Path) -> int:
    """Add what another cache, or its folder, holds and this one lacks. Gives the number of new measurements."""
    added = dict.fromkeys(_COLUMNS, 0)
    with read_only(source / FILE_NAME if source.is_dir() else source) as other:
        for table, columns in _COLUMNS.items():
            rows = other.execute(f"SELECT {', '.join(columns)} FROM {table}")
            insert = f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(columns))})"
            while batch := rows.fetchmany(_ROWS_PER_COMMIT):
                with cache.database() as database:
                    added[table] += database.executemany(insert, batch).rowcount
    return added["measurements"]


def prune(cache: Cache, other_machines: bool, keep: int | None) -> int:
    """Remove reference outputs, other toolchains' measurements, and what else is asked for. Gives how many went."""
    deletions: list[tuple[str, tuple[Any, ...]]] = [("DELETE FROM measurements WHERE toolchain != ?", (toolchain(),))]
    if other_machines:
        deletions.append(("DELETE FROM measurements WHERE machine != ?", (host().key,)))
    if keep:
        deletions.append((_BEYOND_FASTEST, (ROOT, keep)))
    for name in (references.FOLDER_NAME, store.FOLDER_NAME):  # first, as the disk may be full
        shutil.rmtree(cache.path.with_name(name), ignore_errors=True)
    with cache.database() as database:
        removed = sum(database.execute(*deletion).rowcount for deletion in deletions)
        database.execute("DELETE FROM programs WHERE hash NOT IN (SELECT program FROM measurements)")
    with cache.database() as database:
        database.execute("VACUUM")
    return removed


@contextmanager
def read_only(path: Path) -> Iterator[sqlite3.Connection]:
    """A private copy, so that the source's users need not wait. Nothing is taken from a damaged one."""
    if not path.is_file():
        raise MlirRLError(f"{path}: there is no such file")
    try:
        with tempfile.TemporaryDirectory() as folder, closing(sqlite3.connect(_copy(path, Path(folder)))) as database:
            if not format_of(database, path):
                raise MlirRLError(f"{path}: it is empty, or no mlir-rl cache")
            if database.execute("PRAGMA quick_check").fetchone() != ("ok",) or database.execute(_UNSOUND).fetchone()[0]:
                raise MlirRLError(f"{path}: it is damaged")
            yield database
    except sqlite3.Error as error:
        raise MlirRLError(f"{path}: {error}") from None


def _copy(path: Path, folder: Path) -> Path:
    copy = folder / FILE_NAME
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", BUSY_SECONDS, uri=True)) as source:
        try:
            source.execute("PRAGMA schema_version")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise
        else:
            with closing(sqlite3.connect(copy)) as target:
                source.backup(target)
            return copy
    # SQLite must write beside a database to read its write-ahead log, or to undo what a killed process left.
    for suffix in ("", "-wal", "-journal"):
        if (part := Path(f"{path.resolve()}{suffix}")).exists():
            shutil.copyfile(part, f"{copy}{suffix}")
    return copy
