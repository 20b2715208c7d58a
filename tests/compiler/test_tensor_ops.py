"""Ops around the linalg ops: whatever loads, compiles and is right."""

import numpy as np
import pytest

import mlir_rl
from mlir_rl import Program
from mlir_rl.compiler.pipeline import apply_schedule
from mlir_rl.ir.bindings import fresh_context
from mlir_rl.ir.builder import Builder
from mlir_rl.machine import Target, host
from mlir_rl.schedule.schedule import Plan
from tests.support import random_plan

X = np.array([3, -1, 4, 1, -5, 9], np.float32)
Y = -X
ADD = "linalg.add ins({}, {} : !v, !v) outs(%e : !v) -> !v"
LOOP = "scf.for %i = %c0 to %c3 step %c1"


def program_of(body):
    """From `%x` and `%y`, its negation, `body` makes `%r`. Both `%r` and `%x` are returned."""
    numbers = "".join(f"%c{n} = arith.constant {n} : index\n" for n in range(7))
    return Program.from_text(
        f"!v = tensor<6xf32>\n!h = tensor<3xf32>\nfunc.func @main(%x: !v) -> (!v, !v) {{\n{numbers}"
        "%e = tensor.empty() : !v\n%y = linalg.negf ins(%x : !v) outs(%e : !v) -> !v\n"
        "%s = tensor.extract %x[%c0] : !v\n%t = tensor.extract %x[%c1] : !v\n%yes = arith.cmpf ogt, %s, %t : f32\n"
        "%n = arith.fptosi %s : f32 to i32\n%three = arith.index_cast %n : i32 to index\n"
        f"%h = tensor.extract_slice %y[0] [3] [1] : !v to !h\n{body}\nreturn %r, %x : !v, !v\n}}"
    )


