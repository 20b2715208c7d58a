"""Measurements in SQLite, shared by every process that uses the same folder."""

import importlib.metadata
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import platformdirs

from mlir_rl.compiler.pipeline import PIPELINE_VERSION
from mlir_rl.errors import MlirRLError, refuse_newer
from mlir_rl.locks import locked
from mlir_rl.measure.database import Database, journal_mode
from mlir_rl.measure.job import Measurement

FOLDER_VARIABLE = "MLIR_RL_CACHE_DIR"
FORMAT_VERSION = 1
FILE_NAME = "measurements.sqlite"
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE programs (hash TEXT PRIMARY KEY, code TEXT NOT NULL);
CREATE TABLE measurements (
    program TEXT NOT NULL, machine TEXT NOT NULL, toolchain TEXT NOT NULL, threads INTEGER NOT NULL,
    schedule TEXT NOT NULL, status TEXT NOT NULL, time_ns INTEGER, detail TEXT NOT NULL,
    PRIMARY KEY (program, machine, toolchain, threads, schedule)
) WITHOUT ROWID;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_SAME_KEY = "program = ? AND machine = ? AND toolchain = ? AND threads = ? AND schedule = ?"


def cache_folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("mlir-rl")).expanduser().absolute()


@cache
def toolchain() -> str:
    return f"mlir {importlib.metadata.version('xtc-mlir-python-bindings')}, pipeline {PIPELINE_VERSION}"


class Key(NamedTuple):
    program: str
    machine: str
    toolchain: str
    threads: int
    schedule: str

    def cut_off(self) -> "Key":
        """Where a time that was cut off goes, so that it is never taken for a full one."""
        return self._replace(toolchain=f"{self.toolchain}, cut off")


def format_of(database: sqlite3.Connection, path: Path) -> int:
    """0 for an empty database. One that this release must not touch is refused."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    refuse_newer(path, version, FORMAT_VERSION)
    tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    if not tables >= {"programs", "measurements"} if version else tables:
        raise MlirRLError(f"{path}: it is a database, but no mlir-rl cache")
    return version


class Cache:
    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self._database = Database(self.path)
        with self._explained():
            folder.mkdir(parents=True, exist_ok=True)
        # Changing the journal mode does not wait for other processes, so they take turns.
        with self._explained(), locked(folder / f"{FILE_NAME}.lock"), self.database() as database:
            version = format_of(database, self.path)
            database.execute(f"PRAGMA journal_mode = {journal_mode(folder)}")
            if not version:
                database.executescript(_SCHEMA)

    def get(self, key: Key) -> Measurement | None:
        query = f"SELECT status, time_ns, detail FROM measurements WHERE {_SAME_KEY}"
        with self.database() as database:
            row = database.execute(query, key).fetchone()
        return row and Measurement(row[0], row[1], row[2], cached=True)

    def fastest(self, key: Key, count: int, cut_off: bool = False) -> list[tuple[str, int]]:
        """The schedules of the key's program that ran fastest, on its number of threads or on one."""
        query = (
            "SELECT schedule, min(time_ns) AS least FROM measurements WHERE program = ? AND machine = ? "
            "AND toolchain IN (?, ?) AND threads IN (1, ?) AND status = 'ok' GROUP BY schedule ORDER BY least LIMIT ?"
        )
        also = key.cut_off() if cut_off else key
        with self.database() as database:
            return database.execute(query, (*key[:3], also.toolchain, key.threads, count)).fetchall()

    def outdated(self, key: Key, count: int) -> list[str]:
        """Those of the `count` fastest schedules under other toolchains that this one has no verdict on."""
        query = (
            "SELECT schedule FROM (SELECT schedule, min(time_ns) FILTER (WHERE toolchain NOT IN (:now, :cut)) AS least,"
            " max(toolchain IN (:now, :cut)) AS known FROM measurements"
            " WHERE program = :program AND machine = :machine AND threads IN (1, :threads)"
            " GROUP BY schedule HAVING least ORDER BY least LIMIT :count) WHERE NOT known ORDER BY least"
        )
        values = key._asdict() | {"now": key.toolchain, "cut": key.cut_off().toolchain, "count": count}
        with self.database() as database:
            return [schedule for (schedule,) in database.execute(query, values)]

    def put(self, key: Key, code: str, measurement: Measurement) -> None:
        """Of two times, the lesser stays, since a disturbance or a cold run only ever adds time."""
        statement = (
            "INSERT INTO measurements VALUES (?, ?, ?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (program, machine, toolchain, threads, schedule) DO UPDATE SET status = excluded.status, "
            "time_ns = min(excluded.time_ns, coalesce(time_ns, excluded.time_ns)), detail = excluded.detail"
        )
        with self.database() as database:
            database.execute("INSERT OR IGNORE INTO programs VALUES (?, ?)", (key.program, code))
            database.execute(statement, (*key, measurement.status, measurement.time_ns, measurement.detail))
            if not measurement.cut_off:
                database.execute(f"DELETE FROM measurements WHERE {_SAME_KEY}", key.cut_off())

    @contextmanager
    def database(self) -> Iterator[sqlite3.Connection]:
        """For one transaction."""
        with self._explained(), self._database.transaction() as database:
            yield database

    def close(self) -> None:
        with self._explained():
            self._database.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise MlirRLError(f"{self.path}: {error}; set MLIR_RL_CACHE_DIR to use another cache") from None
