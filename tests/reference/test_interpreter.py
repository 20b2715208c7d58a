"""The reference gives NumPy's answers, and its radii hold what correct kernels give."""

import math

import ml_dtypes
import numpy as np
import pytest

import mlir_rl
from benchmarks.lossy_programs import after_matmul
from benchmarks.random_programs import random_program
from mlir_rl import Program
from mlir_rl.ir.builder import Builder
from mlir_rl.measure.checking import mismatch
from mlir_rl.reference.interpreter import Interpreter
from mlir_rl.reference.nodes import NoRuleError
from tests.support import HAZARDS, arguments_for, assert_close, hazard, random_plan

RANDOM = np.random.default_rng(0)


def answers(program, *arguments):
    return Interpreter(Program.from_text(program) if isinstance(program, str) else program).run(arguments).results


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("name", HAZARDS)
def test_hazards(name):
    arguments = arguments_for(program := hazard(name))
    (result,) = answers(program, *arguments)
    assert_close(result.value, HAZARDS[name](*arguments))


def test_random_programs():
    for seed in range(60):
        text, arguments, wanted = random_program(seed)
        for result, want in zip(answers(text, *arguments), wanted, strict=True):
            assert result.value.dtype == want.dtype
            assert np.array_equal(result.value, want), seed


def test_a_sum_of_doubles_is_taken_in_more_than_double_precision():
    x = RANDOM.standard_normal(5000) * 10.0 ** RANDOM.integers(0, 4, 5000)
    x = np.concatenate([x, [1e-6], -RANDOM.permutation(x)])
    (result,) = answers(mlir_rl.from_einsum("i->", {"i": x.size}, "f64"), x)
    assert abs(result.value - math.fsum(x)) < 1e-16 < abs(x.sum() - math.fsum(x))


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "f64"])
def test_equal_terms_that_round_one_way_stay_within_the_radius(dtype):
    program = mlir_rl.from_einsum("ij,jk->ik", {"i": 40, "j": 3000, "k": 1}, dtype)
    left, right = (buffer.dtype for buffer in program.signature.arguments)
    arguments = np.repeat(RANDOM.uniform(0.1, 1, (40, 1)), 3000, 1).astype(left), np.ones((3000, 1), right)
    assert mismatch([mlir_rl.compile(program)(*arguments)], answers(program, *arguments)) is None


def test_a_product_that_is_spelled_as_complex_arithmetic_is_multiplied_out():
    build = Builder("f64")
    a, b, c = build.argument(300, 400), build.argument(400, 500), build.argument(400)
    body = ["arith.mulf %a, %b", "arith.mulf %c, %b", "arith.subf %t0, %t1", "arith.divf %t2, %c"]
    body += ["arith.addf %out, %t3", "arith.subf %t4, %a"]
    program = Program.from_text(build.text(build.generic("ik,kj,k->ij", [a, b, c], build.filled((300, 500)), body)))
    a, b, c = arguments = arguments_for(program)
    (result,) = answers(program, *arguments)
    assert_close(result.value, (a - c) / c @ b - a.sum(1, keepdims=True))
    assert mismatch([mlir_rl.compile(program)(*arguments)], [result]) is None


ARGMAX = """
func.func @main(%x: tensor<3x20000xf32>, %low: tensor<3xf32>, %zero: tensor<3xi64>) -> tensor<3xi64> {
  %top:2 = linalg.generic {iterator_types = ["parallel", "reduction"],
      indexing_maps = [affine_map<(r, c) -> (r, c)>, affine_map<(r, c) -> (r)>, affine_map<(r, c) -> (r)>]}
      ins(%x : tensor<3x20000xf32>) outs(%low, %zero : tensor<3xf32>, tensor<3xi64>) {
  ^bb0(%v: f32, %best: f32, %at: i64):
    %c = linalg.index 1 : index
    %here = arith.index_cast %c : index to i64
    %wins = arith.cmpf ogt, %v, %best : f32
    %b = arith.maximumf %v, %best : f32
    %a = arith.select %wins, %here, %at : i64
    linalg.yield %b, %a : f32, i64
  } -> (tensor<3xf32>, tensor<3xi64>)
  return %top#1 : tensor<3xi64>
}"""


