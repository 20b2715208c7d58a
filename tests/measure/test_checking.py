"""The check pays no wrong kernel, and refuses no right one."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlir_rl
from benchmarks.lossy_programs import NAMES, after_matmul, lossy_program
from benchmarks.miscompiles import inject
from mlir_rl import Program, Schedule
from mlir_rl.benchmarks import operators
from mlir_rl.ir.builder import Builder
from mlir_rl.limits import Limits
from mlir_rl.machine import host
from mlir_rl.measure.checking import mismatch
from mlir_rl.measure.inputs import Draw, Reference, draw_inputs, find_reference
from mlir_rl.measure.job import Job
from mlir_rl.measure.meter import Meter
from mlir_rl.measure.references import ReferenceStore
from mlir_rl.measure.trial import Trials
from mlir_rl.reference.interval import Interval
from mlir_rl.runtime.buffers import Recipe
from mlir_rl.schedule.schedule import Plan

MATMUL = operators.matmul(24, 20, 48).program


def verdict(tmp_path, program, schedule=None, compiled_instead=None):
    trials = Trials(ReferenceStore(tmp_path), Limits.in_force())
    if compiled_instead:
        compile_ = trials._compile
        trials._compile = lambda plan, threads: compile_(Plan.of(compiled_instead), threads)
    return trials.measure(Job(program.code, program.name, program.hash, host(), schedule))


@given(st.integers(0, 69_999), st.sampled_from([np.nan, np.inf, 1.01, -1.0]))
def test_one_wrong_element_is_found(position, wrong):
    right = Interval(np.ones(70_000, np.float32), np.full(70_000, 1e-4, np.float32))
    got = right.value + np.float32(1e-6)
    assert mismatch([got], [right]) is None
    got[position] = wrong
    assert f"[{position}]" in mismatch([got], [right])


@pytest.mark.parametrize(("special", "wrong"), [(-np.inf, 1.0), (-np.inf, np.inf), (-np.inf, np.nan), (np.nan, 1.0)])
def test_an_infinity_or_nan_is_matched_by_itself_alone(special, wrong):
    right = Interval(np.array([special, 1], np.float32), np.array([0, 1e-4]))
    assert mismatch([right.value.copy()], [right]) is None
    assert mismatch([np.array([wrong, 1], np.float32)], [right])


@pytest.mark.parametrize("name", NAMES)
def test_a_kernel_that_skips_the_matmul_is_caught_and_the_right_one_passes(tmp_path, name):
    program = lossy_program(name)
    idle = Program.from_text(program.code.replace("ins(%2 :", "ins(%1 :"))
    assert idle.hash != program.hash
    assert verdict(tmp_path, program, compiled_instead=idle).status == "wrong_result"
    right = verdict(tmp_path, program, "operation_2: fuse(operation_1) tile(d1=32) vectorize(d1=32, d0=4)")
    assert (right.status, right.detail) == ("ok", "")


@pytest.mark.slow
def test_injected_miscompiles_are_caught():
    programs = [*map(lossy_program, NAMES), operators.softmax(2, 9, 33).program, operators.layer_norm(2, 9, 33).program]
    outcomes = [each.outcome for each in inject(programs, 4)]
    assert (outcomes.count("missed"), outcomes.count("caught") > 50) == (0, True)


@pytest.mark.parametrize(
    ("program", "schedule"),
    [
        (mlir_rl.from_einsum("i->", {"i": 8192}, "f16"), "operation_1: vectorize(d0=64)"),
        (mlir_rl.from_einsum("i->", {"i": 1 << 21}), "operation_1: split(d0=4096) vectorize(d0=8)"),
        (lossy_program("quantized_result", 384, 384, 384), "operation_1: vectorize(d2=32, d0=4)"),
        (lossy_program("saturated_reciprocal", 128, 128, 128), "operation_1: tile(d2=32) vectorize(d2=16)"),
    ],
    ids=["half-sum", "long-sum", "quantized", "reciprocal"],
)
def test_rounding_raises_no_false_alarm(tmp_path, program, schedule):
    assert [verdict(tmp_path, program, each).status for each in (None, schedule)] == ["ok", "ok"]


def test_a_softmax_that_could_overflow_is_caught(tmp_path):
    program = operators.softmax(2, 9, 33).program
    unguarded = Program.from_text(program.code.replace("arith.maxnumf", "arith.minnumf"))
    assert unguarded.hash != program.hash
    assert verdict(tmp_path, program).status == "ok"
    found = verdict(tmp_path, program, compiled_instead=unguarded)
    assert (found.status, "on large inputs" in found.detail) == ("wrong_result", True)


def test_the_root_is_checked_like_any_schedule(tmp_path):
    wrong = Program.from_text(MATMUL.code.replace("0.000000e+00", "1.0e-03"))
    found = verdict(tmp_path, MATMUL, compiled_instead=wrong)
    assert found.status == "wrong_result"
    assert "the reference gives" in found.detail


def test_an_op_that_no_inputs_can_show_is_named():
    program = after_matmul("f32", "arith.constant 0.0; arith.mulf %x, %0", (8, 8, 8), "blind")
    with Meter() as meter:
        found = meter.submit(Plan.of(program, Schedule.parse("operation_1: vectorize(d1=8)"))).result()
    assert found.status == "ok"
    assert "blind: no inputs were found on which a fault in operation_1 would" in found.detail


def test_an_op_that_the_reference_lacks_is_named(tmp_path):
    program = after_matmul("f32", "llvm.fmul %x, %x", (8, 8, 8))
    found = verdict(tmp_path, program, "operation_1: vectorize(d2=8)")
    assert found.status == "ok"
    assert "cannot interpret llvm.fmul, so results are compared with the root's alone" in found.detail
    assert verdict(tmp_path, program, compiled_instead=after_matmul("f32", "math.absf %x", (8, 8, 8))).status != "ok"


def test_a_fault_in_a_memref_program_shows():
    build = Builder("f32", "memref")
    a, b, product, result = (build.argument(16, 16) for _ in range(4))
    build.product("ik,kj->ij", [a, b], build.fill(product))
    body = [f"arith.subf %a, {build.constant(1000)}", f"arith.maximumf %t0, {build.constant(0)}"]
    build.generic("ij->ij", [product], result, body)
    build.fill(product)
    reference = find_reference(Program.from_text(build.text()))
    assert reference.caveat == ""
    assert np.mean(reference.results[1].value > 0) > 0.1


LOOKUP = """
func.func @main(%ids: tensor<300xi64>, %table: tensor<50xf32>) -> tensor<300xf32> {
  %blank = tensor.empty() : tensor<300xf32>
  %rows = linalg.map ins(%ids : tensor<300xi64>) outs(%blank : tensor<300xf32>) (%id: i64, %unused: f32) {
    %at = arith.index_cast %id : i64 to index
    %row = tensor.extract %table[%at] : tensor<50xf32>
    linalg.yield %row : f32
  }
  return %rows : tensor<300xf32>
}"""


def test_indices_are_drawn_from_the_whole_table():
    program = Program.from_text(LOOKUP)
    ids, table = draw_inputs(program, (reference := find_reference(program)).draw)
    assert (ids.min(), ids.max()) == (0, 49)
    assert np.array_equal(reference.results[0].value, table[ids])


def test_the_store_is_bounded(tmp_path):
    store, programs = ReferenceStore(tmp_path, 30_000), [operators.add(1000 + n).program for n in range(9)]
    for number, program in enumerate(programs):
        store.save(program, Reference(Draw(Recipe(True)), [Interval(np.full(1000 + number, number, np.float32))]))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 31_000
    assert store.load(programs[8]).results[0].value[0] == 8


def test_a_stored_reference_with_any_bit_flipped_is_whole_or_missing(tmp_path):
    store, program = ReferenceStore(tmp_path), operators.matmul(2, 3, 2).program
    store.save(program, reference := replace(find_reference(program), caveat="why"))
    (path,) = tmp_path.iterdir()
    sound, (right,) = path.read_bytes(), reference.results
    assert store.load(program)
    for position in range(len(sound)):
        path.write_bytes(sound[:position] + bytes([sound[position] ^ 1 << position % 8]) + sound[position + 1 :])
        if loaded := store.load(program):
            assert (loaded.draw, loaded.caveat) == (reference.draw, "why")
            assert all(map(np.array_equal, loaded.results[0][:2], right[:2]))
