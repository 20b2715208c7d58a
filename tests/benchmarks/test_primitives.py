import numpy as np
import pytest

import mlir_rl
from mlir_rl import MlirRLError
from mlir_rl.benchmarks import primitives
from mlir_rl.benchmarks.primitives import Dimension, TensorOperation
from tests.support import arguments_for, assert_close

KNOTS = np.arange(-8, 8, 0.5)
UNARY = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "square": np.square,
    "reciprocal": np.reciprocal,
    "fast_sigmoid": lambda x: 0.5 * (x / (1 + abs(x)) + 1),
    "taylor_sigmoid": lambda x: 1 / 2 + x / 4 - x**3 / 48 + x**5 / 480,
    "interpolated_sigmoid": lambda x: np.interp(x, KNOTS, 1 / (1 + np.exp(-KNOTS))),
}


@pytest.mark.parametrize("name", UNARY)
@pytest.mark.parametrize("schedule", [None, "operation_0: vectorize(d1=16)"])
def test_unary_kernels(name, schedule):
    program = getattr(primitives, name)(7, 50)
    x = 5 * arguments_for(program)[0]
    np.testing.assert_allclose(mlir_rl.compile(program, schedule)(x), UNARY[name](x), 1e-4, 1e-6)


@pytest.mark.parametrize("name", ["identity", "relu", "square"])
def test_transposed_kernels(name):
    program = getattr(primitives, name)(7, 50, transposed=True)
    (x,) = arguments_for(program)
    assert_close(mlir_rl.compile(program)(x), UNARY[name](x).T)


def test_zero_and_the_products():
    assert mlir_rl.compile(primitives.zero(3, 5))().tolist() == [[0] * 5] * 3
    for program, subscripts in ((primitives.gemm(3, 5, 7), "mk,kn"), (primitives.brgemm(3, 5, 7, 2), "bmk,bkn")):
        arguments = arguments_for(program)
        assert_close(mlir_rl.compile(program)(*arguments), np.einsum(subscripts, *arguments))


def test_running_for_a_time_counts_work_as_mini_jit_does():
    product, copy = (
        primitives.run_for(primitives.brgemm(3, 5, 7, 2), 0.01),
        primitives.run_for(primitives.relu(3, 5), 0),
    )
    assert product.seconds >= 0.01
    assert product.gflops == pytest.approx(2 * 3 * 5 * 7 * 2 * product.calls / product.seconds / 1e9)
    assert copy.gibps == pytest.approx(2 * 3 * 5 * 4 / copy.seconds / 2**30)


@pytest.mark.parametrize("size", [0, -1, 2.5, "4x4"])
def test_a_bad_size_is_named(size):
    with pytest.raises(MlirRLError, match="gemm: n must be a whole number"):
        primitives.gemm(4, size, 4)


BLOCKED = [
    Dimension("m", "shared", 3, 2 * 20, 0, 2 * 30),
    Dimension("n", "seq", 2, 0, 2 * 24, 30),
    Dimension("k", "seq", 2, 20, 24, 0),
    Dimension("m", "prim", 5, 1, 0, 1),
    Dimension("n", "prim", 6, 0, 4, 5),
    Dimension("k", "prim", 4, 5, 1, 0),
]


@pytest.mark.parametrize("first", ["none", "zero", "square"])
@pytest.mark.parametrize("last", ["none", "relu", "zero"])
def test_a_blocked_product_with_its_starting_schedule(first, last):
    operation = TensorOperation(BLOCKED, "brgemm", first, last)
    left, right, *old = arguments = arguments_for(operation.program)
    touches = UNARY | {"none": lambda x: x, "zero": np.zeros_like}
    want = touches[last](np.einsum("ackm,bcnk->abnm", left, right) + sum(map(touches[first], old)))
    assert_close(mlir_rl.compile(operation.program, operation.schedule, threads=2)(*arguments), want)
    assert last == "zero" or "parallelize(d0=1) tile(d1=1) tile(d4=1) vectorize(d3=5, d2=4)" in str(operation.schedule)


def test_gaps_that_strides_leave_are_kept():
    operation = TensorOperation([("m", "seq", 3, 8, 1, 12), ("n", "prim", 5, 1, 0, 2)], "sub")
    left, right, want = arguments = arguments_for(operation.program)
    got = mlir_rl.compile(operation.program, operation.schedule)(*arguments)
    want[:, :5, 0] = left[:, :5] - right[:, None]
    assert_close(got, want)


@pytest.mark.parametrize(
    ("dimensions", "cause"),
    [
        ([("k", "shared", 4, 1, 1, 0)], "race"),
        ([("m", "seq", 4, 1, 0, 0)], "must index out"),
        ([("x", "seq", 4, 1, 0, 1)], "kind must be one of"),
        ([("m", "seq", 4, 1, 0, 1), ("n", "seq", 4, 0, 1, 2)], "overlap"),
    ],
)
def test_a_bad_descriptor_is_explained(dimensions, cause):
    with pytest.raises(MlirRLError, match=cause):
        mlir_rl.compile(TensorOperation(dimensions).program)