CASES = {
    "concat": ("%r = tensor.concat dim(0) %h, %h : (!h, !h) -> !v", np.tile(Y[:3], 2)),
    "pad": (
        "%r = tensor.pad %h low[%three] high[%c0] { ^bb0(%i: index): tensor.yield %t : f32 } : !h to !v",
        [-1, -1, -1, *Y[:3]],
    ),
    "generate": (
        "%r = tensor.generate { ^bb0(%i: index):\n%j = arith.subi %c5, %i : index\n"
        "%v = tensor.extract %y[%j] : !v\ntensor.yield %v : f32 } : !v",
        Y[::-1],
    ),
    "splat": ("%r = tensor.splat %s : !v", [3] * 6),
    "from_elements": ("%r = tensor.from_elements %s, %t, %t, %s, %s, %t : !v", [3, -1, -1, 3, 3, -1]),
    "reshape": (
        "%a = arith.constant dense<[2, 3]> : tensor<2xi64>\n%b = tensor.from_elements %c6 : tensor<1xindex>\n"
        "%m = tensor.reshape %y(%a) : (!v, tensor<2xi64>) -> tensor<2x3xf32>\n"
        "%r = tensor.reshape %m(%b) : (tensor<2x3xf32>, tensor<1xindex>) -> !v",
        Y,
    ),
    "bitcast": (
        "%a = tensor.bitcast %y : !v to tensor<6xi32>\n%b = arith.constant dense<0x7FFFFFFF> : tensor<6xi32>\n"
        "%c = arith.andi %a, %b : tensor<6xi32>\n%r = tensor.bitcast %c : tensor<6xi32> to !v",
        np.abs(X),
    ),
    "booleans": (
        "%a = arith.cmpf ogt, %x, %y : !v\n%b = tensor.insert %yes into %a[%c1] : tensor<6xi1>\n"
        "%k = arith.constant dense<[true, true, false, true, true, true]> : tensor<6xi1>\n"
        "%c = arith.andi %b, %k : tensor<6xi1>\n%r = arith.select %c, %x, %y : tensor<6xi1>, !v",
        [3, -1, -4, 1, 5, 9],
    ),
    "select": ("%r = arith.select %yes, %y, %x : !v", Y),
    "if": (
        f"%r = scf.if %yes -> !v {{ %a = {ADD.format('%y', '%y')}\nscf.yield %a : !v }} else {{ scf.yield %x : !v }}",
        2 * Y,
    ),
    "index_switch": (
        "%r = scf.index_switch %three -> !v case 1 { scf.yield %y : !v }\n"
        f"case 3 {{ %a = {ADD.format('%x', '%x')}\nscf.yield %a : !v }} default {{ scf.yield %x : !v }}",
        2 * X,
    ),
    "for that swaps": (
        f"%r, %o = {LOOP} iter_args(%a = %x, %b = %y) -> (!v, !v) {{\n"
        f"%d = {ADD.format('%a', '%a')}\nscf.yield %b, %d : !v, !v }}",
        2 * Y,
    ),
    "for that rotates": (
        f"%r, %o = {LOOP} iter_args(%a = %x, %b = %y) -> (!v, !v) {{ scf.yield %b, %a : !v, !v }}",
        Y,
    ),
    "for that scatters": (
        f"%r = {LOOP} iter_args(%a = %x) -> !v {{\n%b = scf.if %yes -> !v {{\n"
        "%c = tensor.insert %t into %a[%i] : !v\nscf.yield %c : !v } else { scf.yield %a : !v }\nscf.yield %b : !v }",
        [-1, -1, -1, *X[3:]],
    ),
    "while": (
        "%end, %r = scf.while (%i = %c0, %a = %y) : (index, !v) -> (index, !v) {\n"
        "%go = arith.cmpi slt, %i, %three : index\nscf.condition(%go) %i, %a : index, !v\n"
        f"}} do {{ ^bb0(%i: index, %a: !v):\n%d = {ADD.format('%a', '%a')}\n"
        "%j = arith.addi %i, %c1 : index\nscf.yield %j, %d : index, !v }",
        8 * Y,
    ),
    "affine.for": (
        f"%r = affine.for %i = 0 to 3 iter_args(%a = %x) -> !v {{\n"
        f"%d = {ADD.format('%a', '%a')}\naffine.yield %d : !v }}",
        8 * X,
    ),
    "atomics on a clone": (
        "%k = bufferization.to_buffer %y : !v to memref<6xf32>\n"
        "%m = bufferization.clone %k : memref<6xf32> to memref<6xf32>\n"
        "%a = memref.atomic_rmw mulf %s, %m[%three] : (f32, memref<6xf32>) -> f32\n"
        "%b = memref.generic_atomic_rmw %m[%c0] : memref<6xf32> { ^bb0(%c: f32):\n"
        "%d = arith.addf %c, %a : f32\nmemref.atomic_yield %d : f32 }\n"
        "%r = bufferization.to_tensor %m restrict : memref<6xf32> to !v",
        [-4, 1, -4, -3, 5, -9],
    ),
    "forall": (
        "%r = scf.forall (%i) = (0) to (6) step (3) shared_outs(%o = %x) -> !v {\n%f = tensor.empty() : !h\n"
        "%a = linalg.negf ins(%h : !h) outs(%f : !h) -> !h\n"
        "scf.forall.in_parallel { tensor.parallel_insert_slice %a into %o[%i] [3] [1] : !h into !v } }",
        np.tile(X[:3], 2),
    ),
    "parallel": (
        "%m = memref.alloca() : memref<6xf32>\nscf.parallel (%i) = (%c0) to (%c6) step (%c1) {\n"
        "%k = memref.alloca() : memref<f32>\n%v = tensor.extract %y[%i] : !v\nmemref.store %v, %k[] : memref<f32>\n"
        "%w = memref.load %k[] : memref<f32>\nmemref.store %w, %m[%i] : memref<6xf32> }\n"
        "%r = bufferization.to_tensor %m : memref<6xf32> to !v",
        Y,
    ),
}
NEEDS_MALLOC = {
    "do-while": (
        "%r, %end = scf.while (%i = %c0, %a = %y) : (index, !v) -> (!v, index) {\n"
        f"%d = {ADD.format('%a', '%a')}\n%go = arith.cmpi slt, %i, %three : index\n"
        "scf.condition(%go) %d, %i : !v, index\n} do { ^bb0(%a: !v, %i: index):\n"
        "%j = arith.addi %i, %c1 : index\nscf.yield %j, %a : index, !v }",
        16 * Y,
    )
}