def test_an_argmax():
    x = floats(3, 20000)
    (result,) = answers(ARGMAX, x, np.full(3, -np.inf, np.float32), np.zeros(3, np.int64))
    assert (result.value.tolist(), result.radius) == (x.argmax(1).tolist(), None)


OVERLAPPING = """
func.func @main(%x: memref<9xi32>, %w: memref<3xi32>, %y: memref<11xi32>) {
  %from = memref.subview %x[0] [8] [1] : memref<9xi32> to memref<8xi32, strided<[1]>>
  %to = memref.subview %x[1] [8] [1] : memref<9xi32> to memref<8xi32, strided<[1], offset: 1>>
  linalg.add ins(%from, %to : memref<8xi32, strided<[1]>>, memref<8xi32, strided<[1], offset: 1>>)
             outs(%to : memref<8xi32, strided<[1], offset: 1>>)
  linalg.generic {iterator_types = ["reduction", "reduction"],
      indexing_maps = [affine_map<(i, k) -> (i)>, affine_map<(i, k) -> (k)>, affine_map<(i, k) -> (i + k)>]}
      ins(%x, %w : memref<9xi32>, memref<3xi32>) outs(%y : memref<11xi32>) {
  ^bb0(%a: i32, %b: i32, %c: i32):
    %p = arith.muli %a, %b : i32
    %s = arith.addi %p, %c : i32
    linalg.yield %s : i32
  }
  return
}"""


def test_points_that_depend_on_each_other_run_in_order():
    x, w, y = arguments = arguments_for(Program.from_text(OVERLAPPING))
    before = x.copy()
    sums, spread = answers(OVERLAPPING, *arguments)
    assert sums.value.tolist() == x.cumsum().tolist()
    assert spread.value.tolist() == (y + np.convolve(x.cumsum(), w)).tolist()
    assert np.array_equal(x, before)


COLLATZ = """
func.func @main(%x: tensor<20xi32>, %table: tensor<4xi32>) -> tensor<20xi32> {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c3 = arith.constant 3 : i32
  %r = linalg.map ins(%x : tensor<20xi32>) outs(%x : tensor<20xi32>) (%start: i32, %unused: i32) {
    %end:2 = scf.while (%n = %start, %steps = %c0) : (i32, i32) -> (i32, i32) {
      %more = arith.cmpi sgt, %n, %c1 : i32
      scf.condition(%more) %n, %steps : i32, i32
    } do {
    ^bb0(%n: i32, %steps: i32):
      %odd = arith.trunci %n : i32 to i1
      %next = scf.if %odd -> i32 {
        %thrice = arith.muli %n, %c3 : i32
        %up = arith.addi %thrice, %c1 : i32
        scf.yield %up : i32
      } else {
        %down = arith.shrsi %n, %c1 : i32
        scf.yield %down : i32
      }
      %count = arith.addi %steps, %c1 : i32
      scf.yield %next, %count : i32, i32
    }
    %few = arith.cmpi sle, %end#1, %c3 : i32
    %found = scf.if %few -> i32 {
      %at = arith.index_cast %end#1 : i32 to index
      %entry = tensor.extract %table[%at] : tensor<4xi32>
      scf.yield %entry : i32
    } else {
      scf.yield %end#1 : i32
    }
    linalg.yield %found : i32
  }
  return %r : tensor<20xi32>
}"""


def test_each_point_takes_its_own_branches():
    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    x, table = np.arange(1, 21, dtype=np.int32), -np.arange(4, dtype=np.int32)
    answer = Interpreter(Program.from_text(COLLATZ)).run([x, table])
    assert answer.results[0].value.tolist() == [-steps(n) if steps(n) < 4 else steps(n) for n in x]
    assert answer.overrun is None


