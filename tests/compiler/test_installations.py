"""Other CPUs than this one, and other libraries in the process."""

import os
import platform
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import mlir_rl
from mlir_rl.ir.builder import Builder
from mlir_rl.machine import host
from mlir_rl.runtime.openmp import openmp_library

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it names x86 CPUs")

SELECTS_IN_A_REDUCTION = """
from mlir_rl import Program, Schedule
from mlir_rl.compiler import executable
from mlir_rl.machine import Machine, Target
from mlir_rl.ir.builder import Builder
from mlir_rl.schedule.schedule import Plan

machine = Machine("other", 64, 32, (1 << 15, 1 << 20, 1 << 24), "x86-64-v4")
for combiner in ("maximumf", "minimumf", "maxnumf", "addf"):
    build = Builder("f64")
    a, b, k, start = build.argument(3), build.argument(3), build.argument(), build.argument()
    body = ["arith.cmpf ogt, %a, %b", "arith.select %t0, %b, %c", "arith.mulf %t1, %c", f"arith.{combiner} %out, %t2"]
    program = Program.from_text(build.text(build.generic("a,a,->", [a, b, k], start, body)))
    plan = Plan.of(program, Schedule.parse("operation_0: vectorize(d0=2)"))
    print(bool(executable.Executable(plan, Target(machine))))
"""
ON_TWO_THREADS = """
import ctypes, os, sys
import numpy as np
import mlir_rl

def start_other():
    ctypes.CDLL(sys.argv[1]).omp_get_max_threads()

def is_right():
    return np.array_equal(kernel(np.ones((8, 8), "f4")), np.full(8, 8))

if sys.argv[2] == "before":
    start_other()
kernel = mlir_rl.compile(mlir_rl.from_einsum("ij->i", {"i": 8, "j": 8}), "operation_1: parallelize(d0=4)", threads=2)
assert is_right()
start_other()
if not (child := os.fork()):
    os._exit(not is_right())
print(is_right(), os.waitpid(child, 0)[1])
"""


def python(code, *arguments, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "KMP_DUPLICATE_LIB_OK"} | variables
    return subprocess.check_output([sys.executable, "-c", code, *arguments], env=environment, text=True, timeout=120)


@on_x86
def test_lanes_of_selects_are_combined_for_avx512():
    assert python(SELECTS_IN_A_REDUCTION).split() == ["True"] * 4


@on_x86
def test_f16_needs_no_instruction_of_the_cpu(monkeypatch):
    monkeypatch.setattr("mlir_rl.compiler.kernel.host", lambda: replace(host(), isa="x86-64-v2"))
    a = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    b, build = np.random.default_rng(0).permutation(a), Builder("f16")
    text = build.text(build.map([build.argument(len(a)), build.argument(len(a))], "arith.mulf %a, %b"))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(mlir_rl.compile(mlir_rl.Program.from_text(text))(a, b), a * b)


@pytest.mark.parametrize("order", ["before", "after"])
def test_threads_work_beside_another_openmp_and_after_fork(tmp_path, order):
    other = shutil.copy(openmp_library(), tmp_path / "libiomp5.so")
    assert python(ON_TWO_THREADS, other, order).split() == ["True", "0"]


@pytest.mark.skipif(sys.platform != "linux", reason="LD_LIBRARY_PATH is Linux's")
def test_another_llvm_on_the_library_path_is_passed_over(tmp_path):
    (tmp_path / "empty.c").touch()
    subprocess.run(["cc", "-shared", "empty.c", "-o", "libLLVM.so"], cwd=tmp_path, check=True)
    code = "import mlir_rl, numpy; print(mlir_rl.compile(mlir_rl.from_einsum('i->', {'i': 3}))(numpy.ones(3, 'f4')))"
    assert python(code, LD_LIBRARY_PATH=str(tmp_path)) == "3.0\n"
