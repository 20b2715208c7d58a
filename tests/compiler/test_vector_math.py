import math

import numpy as np
import pytest

import mlir_rl
from mlir_rl.ir.builder import Builder

COUNT = 200_000
ANSWERS = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
BOUND_IN_ULPS = {"exp": 2, "expm1": 3, "log": 3, "log1p": 5, "tanh": 4, "erf": 8, "rsqrt": 2}


def inputs(dtype):
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    edges = np.array([0, 1, np.inf, np.nan, limits.max, limits.smallest_normal, math.log(limits.max) - 1e-4], dtype)
    any_bits = np.frombuffer(random.bytes(COUNT * limits.bits // 32), dtype)
    near = [random.uniform(-reach, reach, COUNT // 4) for reach in (2, 8, 1.1 * math.log(limits.max))]
    return np.concatenate([edges, -edges, any_bits, *near], dtype=dtype)[:COUNT]


@pytest.mark.parametrize("element", ["f32", "f64"])
@pytest.mark.parametrize("name", ANSWERS)
@np.errstate(all="ignore")
def test_the_documented_error_bound_holds(name, element):
    build = Builder(element)
    program = mlir_rl.Program.from_text(build.text(build.map([build.argument(COUNT)], f"math.{name} %a")))
    x = inputs(program.signature.arguments[0].dtype)
    got = mlir_rl.compile(program, "operation_0: vectorize(d0=28)")(x)
    exact = ANSWERS[name](x.astype(np.float64 if name == "erf" else np.longdouble))
    rounded = exact.astype(x.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    flushed = (name == "exp") & (rounded < 1.001 * np.finfo(x.dtype).smallest_normal) & (got == 0)
    errors = np.abs(got - exact) / np.spacing(np.abs(rounded))
    assert errors[finite & ~flushed].max() <= BOUND_IN_ULPS[name]
