"""Every arith and math op, in every type, unscheduled and vectorized, against NumPy."""

import math

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import mlir_rl
from mlir_rl.runtime.dtypes import DTYPES

FLOATS = ["bf16", "f16", "f32", "f64"]
INTEGERS = ["i1", "i8", "i16", "i32", "i64", "index"]
EDGES = [
    0.0,
    1.0,
    0.5,
    1.5,
    2.5,
    3.0,
    1e-3,
    1e-5,
    1e-8,
    1e-20,
    0.999,
    7.3,
    41.0,
    80.0,
    300.0,
    6e4,
    1e30,
    np.inf,
    np.nan,
]


def ordered(pick, zero):
    return lambda a, b: np.where((a == 0) & (b == 0), zero(a, b), pick(a, b))


maximum = ordered(np.maximum, np.add)
minimum = ordered(np.minimum, lambda a, b: -(-a - b))

EXACT = {
    "arith.negf %a": lambda a, b: -a,
    "arith.addf %a, %b": np.add,
    "arith.subf %a, %b": np.subtract,
    "arith.mulf %a, %b": np.multiply,
    "arith.divf %a, %b": np.divide,
    "arith.remf %a, %b": np.fmod,
    "arith.maximumf %a, %b": maximum,
    "arith.minimumf %a, %b": minimum,
    "arith.maximumf %a, %zero": lambda a, b: maximum(a, 0.0),
    "arith.maximumf %minus_zero, %a": lambda a, b: maximum(a, -0.0),
    "arith.minimumf %a, %zero": lambda a, b: minimum(a, 0.0),
    "arith.minimumf %a, %minus_zero": lambda a, b: minimum(a, -0.0),
    "arith.maximumf %a, %two": lambda a, b: maximum(a, 2.0),
    "arith.minimumf %two, %a": lambda a, b: minimum(a, 2.0),
    "math.clampf %a to [%zero, %two]": lambda a, b: maximum(minimum(a, 2.0), 0.0),
    "math.absf %a": lambda a, b: np.abs(a),
    "math.copysign %b, %two": lambda a, b: np.abs(b),
    "math.ceil %a": lambda a, b: np.ceil(a),
    "math.floor %a": lambda a, b: np.floor(a),
    "math.trunc %a": lambda a, b: np.trunc(a),
    "math.roundeven %a": lambda a, b: np.rint(a),
    "math.round %a": lambda a, b: np.copysign(np.floor(np.abs(a) + 0.5), a),
    "math.sqrt %a": lambda a, b: np.sqrt(a),
    "math.fma %a, %two, %b": lambda a, b: a.astype(np.longdouble) * 2 + b,
}
UNARY = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "erf": special.erf,
    "erfc": np.vectorize(math.erfc),
    "rsqrt": lambda a: 1 / np.sqrt(a),
}
CLOSE = {
    **{f"math.{name} %a": lambda a, b, function=function: function(a) for name, function in UNARY.items()},
    "math.atan2 %a, %b": np.arctan2,
    "math.powf %a, %b": np.power,
    "math.fpowi %a, %three : $T, i32": lambda a, b: a**3,
    "arith.maxnumf %a, %b": np.fmax,
    "arith.minnumf %a, %b": np.fmin,
}


def run(element, ops, a, b, vectorized, results=None, prelude=""):
    """The result of each op on `%a` and `%b`, from one linalg op."""
    results = results or [element] * len(ops)
    tensors = [f"tensor<{len(a)}x{each}>" for each in results]
    argument, outputs = f"tensor<{len(a)}x{element}>", ", ".join(tensors)

    def listed(prefix, types=None):
        return ", ".join(f"%{prefix}{n}" + (f": {types[n]}" if types else "") for n in range(len(ops)))

    maps = ", ".join(["affine_map<(i) -> (i)>"] * (2 + len(ops)))
    lines = [
        f"func.func @main(%x: {argument}, %y: {argument}) -> ({outputs}) {{",
        *(f"%e{n} = tensor.empty() : {tensor}" for n, tensor in enumerate(tensors)),
        f'{listed("r")} = linalg.generic {{indexing_maps = [{maps}], iterator_types = ["parallel"]}}',
        f"ins(%x, %y : {argument}, {argument}) outs({listed('e')} : {outputs}) {{",
        f"^bb0(%a: $T, %b: $T, {listed('o', results)}):\n{prelude}",
        *(f"%v{n} = {op}{'' if ' : ' in op else ' : $T'}" for n, op in enumerate(ops)),
        f"linalg.yield {listed('v')} : {', '.join(results)}\n}} -> ({outputs})\nreturn {listed('r')} : {outputs}\n}}",
    ]
    program = mlir_rl.Program.from_text("\n".join(lines).replace("$T", element))
    got = mlir_rl.compile(program, "operation_0: vectorize(d0=4)" if vectorized else None)(a, b)
    return dict(zip(ops, got if len(ops) > 1 else [got], strict=True))


