import numpy as np
import pytest

import mlir_rl
from mlir_rl import MlirRLError, Program
from mlir_rl.compiler.pipeline import apply_schedule, lower
from mlir_rl.ir.bindings import fresh_context
from mlir_rl.machine import Target, host
from mlir_rl.schedule.schedule import Plan

TABLE = np.arange(10, 20)
BAD = [10, -1, 10**9, -(2**63), 2**63 - 1]
NUMBERS = "".join(f"%c{n} = arith.constant {n} : index\n%n{n} = arith.constant {n} : i64\n" for n in (0, 1, 2, 9, 10))


def mapped(body, before=""):
    """`%y` for each `%x` of the second argument and `%t` of the first, `%table`. `%i` is `%x` as an index."""
    return Program.from_text(
        f"""!v = tensor<10xi64>
func.func @main(%table: !v, %xs: !v) -> !v {{
  {NUMBERS}{before}
  %e = tensor.empty() : !v
  %r = linalg.map ins(%table, %xs : !v, !v) outs(%e : !v) (%t: i64, %x: i64, %unused: i64) {{
    %i = arith.index_cast %x : i64 to index
    {body}
    linalg.yield %y : i64
  }}
  return %r : !v
}}""",
        name="mine",
    )


def with_first(first):
    return np.array([first, *range(1, 10)])


LOOKUP = "%y = tensor.extract %table[%i] : !v"
FIRST = "%x0 = tensor.extract %xs[%c0] : !v\n%at = arith.index_cast %x0 : i64 to index\n"
OWN = "%j = linalg.index 0 : index\n%y = tensor.extract %new[%j] : !v"
PART = "%y = tensor.extract %part[%c0] : "
CASES = {
    "extract": (LOOKUP, "", 9, TABLE[with_first(9)]),
    "insert": (OWN, FIRST + "%new = tensor.insert %n0 into %table[%at] : !v", 9, [*TABLE[:9], 0]),
    "extract_slice": (
        PART + "tensor<2xi64>",
        FIRST + "%part = tensor.extract_slice %table[%at] [2] [3] : !v to tensor<2xi64>",
        6,
        [16] * 10,
    ),
    "insert_slice": (
        OWN,
        FIRST + "%two = arith.constant dense<[1, 2]> : tensor<2xi64>\n"
        "%new = tensor.insert_slice %two into %table[%at] [2] [1] : tensor<2xi64> into !v",
        8,
        [*TABLE[:8], 1, 2],
    ),
    "dynamic size": (
        OWN,
        FIRST + "%part = tensor.extract_slice %xs[1] [%at] [1] : !v to tensor<?xi64>\n"
        "%new = tensor.insert_slice %part into %table[0] [%at] [1] : tensor<?xi64> into !v",
        9,
        [*range(1, 10), 19],
    ),
    "a loop that looks for a value": (
        "%y = arith.index_cast %end : index to i64",
        FIRST
        + """%end = scf.while (%k = %at) : (index) -> index {
          %v = tensor.extract %table[%k] : !v
          %last = arith.constant 19 : i64
          %go = arith.cmpi ne, %v, %last : i64
          scf.condition(%go) %k : index
        } do { ^bb0(%k: index):
          %next = arith.addi %k, %c1 : index
          scf.yield %next : index
        }""",
        9,
        [9] * 10,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_bad_index_raises_and_the_kernel_stays_usable(name):
    body, before, last_good, want = CASES[name]
    kernel = mlir_rl.compile(mapped(body, before))
    for bad in (last_good + 1, *BAD):
        with pytest.raises(IndexError, match=r"mine: .*out of range for the shape \[10\]") as caught:
            kernel(TABLE, with_first(bad))
        assert isinstance(caught.value, MlirRLError)
        np.testing.assert_array_equal(kernel(TABLE, with_first(last_good)), want)


def test_a_value_that_a_select_discards_is_no_fault():
    body = """%v = tensor.extract %table[%i] : !v
    %w = arith.addi %v, %n1 : i64
    %inside = arith.cmpi slt, %x, %n10 : i64
    %y = arith.select %inside, %w, %n0 : i64"""
    kernel = mlir_rl.compile(mapped(body))
    np.testing.assert_array_equal(kernel(TABLE, with_first(10**9)), [0, *TABLE[1:] + 1])
    with pytest.raises(IndexError, match="in operation_0"):
        kernel(TABLE, with_first(-1))


@pytest.mark.parametrize(
    ("schedule", "threads"), [(None, 1), ("operation_0: tile(d0=4)", 1), ("operation_0: parallelize(d0=5)", 2)]
)
@pytest.mark.parametrize("op", ["divsi", "remui", "floordivsi"])
def test_dividing_by_zero_raises(op, schedule, threads):
    kernel = mlir_rl.compile(mapped(f"%y = arith.{op} %t, %x : i64"), schedule, threads)
    for divisors in (with_first(0), with_first(0)[::-1]):
        with pytest.raises(ZeroDivisionError, match="mine: in operation_0, an integer is divided by zero"):
            kernel(TABLE, divisors)
    want = TABLE % with_first(3) if op == "remui" else TABLE // with_first(3)
    np.testing.assert_array_equal(kernel(TABLE, with_first(3)), want)
    if op != "remui":
        assert kernel(with_first(-(2**63)), with_first(-1))[0] == -(2**63)


@pytest.mark.parametrize(
    ("body", "is_safe"),
    [
        ("%j = linalg.index 0 : index\n%k = arith.subi %c9, %j : index", True),
        ("%j = linalg.index 0 : index\n%k = arith.subi %c10, %j : index", False),
        ("%j = arith.maxsi %i, %c0 : index\n%k = arith.minsi %j, %c9 : index", True),
        ("%k = arith.minsi %i, %c9 : index", False),
        ("%k = arith.remui %i, %c10 : index", True),
        ("%k = arith.remsi %i, %c10 : index", False),
        ("%j = arith.maxsi %i, %c0 : index\n%m = arith.muli %j, %c2 : index\n%k = arith.minsi %m, %c9 : index", False),
    ],
)
def test_only_indices_that_may_be_bad_are_checked(body, is_safe):
    program = mapped(f"{body}\n%y = tensor.extract %table[%k] : !v")
    with fresh_context():
        assert bool(lower(apply_schedule(Plan.of(program).state, {}, Target(host()))).causes) != is_safe