TILED = """
memref.global "private" constant @bias : memref<4xf32> = dense<[1.0, 2.0, 3.0, 4.0]>
func.func @main(%x: tensor<6x4xf32>) -> (tensor<6x4xf32>, tensor<4xf32>, tensor<2xbf16>) {
  %blank = tensor.empty() : tensor<6x4xf32>
  %squares = scf.forall (%i) = (0) to (6) step (2) shared_outs(%out = %blank) -> tensor<6x4xf32> {
    %rows = tensor.extract_slice %x[%i, 0] [2, 4] [1, 1] : tensor<6x4xf32> to tensor<2x4xf32>
    %square = linalg.mul ins(%rows, %rows : tensor<2x4xf32>, tensor<2x4xf32>) outs(%rows : tensor<2x4xf32>)
        -> tensor<2x4xf32>
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %square into %out[%i, 0] [2, 4] [1, 1] : tensor<2x4xf32> into tensor<6x4xf32>
    }
  }
  %global = memref.get_global @bias : memref<4xf32>
  %bias = bufferization.to_tensor %global restrict : memref<4xf32> to tensor<4xf32>
  %total = affine.for %i = 0 to 3 iter_args(%sum = %bias) -> tensor<4xf32> {
    %odd = affine.apply affine_map<(i) -> (2 * i + 1)>(%i)
    %row = tensor.extract_slice %x[%odd, 0] [1, 4] [1, 1] : tensor<6x4xf32> to tensor<4xf32>
    %next = linalg.add ins(%sum, %row : tensor<4xf32>, tensor<4xf32>) outs(%sum : tensor<4xf32>) -> tensor<4xf32>
    affine.yield %next : tensor<4xf32>
  }
  %stored = arith.constant dense_resource<halves> : tensor<2xbf16>
  %listed = arith.constant dense<[0.25, 0xFF80]> : tensor<2xbf16>
  %both = linalg.add ins(%stored, %listed : tensor<2xbf16>, tensor<2xbf16>) outs(%listed : tensor<2xbf16>)
      -> tensor<2xbf16>
  return %squares, %total, %both : tensor<6x4xf32>, tensor<4xf32>, tensor<2xbf16>
}
{-# dialect_resources: { builtin: { halves: "0x02000000803F0040" } } #-}"""


def test_loops_slices_and_constants():
    squares, total, both = answers(TILED, x := floats(6, 4))
    assert_close(squares.value, x * x)
    assert_close(total.value, x[1::2].sum(0) + np.arange(1, 5))
    assert both.value.tolist() == [1.25, -math.inf]


HISTORY = """
func.func @main(%x: tensor<6xi32>) -> (tensor<6xi32>, tensor<6xi32>, tensor<1xi32>) {
  %c1 = arith.constant 1 : index
  %end = arith.constant STEPS : index
  %c6 = arith.constant 6 : index
  %none = arith.constant dense<0> : tensor<1xi32>
  %r:3 = scf.for %step = %c1 to %end step %c1 iter_args(%sums = %x, %late = %x, %seen = %none)
      -> (tensor<6xi32>, tensor<6xi32>, tensor<1xi32>) {
    %i = arith.remsi %step, %c6 : index
    %h = arith.subi %i, %c1 : index
    %old = tensor.extract_slice %sums[%i] [1] [1] : tensor<6xi32> to tensor<1xi32>
    %before = tensor.extract_slice %sums[%h] [1] [1] : tensor<6xi32> to tensor<1xi32>
    %sum = linalg.add ins(%old, %before : tensor<1xi32>, tensor<1xi32>) outs(%old : tensor<1xi32>) -> tensor<1xi32>
    %new = tensor.insert_slice %sum into %sums[%i] [1] [1] : tensor<1xi32> into tensor<6xi32>
    %first = tensor.insert_slice %sum into %late[%i] [1] [1] : tensor<1xi32> into tensor<6xi32>
    %stale = tensor.extract %late[%i] : tensor<6xi32>
    %second = tensor.insert %stale into %first[%h] : tensor<6xi32>
    scf.yield %new, %second, %old : tensor<6xi32>, tensor<6xi32>, tensor<1xi32>
  }
  return %r#0, %r#1, %r#2 : tensor<6xi32>, tensor<6xi32>, tensor<1xi32>
}"""


def test_updates_in_a_loop_leave_older_values_as_they_were():
    x = np.arange(1, 7, dtype=np.int32)
    results = answers(HISTORY.replace("STEPS", "6"), x)
    assert [each.value.tolist() for each in results] == [[1, 3, 6, 10, 15, 21], [2, 3, 4, 5, 6, 21], [6]]
    assert x.tolist() == [1, 2, 3, 4, 5, 6]


def test_a_loop_of_too_many_steps_is_not_begun():
    with pytest.raises(NoRuleError, match="sequential steps"):
        answers(HISTORY.replace("STEPS", "100000000"), np.ones(6, np.int32))


