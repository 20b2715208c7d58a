import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from mlir_rl.machine import host
from mlir_rl.measure.cache import FILE_NAME, Cache, Key, toolchain
from mlir_rl.measure.job import Measurement
from mlir_rl.measure.meter import ROOT
from tests.support import FORMATS, command, refusal

HERE = Key("hash", host().key, toolchain(), 1, ROOT)
TIMES = {
    HERE: 900,
    HERE._replace(schedule="fast"): 10,
    HERE._replace(schedule="slow"): 500,
    HERE._replace(schedule="wrong"): None,
    HERE._replace(machine="other"): 800,
    HERE._replace(program="old", toolchain="mlir 1"): 700,
}


def fill(folder, times):
    with closing(Cache(folder)) as cache:
        for key, ns in times.items():
            cache.put(key, "code", Measurement("ok" if ns else "wrong_result", ns))


def stored(folder):
    with closing(sqlite3.connect(folder / FILE_NAME)) as database:
        return {Key(*row[:5]): row[6] for row in database.execute("SELECT * FROM measurements")}


def test_show_counts_by_machine_and_toolchain(cache_dir, capsys):
    fill(cache_dir, TIMES)
    shown = json.loads(command(capsys, "cache", "--json"))
    here = {"machine": host().key, "toolchain": toolchain(), "programs": 1, "measurements": 4, "failures": 1}
    assert (shown["measurements"], here in shown["groups"]) == (6, True)
    assert "mlir 1" in command(capsys, "cache", "show")


def test_an_export_merges_whole_and_replaces_nothing(cache_dir, tmp_path, monkeypatch, capsys):
    fill(cache_dir, TIMES)
    command(capsys, "cache", "export", exported := tmp_path / "it's #1?.sqlite")
    assert "exists already" in refusal(capsys, "cache", "export", exported)
    monkeypatch.setenv("MLIR_RL_CACHE_DIR", str(tmp_path / "second"))
    fill(tmp_path / "second", {HERE: 901})
    assert json.loads(command(capsys, "cache", "merge", exported, cache_dir, "--json"))["added"] == 5
    assert stored(tmp_path / "second") == TIMES | {HERE: 901}


def test_format_1_merges(tmp_path, cache_dir, capsys):
    command(capsys, "cache", "merge", shutil.copy(FORMATS / "cache-v1.sqlite", tmp_path))
    assert stored(cache_dir)[Key("hash", "cpu", "toolchain", 1, "v1")] == 1500


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("PRAGMA user_version = 2", "upgrade mlir-rl"),
        ("DROP TABLE programs", "no mlir-rl cache"),
        ("UPDATE measurements SET time_ns = 0 WHERE schedule = 'slow'", "damaged"),
        ("UPDATE measurements SET status = 'great' WHERE schedule = 'wrong'", "damaged"),
    ],
)
def test_nothing_is_merged_from_a_bad_cache(tmp_path, cache_dir, capsys, change, cause):
    fill(tmp_path / "bad", TIMES)
    with closing(sqlite3.connect(tmp_path / "bad" / FILE_NAME)) as database:
        database.executescript(change)
    message = refusal(capsys, "cache", "merge", tmp_path / "bad")
    assert cause in message
    assert str(tmp_path / "bad") in message
    assert not stored(cache_dir)


@pytest.mark.parametrize(
    ("flags", "left"),
    [((), {900, 10, 500, None, 800}), (("--other-machines",), {900, 10, 500, None}), (("--keep", 1), {900, 10, 800})],
)
def test_prune_removes_only_what_it_is_asked_to(cache_dir, capsys, flags, left):
    fill(cache_dir, TIMES)
    assert json.loads(command(capsys, "cache", "prune", *flags, "--json"))["removed"] == len(TIMES) - len(left)
    assert set(stored(cache_dir).values()) == left