def pairs(values):
    return (each.ravel().copy() for each in np.meshgrid(values, values))


def floats(element):
    return pairs(np.array([*EDGES, *(-np.array(EDGES))]).astype(DTYPES[element]))


def assert_identical(got, want, note):
    got, want = (each.astype(np.float64) for each in (got, want.astype(got.dtype)))
    np.testing.assert_array_equal(got, want, note)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[got == 0]), note)


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


both_ways = pytest.mark.parametrize("vectorized", [False, True])
CONSTANTS = "\n".join(
    f"%{name} = arith.constant {value}"
    for name, value in {"zero": "0.0 : $T", "minus_zero": "-0.0 : $T", "two": "2.0 : $T", "three": "3 : i32"}.items()
)


@both_ways
@pytest.mark.parametrize("element", FLOATS)
def test_exact_float_ops_keep_nan_and_signed_zeros(element, vectorized):
    a, b = floats(element)
    for op, got in run(element, list(EXACT), a, b, vectorized, prelude=CONSTANTS).items():
        assert_identical(got, EXACT[op](a.astype(float), b.astype(float)).astype(float), op)


@both_ways
@pytest.mark.parametrize("element", FLOATS)
def test_math_functions_are_close_for_small_and_large_arguments(element, vectorized):
    a, b = floats(element)
    limits = ml_dtypes.finfo(a.dtype)
    tolerance = {"rtol": float(limits.eps) * (8 if a.itemsize > 2 else 1), "atol": float(limits.smallest_normal)}
    for op, got in run(element, list(CLOSE), a, b, vectorized, prelude=CONSTANTS).items():
        want = CLOSE[op](a.astype(float), b.astype(float)).astype(a.dtype)
        np.testing.assert_allclose(got.astype(float), want.astype(float), err_msg=op, **tolerance)


@both_ways
@pytest.mark.parametrize("element", FLOATS)
def test_floats_are_classified_and_compared(element, vectorized):
    a, b = floats(element)
    x, y = a.astype(float), b.astype(float)
    answers = {
        "math.isnan %a": np.isnan(x),
        "math.isinf %a": np.isinf(x),
        "math.isfinite %a": np.isfinite(x),
        "math.isnormal %a": np.isfinite(x) & (np.abs(x) >= float(ml_dtypes.finfo(a.dtype).smallest_normal)),
        "arith.cmpf oeq, %a, %b": x == y,
        "arith.cmpf une, %a, %b": x != y,
        "arith.cmpf olt, %a, %b": x < y,
        "arith.cmpf uge, %a, %b": ~(x < y),
    }
    for op, got in run(element, list(answers), a, b, vectorized, ["i1"] * len(answers)).items():
        np.testing.assert_array_equal(got, answers[op], op)


@pytest.mark.parametrize("element", ["bf16", "f32"])
def test_sincos(element):
    a, b = floats(element)
    ops, prelude = ["arith.negf %s", "arith.negf %c"], "%s, %c = math.sincos %a : $T"
    for got, function in zip(run(element, ops, a, b, False, prelude=prelude).values(), (np.sin, np.cos), strict=True):
        np.testing.assert_allclose(-got.astype(float), function(a.astype(float)), float(ml_dtypes.finfo(a.dtype).eps))


@both_ways
@pytest.mark.parametrize("element", ["bf16", "f16"])
def test_narrowing_rounds_once_to_the_nearest_even(element, vectorized):
    dtype = np.dtype(DTYPES[element])
    bits = np.arange(np.array(np.inf, dtype).view(np.uint16), dtype=np.uint16)
    low, high = bits.view(dtype), (bits + 1).view(dtype)
    steps = np.diff(low.astype(float))
    middle = low.astype(float) + np.append(steps, steps[-1]) / 2
    want = np.concatenate([low, np.where(bits % 2, high, low), high])
    for source in ("f32", "f64"):
        ties = middle.astype(DTYPES[source])
        a = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
        ops = [f"arith.truncf %{name} : $T to {element}" for name in "ab"]
        for got, sign in zip(run(source, ops, a, -a, vectorized, [element] * 2).values(), (1, -1), strict=True):
            assert_identical(got, sign * want.astype(float), source)