FLOAT_OPS = [
    *(f"math.{name} %x" for name in ("exp", "exp2", "expm1", "log", "log1p", "sqrt", "rsqrt", "cbrt", "tanh", "erf")),
    *(f"math.{name} %x" for name in ("erfc", "sin", "cos", "tan", "asin", "atanh", "acosh", "floor", "round", "trunc")),
    *(f"math.exp %x; {name} %0, %x" for name in ("math.powf", "math.atan2", "math.copysign", "arith.remf")),
    *(f"math.log %x; arith.{name} %0, %x" for name in ("divf", "maxnumf", "minimumf", "subf")),
    "arith.constant 0.5; arith.cmpf ugt, %x, %0; arith.select %1, %x, %0",
    "arith.constant 9.0; arith.mulf %x, %0; arith.fptosi %1 : $T to i32; arith.muli %2, %2 : i32; "
    "arith.shrui %3, %2 : i32; arith.uitofp %4 : i32 to $T",
]


@pytest.mark.parametrize("element", ["f32", "f64", "f16", "bf16"])
@pytest.mark.parametrize("part", [0, *(pytest.param(part, marks=pytest.mark.slow) for part in (1, 2, 3))])
def test_radii_hold_what_a_kernel_gives_after_a_rounded_sum(element, part):
    offset = ["f32", "f64", "f16", "bf16"].index(element)
    for seed, epilogue in list(enumerate(FLOAT_OPS))[(part + offset) % 4 :: 4]:
        program = after_matmul(element, epilogue.replace("$T", element), (24, 50, 40))
        arguments = [(each / 3).astype(each.dtype) for each in arguments_for(program, seed)]
        (right,) = answers(program, *arguments)
        got = mlir_rl.compile(program, random_plan(program, seed).schedule)(*arguments)
        assert mismatch([got], [right]) is None, epilogue
        radii = np.broadcast_to(right.spread, got.shape)[np.isfinite(right.value)]
        # In bf16, a cast to an integer really can go either way in over half of the cells.
        typical = np.quantile(radii, 0.25 if "fptosi" in epilogue else 0.5)
        assert typical < 2000 * float(ml_dtypes.finfo(got.dtype).eps), epilogue


INTEGER_OPS = {
    "arith.divsi": lambda a, b: int(a / b),
    "arith.ceildivsi": lambda a, b: math.ceil(a / b),
    "arith.floordivsi": lambda a, b: a // b,
    "arith.remsi": lambda a, b: int(math.fmod(a, b)),
    "arith.divui": lambda a, b: (a % 256) // (b % 256),
    "arith.ceildivui": lambda a, b: math.ceil((a % 256) / (b % 256)),
    "arith.maxui": lambda a, b: max(a % 256, b % 256),
    "arith.muli": lambda a, b: a * b,
    "math.ipowi": lambda a, b: a**b if b >= 0 else a ** (b % 2) * (abs(a) == 1),
    "math.ctlz": lambda a: 8 - (a % 256).bit_length(),
    "math.cttz": lambda a: (a & -a).bit_length() - 1,
    "math.ctpop": lambda a: (a % 256).bit_count(),
}


@pytest.mark.parametrize("name", INTEGER_OPS)
def test_integer_ops(name):
    build, function = Builder("i8"), INTEGER_OPS[name]
    count = function.__code__.co_argcount
    text = build.text(
        build.map([build.argument(500) for _ in range(count)], f"{name} {', '.join(['%a', '%b'][:count])}")
    )
    arguments = [RANDOM.choice([*range(-128, 0), *range(1, 128)], 500).astype(np.int8) for _ in range(count)]
    (result,) = answers(text, *arguments)
    assert result.value.view(np.uint8).tolist() == [
        each % 256 for each in map(function, *(a.tolist() for a in arguments))
    ]


def test_a_row_that_is_wholly_masked_sums_to_a_certain_zero():
    """A safe softmax tests that sum for zero, and doubt there would spread through a whole network."""
    masked = "arith.constant 0xFF800000; arith.addf %x, %0; math.exp %1"
    (weights,) = answers(after_matmul("f32", masked, (4, 5, 6)), floats(4, 5), floats(5, 6))
    assert not weights.value.any()
    assert not weights.spread.any()
