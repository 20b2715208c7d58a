import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from mlir_rl import MlirRLError
from mlir_rl.measure.cache import FILE_NAME, Cache, Key
from mlir_rl.measure.job import Measurement
from tests.support import FORMATS

KEY = Key("hash", "cpu", "toolchain", 1, "v1")


def test_format_1_opens_whole(tmp_path):
    shutil.copy(FORMATS / "cache-v1.sqlite", tmp_path / FILE_NAME)
    with closing(Cache(tmp_path)) as cache:
        assert cache.get(KEY) == Measurement("ok", 1500, cached=True)
        assert cache.get(KEY._replace(threads=2)) == Measurement("wrong_result", None, "why", cached=True)


@pytest.mark.parametrize("field", Key._fields)
def test_every_part_of_the_key_counts(tmp_path, field):
    with closing(Cache(tmp_path)) as cache:
        cache.put(KEY, "code", Measurement("ok", 7))
        assert cache.get(KEY).time_ns == 7
        assert cache.get(KEY._replace(**{field: 2 if field == "threads" else "'; other"})) is None


@pytest.mark.parametrize("cause", ["upgrade mlir-rl", "not a database", "no mlir-rl cache"])
def test_a_newer_or_damaged_cache_is_refused_and_left_alone(tmp_path, cause):
    path = tmp_path / FILE_NAME
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE notes (text)" if cause == "no mlir-rl cache" else "PRAGMA user_version = 99")
    if cause == "not a database":
        path.write_bytes(b"damaged" * 100)
    before = path.read_bytes()
    with pytest.raises(MlirRLError, match=f"{FILE_NAME}: .*{cause}"):
        Cache(tmp_path)
    assert path.read_bytes() == before


WRITER = """
import sys
from pathlib import Path
from mlir_rl.measure.cache import Cache, Key
from mlir_rl.measure.job import Measurement
print(flush=True)
input()
for number in range(300):
    if number % 50 == 0:
        cache = Cache(Path(sys.argv[1]))
    for schedule in (f"{sys.argv[2]} {number}", f"shared {number}"):
        cache.put(Key("hash", "cpu", "toolchain", 1, schedule), "code", Measurement("ok", number + 1))
    if number % 50 == 49:
        cache.close()
"""


def test_eight_processes_make_and_write_one_cache_at_once(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, str(n)], **pipes) for n in range(8)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    assert [(writer.communicate()[1], writer.returncode) for writer in writers] == [(b"", 0)] * 8
    with closing(Cache(tmp_path)) as cache:
        assert len(cache.fastest(KEY, 10_000)) == 9 * 300