@both_ways
@pytest.mark.parametrize("element", FLOATS)
def test_conversions_with_integers(element, vectorized):
    a = np.array([0, 1, -1, 100, -128, 127, 5, -77])
    ops = [f"arith.fptosi %a : $T to {each}" for each in ("i8", "i64")] + ["arith.fptoui %b : $T to i32"]
    x = (a + np.sign(a) / 2).astype(DTYPES[element])
    got = run(element, ops, x, np.abs(x), vectorized, ["i8", "i64", "i32"])
    np.testing.assert_array_equal(list(got.values()), [a, a, np.abs(a)])
    for source in ("i8", "i64"):
        x, ops = a.astype(DTYPES[source]), [f"arith.{sign}itofp %a : $T to {element}" for sign in "su"]
        signed, unsigned = run(source, ops, x, x, vectorized, [element] * 2).values()
        assert_identical(signed, a, source)
        assert_identical(unsigned, x.view(f"u{x.itemsize}").astype(float), source)


def integer_answers(bits):
    """On Python's integers, read as signed."""

    def u(value):
        return value % (1 << bits)

    def toward_zero(a, b):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)

    lane_safe = {
        "arith.addi %a, %b": lambda a, b: a + b,
        "arith.subi %a, %b": lambda a, b: a - b,
        "arith.muli %a, %b": lambda a, b: a * b,
        "arith.andi %a, %b": lambda a, b: a & b,
        "arith.ori %a, %b": lambda a, b: a | b,
        "arith.xori %a, %b": lambda a, b: a ^ b,
        "arith.maxsi %a, %b": max,
        "arith.minsi %a, %b": min,
        "arith.maxui %a, %b": lambda a, b: max(u(a), u(b)),
        "arith.minui %a, %b": lambda a, b: min(u(a), u(b)),
        "arith.shli %a, %shift": lambda a, b: a << b % bits,
        "arith.shrsi %a, %shift": lambda a, b: a >> b % bits,
        "arith.shrui %a, %shift": lambda a, b: u(a) >> b % bits,
        "math.absi %a": lambda a, b: abs(a),
        "math.ctlz %a": lambda a, b: bits - u(a).bit_length(),
        "math.cttz %a": lambda a, b: (a & -a).bit_length() - 1 if a else bits,
        "math.ctpop %a": lambda a, b: u(a).bit_count(),
    }
    trapping = {
        "arith.divsi %a, %b": toward_zero,
        "arith.remsi %a, %b": lambda a, b: a - b * toward_zero(a, b),
        "arith.floordivsi %a, %b": lambda a, b: a // b,
        "arith.ceildivsi %a, %b": lambda a, b: -(-a // b),
        "arith.divui %a, %b": lambda a, b: u(a) // u(b),
        "arith.remui %a, %b": lambda a, b: u(a) % u(b),
        "arith.ceildivui %a, %b": lambda a, b: -(-u(a) // u(b)),
        "math.ipowi %b, %a": lambda a, b: pow(b, a, 1 << bits) if a >= 0 else b ** (a % 2) * (abs(b) == 1),
    }
    return lane_safe, trapping


@both_ways
@pytest.mark.parametrize("element", INTEGERS)
def test_integer_ops_wrap(element, vectorized):
    dtype = np.dtype(DTYPES[element])
    bits = 1 if element == "i1" else 8 * dtype.itemsize
    top = 1 << (bits - 1)
    a, b = pairs(np.array([value for value in (0, 1, -1, 2, -2, 7, -7, 100, top - 1, -top) if -top <= value < top]))
    a, b = a[b != 0].tolist(), b[b != 0].tolist()
    lane_safe, trapping = integer_answers(bits)
    answers = lane_safe if vectorized else lane_safe | trapping
    prelude = f"%mask = arith.constant {bits - 1} : $T\n%shift = arith.andi %b, %mask : $T"
    x, y = (np.array(each).astype(dtype) for each in (a, b))
    for op, got in run(element, list(answers), x, y, vectorized, prelude=prelude).items():
        want = [answers[op](*pair) % (1 << bits) for pair in zip(a, b, strict=True)]
        assert [int(value) % (1 << bits) for value in got] == want, op