@pytest.mark.parametrize("name", CASES | NEEDS_MALLOC)
def test_it_compiles_and_is_right(name):
    body, want = (CASES | NEEDS_MALLOC)[name]
    program = program_of(body)
    for schedule in (None, random_plan(program, 1).schedule):
        np.testing.assert_array_equal(mlir_rl.compile(program, schedule)(X), [want, X], str(schedule))


@pytest.mark.parametrize("name", CASES)
def test_no_call_allocates(name):
    with fresh_context():
        kernel = str(apply_schedule(Plan.of(program_of(CASES[name][0])).state, {}, Target(host())).kernel)
    assert "memref.alloc(" not in kernel
    assert kernel.count("memref.alloca(") == (name == "parallel")


@pytest.mark.parametrize(("m", "k", "n"), [(3, 0, 2), (0, 4, 2), (3, 4, 0)])
def test_tensors_may_be_empty(m, k, n):
    build = Builder()
    a, b, c = build.argument(m, k), build.argument(k, n), build.argument(m, n)
    product = build.named("matmul", [build.map([a], "arith.negf %a"), b], c)
    kernel = mlir_rl.compile(Program.from_text(build.text(product, a)))
    arrays = [np.ones(each.shape, np.float32) for each in (a, b, c)]
    for _ in range(2):
        got, same = kernel(*arrays)
        np.testing.assert_array_equal(got, arrays[2] - arrays[0] @ arrays[1])
        assert same.shape == (m, k)


def test_a_long_program_is_right_in_parts():
    """It has a tensor with many readers, a long run of updates in place, and a scalar that all parts need."""
    build, x = Builder("f64"), np.arange(3.0)
    argument = build.argument(3)
    shared, total = build.map([argument], "arith.negf %a"), build.filled((3,), 1)
    at = build.define((), "arith.constant 2 : index").name
    scalar = build.define((), f"tensor.extract {argument.name}[{at}] : {argument.type}")
    want = np.ones(3)
    for step in range(70):
        body = [f"arith.mulf %a, {scalar.name}", "arith.subf %t0, %out" if step % 3 else "arith.addf %b, %out"]
        total = build.generic("a,a->a", [shared, argument], total, body)
        want = -2 * x - want if step % 3 else x + want
    got = mlir_rl.compile(Program.from_text(build.text(total, build.map([shared], "arith.negf %a"))))(x)
    np.testing.assert_array_equal(got, [want, x])


def test_equal_parts_pass_scalars_on():
    build = Builder()
    value, first = build.argument(2), build.define((), "arith.constant 0 : index").name
    scalar = build.constant(1)
    for _ in range(80):
        value = build.map([value], f"arith.addf %a, {scalar}", "math.absf %t0")
        scalar = build.define((), f"tensor.extract {value.name}[{first}] : {value.type}").name
    got = mlir_rl.compile(Program.from_text(build.text(value)))(np.ones(2, np.float32))
    np.testing.assert_array_equal(got, [2.0**80] * 2)


@pytest.mark.parametrize("shape", [(4, 6), (4, 3), (8, 6), (4, 12)])
def test_a_small_transpose_feeds_a_matmul(shape):
    build, x = Builder(), np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    a = build.argument(*shape)
    transposed = build.generic("ab->ba", [a], build.empty(shape[::-1]), [])
    text = build.text(build.named("matmul", [a, transposed], build.filled((len(x), len(x)))))
    np.testing.assert_array_equal(mlir_rl.compile(Program.from_text(text))(x), x @ x.T)
