import numpy as np
import pytest

import mlir_rl
from mlir_rl import Program
from mlir_rl.compiler.pipeline import apply_schedule
from mlir_rl.ir.bindings import fresh_context, run_passes
from mlir_rl.machine import Target, host
from mlir_rl.schedule.schedule import Plan
from tests.support import arguments_for, assert_close, random_plan

PRELUDE = """%one = arith.constant 1.0 : f32
%e = tensor.empty() : !m
%f = linalg.fill ins(%one : f32) outs(%e : !m) -> !m
%a = linalg.matmul ins(%x, %p : !m, !m) outs(%f : !m) -> !m
"""
SECOND = "%b = linalg.matmul ins(%x, %q : !m, !m) outs(%f : !m) -> !m\n"
SLICE = "[0, 0] [2, 4] [1, 1]"


def with_top(base, top):
    return np.concatenate([top[:2], base[2:]])


CASES = {
    "shared fill": (SECOND, "%a, %b", lambda a, x, q: (a, 1 + x @ q)),
    "shared fill, results swapped": (SECOND, "%b, %a", lambda a, x, q: (1 + x @ q, a)),
    "the fill is a result": ("", "%a, %f", lambda a, x, q: (a, np.ones((4, 4)))),
    "returned twice": (SECOND, "%a, %b, %a", lambda a, x, q: (a, 1 + x @ q, a)),
    "shared computed start": (
        "%b = linalg.matmul ins(%x, %q : !m, !m) outs(%a : !m) -> !m\n"
        "%c = linalg.matmul ins(%q, %x : !m, !m) outs(%a : !m) -> !m",
        "%b, %c",
        lambda a, x, q: (a + x @ q, a + q @ x),
    ),
    "a result starts another": (
        "%b = linalg.matmul ins(%a, %q : !m, !m) outs(%a : !m) -> !m",
        "%b, %a",
        lambda a, x, q: (a + a @ q, a),
    ),
    "a result is updated into an earlier one": (
        "%b = linalg.negf ins(%x : !m) outs(%e : !m) -> !m\n"
        "%c = linalg.matmul ins(%x, %q : !m, !m) outs(%b : !m) -> !m",
        "%c, %b",
        lambda a, x, q: (x @ q - x, -x),
    ),
    "slices into one destination": (
        f"%s = tensor.extract_slice %x{SLICE} : !m to !h\n%t = tensor.extract_slice %q{SLICE} : !m to !h\n"
        f"%b = tensor.insert_slice %s into %a{SLICE} : !h into !m\n"
        f"%c = tensor.insert_slice %t into %a{SLICE} : !h into !m",
        "%b, %c",
        lambda a, x, q: (with_top(a, x), with_top(a, q)),
    ),
    "materialized in an argument": (
        "%b = bufferization.materialize_in_destination %a in %q : (!m, !m) -> !m",
        "%b, %q",
        lambda a, x, q: (a, q),
    ),
}


def program_of(body, results):
    types = ", ".join(["!m"] * results.count("%"))
    return Program.from_text(
        "!m = tensor<4x4xf32>\n!h = tensor<2x4xf32>\n"
        f"func.func @main(%x: !m, %p: !m, %q: !m) -> ({types}) {{\n{PRELUDE}{body}\nreturn {results} : {types}\n}}"
    )


@pytest.mark.parametrize("name", CASES)
def test_values_that_share_an_ancestor_stay_apart(name):
    body, results, answer = CASES[name]
    program = program_of(body, results)
    x, p, q = arguments_for(program)
    for schedule in (None, random_plan(program, 0).schedule):
        for got, want in zip(mlir_rl.compile(program, schedule)(x, p, q), answer(1 + x @ p, x, q), strict=True):
            assert_close(got, want, schedule)


def test_results_that_share_a_fill_are_computed_in_their_own_buffers():
    with fresh_context():
        scheduled = apply_schedule(Plan.of(program_of(SECOND, "%a, %b")).state, {}, Target(host()))
        run_passes(scheduled.kernel, "cse,canonicalize")
        assert "memref.copy" not in str(scheduled.kernel)
