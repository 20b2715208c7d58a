import numpy as np
import pytest

import mlir_rl
from mlir_rl import Program
from mlir_rl.benchmarks import operators
from mlir_rl.runtime.dtypes import DTYPES
from tests.support import random_plan


def matmul(element, terms, kind="tensor"):
    a, b, c = (f"{kind}<{shape}x{element}>" for shape in (f"4x{terms}", f"{terms}x6", "4x6"))
    op = f"linalg.matmul ins(%a, %b : {a}, {b}) outs(%c : {c})"
    if kind == "memref":
        return Program.from_text(f"func.func @main(%a: {a}, %b: {b}, %c: {c}) {{\n{op}\nreturn\n}}")
    return Program.from_text(
        f"func.func @main(%a: {a}, %b: {b}, %c: {c}) -> {c} {{\n%p = {op} -> {c}\n%e = tensor.empty() : {c}\n"
        f"%r = linalg.negf ins(%p : {c}) outs(%e : {c}) -> {c}\nreturn %r : {c}\n}}"
    )


def assert_rounded_once(program, schedule, threads=1, sign=-1):
    """The terms are small integers, so the wide sum is exact in any order, and far past what the narrow type counts."""
    random, element = np.random.default_rng(0), program.signature.arguments[0].element
    most = {"bf16": 30, "f16": 8, "f32": 8000}[element]
    a, b, c = (random.integers(1, most, each.shape).astype(float) for each in program.signature.arguments)
    got = mlir_rl.compile(program, schedule, threads)(*(each.astype(DTYPES[element]) for each in (a, b, c)))
    np.testing.assert_array_equal(got, (sign * (a @ b + c)).astype(got.dtype), str(schedule))


SUMS = [("f16", 2048), ("bf16", 2048), ("f32", 1 << 17)]


@pytest.mark.parametrize(
    "schedule",
    [
        None,
        "operation_0: tile(d2=16) vectorize(d1=6, d0=2)",
        "operation_0: interchange(d2, d0, d1)",
        "operation_0: parallelize(d0=2) tile(d2=100) vectorize(d2=20)",
        "operation_0: split(d2=64) tile(d2=2); operation_0.partial: tile(d3=8) vectorize(d2=6)",
        "operation_1: fuse(operation_0) tile(d2=32) vectorize(d1=4)",
        "operation_1: parallelize(d0=3) fuse_tile(operation_0); operation_0: tile(d2=32) vectorize(d1=4)",
    ],
)
@pytest.mark.parametrize(("element", "terms"), SUMS)
def test_a_narrow_sum_is_rounded_once(element, terms, schedule):
    assert_rounded_once(matmul(element, terms), schedule, threads=2)


def test_a_sum_into_a_memref_is_rounded_once():
    assert_rounded_once(matmul("f16", 2048, "memref"), None, sign=1)


@pytest.mark.slow
@pytest.mark.parametrize(("element", "terms"), SUMS)
def test_random_schedules_round_once(element, terms):
    program = matmul(element, terms)
    for seed in range(12):
        assert_rounded_once(program, random_plan(program, seed, 2).schedule, threads=2)


def test_a_generated_function_may_call_the_routines_that_convert_half_floats():
    program = operators.matmul(5, 7, 9, "bf16").program
    a, b = (np.ones(each.shape, each.dtype) for each in program.signature.arguments)
    kernel = mlir_rl.compile(program, "operation_1: tile(d0=2); operation_0: tile(d0=3)")
    np.testing.assert_array_equal(kernel(a, b).astype(np.float32), np.full((5, 9), 7))
