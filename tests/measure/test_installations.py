"""Forks, network file systems, read-only folders and killed workers."""

import fcntl
import multiprocessing
import shutil
import sqlite3
import sys
import threading
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from mlir_rl.benchmarks import operators
from mlir_rl.locks import locked
from mlir_rl.measure import upkeep
from mlir_rl.measure.cache import FILE_NAME, Cache, Key
from mlir_rl.measure.job import Measurement
from mlir_rl.measure.meter import Meter
from mlir_rl.measure.pool import WORKER_COMMAND, LocalPool
from tests.support import command

KEY = Key("hash", "cpu", "toolchain", 1, "v1")
FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def put(cache, *numbers):
    for number in numbers:
        cache.put(KEY._replace(schedule=str(number)), "code", Measurement("ok", number))


def times(folder):
    with closing(Cache(folder)) as cache:
        return [ns for _, ns in cache.fastest(KEY, 99)]


def test_a_forked_child_loses_nothing_when_its_parent_closes(tmp_path):
    put(first := Cache(tmp_path), 1)
    turn = FORK.Barrier(2, timeout=60)

    def child():
        put(own := Cache(tmp_path), 2)
        turn.wait(), turn.wait()
        put(own, 3, 4)
        turn.wait(), turn.wait()

    (process := FORK.Process(target=child)).start()
    turn.wait(), first.close(), turn.wait(), turn.wait()
    with closing(Cache(tmp_path)) as again:
        put(again, 5)
    turn.wait(), process.join()
    assert times(tmp_path) == [1, 2, 3, 4, 5]


def test_a_fork_waits_for_another_threads_transaction(tmp_path):
    cache, inside, forked = Cache(tmp_path), threading.Event(), threading.Event()

    def write():
        with cache.database() as database:
            database.execute("INSERT INTO measurements VALUES (?, ?, ?, ?, ?, 'ok', 1, '')", KEY)
            inside.set()
            forked.wait(0.2)

    threading.Thread(target=write).start()
    inside.wait()
    (process := FORK.Process(target=put, args=(cache, 2), daemon=True)).start()
    forked.set(), process.join(30), cache.close()
    assert times(tmp_path) == [1, 2]


def test_a_forked_child_keeps_no_lock(tmp_path):
    with locked(tmp_path / "lock"):
        (process := FORK.Process(target=(done := FORK.Event()).wait, daemon=True)).start()
    with locked(tmp_path / "lock", wait=False):
        assert process.is_alive()
    done.set(), process.join()


def test_on_nfs_a_cache_opens_and_gives_up_its_write_ahead_log(tmp_path, monkeypatch):
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(fcntl, "flock", fcntl.lockf)  # as Linux does on NFS
    modes = []
    for number in (1, 2):
        with closing(Cache(tmp_path / "cache")) as cache, cache.database() as database:
            put(cache, number)
            modes += database.execute("PRAGMA journal_mode").fetchone()
        mounts.append(SimpleNamespace(mountpoint=str(tmp_path), fstype="nfs4"))
    assert (modes, times(tmp_path / "cache")) == (["wal", "delete"], [1, 2])


def test_a_cache_merges_with_its_log_from_a_folder_that_cannot_be_written(tmp_path, monkeypatch):
    source = tmp_path / "source"
    with closing(Cache(tmp_path / "live")) as live:
        put(live, 1, 2)
        shutil.copytree(tmp_path / "live", source, ignore=shutil.ignore_patterns("*-shm"))
    (source / f"{FILE_NAME}-shm").symlink_to(tmp_path / "no" / "such")  # root ignores permissions, but not this
    direct = sqlite3.connect(f"file:{source / FILE_NAME}?mode=ro", uri=True)
    with closing(direct), pytest.raises(sqlite3.OperationalError):
        direct.execute("SELECT * FROM programs")
    with closing(Cache(tmp_path / "target")) as target:
        assert upkeep.merge(target, source) == 2


def test_a_path_names_the_caches_folder(tmp_path, cache_dir):
    with Meter(str(tmp_path / "mine")) as meter:
        assert meter.fastest(operators.add(4).program, 1, 1) == []
    assert ((tmp_path / "mine" / FILE_NAME).exists(), cache_dir.exists()) == (True, False)


def killed_at_first(count, folder):
    script = f'n=$(ls "$0" | wc -l); touch "$0/$n"; [ $n -lt {count} ] && kill -9 $$; exec "$@"'
    folder.mkdir()
    return partial(LocalPool, command=("sh", "-c", script, str(folder), *WORKER_COMMAND))


def test_workers_that_are_killed_as_they_start_are_replaced(tmp_path):
    with Meter(workers=1, make_measurer=killed_at_first(3, tmp_path / "starts")) as meter:
        assert meter.root(operators.add(4).program).result().status == "ok"


def test_killed_workers_are_no_bad_input(capsys, matmul_file, tmp_path, monkeypatch):
    pool = killed_at_first(99, tmp_path / "starts")
    monkeypatch.setattr(sys.modules["mlir_rl.measure.meter"], "LocalPool", pool)
    with pytest.raises(SystemExit, match="1"):
        command(capsys, "optimize", matmul_file, "--method", "random")
    assert "Killed" in capsys.readouterr().err
