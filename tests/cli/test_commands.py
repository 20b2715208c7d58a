import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mlir_rl
from mlir_rl.benchmarks import Benchmarks, operators
from mlir_rl.cli import machine
from mlir_rl.machine import core_count
from tests.support import command, refusal


def test_inspect_shows_ops_loops_and_counts(capsys, matmul_file):
    assert "d0=24 parallel, d1=48 parallel, d2=20 reduction" in command(capsys, "inspect", matmul_file)
    report = json.loads(command(capsys, "inspect", matmul_file, "--json"))
    assert (report["flops"], report["op_counts"]["linalg.matmul"]) == (2 * 24 * 20 * 48, 1)


def test_inspect_describes_the_machine_and_advises_when_it_is_noisy(capsys, monkeypatch):
    monkeypatch.setattr(machine, "TOLERABLE", -1)
    report = json.loads(command(capsys, "inspect", "--machine", "--json"))
    assert report["cores"] == core_count()
    assert min(report["peak_gflops"], report["peak_cache_gibps"], report["peak_memory_gibps"]) > 0
    assert 0 <= report["noise"] <= report["worst_noise"]
    assert "too noisy" in report["advice"]
    assert "either a file or --machine" in refusal(capsys, "inspect")


def test_an_op_with_too_many_loops_runs_as_it_is_and_inspect_says_why(capsys, tmp_path):
    path, shape = tmp_path / "deep.mlir", (2, 1) * 9
    path.write_text(operators.add(*shape).source)
    assert "not scheduled: it has 18 loops" in command(capsys, "inspect", path)
    x = np.arange(512, dtype=np.float32).reshape(shape)
    np.testing.assert_array_equal(mlir_rl.compile(mlir_rl.Program.from_file(path))(x, x), 2 * x)


def test_run_checks_times_and_diffs(capsys, matmul_file):
    arguments = ("run", matmul_file, "--schedule", "operation_1: vectorize(d1=16)")
    report = json.loads(command(capsys, *arguments, "--json"))
    assert (report["status"], report["speedup"]) == ("ok", report["root_time_ns"] / report["exec_time_ns"])
    assert ["linalg.matmul", 0, "-1"] in report["op_count_diff"]
    assert "status: ok" in command(capsys, *arguments)


def test_record_writes_a_file_that_loads(capsys, matmul_file):
    times = json.loads(command(capsys, "record", matmul_file.parent, "--json"))
    assert Benchmarks(json_file=matmul_file.with_name("execution_times.json"))[0].root_exec_time == times["mine"]


def test_record_mends_a_file_in_seconds(capsys, matmul_file):
    path = matmul_file.with_name("times.json")
    path.write_text('{"mine": 0.5}')
    command(capsys, "record", matmul_file.parent, "--update", path)
    assert json.loads(path.read_text())["mine"] > 100


@pytest.mark.parametrize("name", ["inspect", "run", "record"])
def test_a_missing_file_exits_2(capsys, name):
    assert "absent.mlir" in refusal(capsys, name, "absent.mlir")


def test_a_closed_pipe_ends_quietly(matmul_file):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [Path(sys.executable).with_name("mlir-rl"), "inspect", matmul_file, "--json"]
    assert subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE).stderr == b""
    os.close(writer)


def test_an_illegal_schedule_exits_2(capsys, matmul_file):
    assert "mine.mlir" in refusal(capsys, "run", matmul_file, "--schedule", "operation_1: parallelize(d2=4)")


def test_a_program_past_the_memory_limit_exits_2(capsys, matmul_file):
    matmul_file.write_text(operators.add(1 << 20, 1 << 20).source)
    assert "memory limit" in refusal(capsys, "run", matmul_file)
