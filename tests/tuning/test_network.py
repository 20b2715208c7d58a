import numpy as np

import mlir_rl
from mlir_rl import Program
from mlir_rl.benchmarks import layers
from mlir_rl.benchmarks.sources import select
from mlir_rl.ir.builder import Builder
from mlir_rl.machine import host
from mlir_rl.schedule.schedule import Plan
from mlir_rl.search.driver import Search
from mlir_rl.search.structure import structured
from mlir_rl.tuning.blocks import assemble, cut
from tests.support import arguments_for, assert_close, random_plan, workers


def perceptron(depth):
    build = Builder()
    value = build.argument(32, 96)
    for _ in range(depth):
        value = layers.relu(build, layers.linear(build, value, 96))
    return Program.from_text(build.text(value))


def assert_is_perceptron(kernel):
    value, *parameters = arguments = arguments_for(kernel.program)
    for weights, bias in zip(parameters[::2], parameters[1::2], strict=True):
        value = np.maximum(value @ weights + bias, 0)
    assert_close(kernel(*arguments), value, kernel.schedule)


def test_equal_layers_are_one_block_and_its_schedule_fits_each():
    program = perceptron(5)
    (block,) = cut(structure := structured(program), host())
    assert [len(tags) for tags in block.places] == [1] * 5
    for seed in range(4):
        schedule = random_plan(block.program, seed).schedule
        whole = assemble(structure, {block: schedule}).schedule
        assert len(whole.steps) == len(structure.schedule.steps) + 5 * len(schedule.steps)
        assert_is_perceptron(mlir_rl.compile(program, whole))


def test_every_nest_of_a_model_is_in_one_block_with_the_same_loops_and_operands():
    for benchmark in select("models"):
        blocks, nests = cut(structure := structured(benchmark.program), host()), structure.state.nests
        assert sorted(tag for b in blocks for tags in b.places for tag in tags.values()) == sorted(nests)
        for block in blocks:
            for own, tag in block.places[0].items():
                cut_out, whole = Plan.of(block.program).state.nests[own].compute, nests[tag].compute
                assert cut_out.extents == whole.extents
                assert [each.strides for each in cut_out.reads] == [each.strides for each in whole.reads]


def test_ops_on_memrefs_are_blocks_of_their_own():
    build = Builder("f64", "memref")
    value, matrix = build.argument(8, 8), build.argument(8, 8)
    for _ in range(3):
        value = build.product("ij,jk->ik", [value, matrix], build.fill(build.argument(8, 8)))
    program = Program.from_text(build.text())
    blocks = cut(structure := structured(program), host())
    assert [len(block.places) for block in blocks] == [3, 3]
    plan = assemble(structure, {block: random_plan(block.program, 1).schedule for block in blocks})
    value, matrix, *_ = arguments = arguments_for(program)
    assert_close(mlir_rl.compile(program, plan.schedule)(*arguments)[-1], value @ matrix @ matrix @ matrix)


def test_a_block_tuned_for_one_model_serves_another():
    first = mlir_rl.optimize(perceptron(3), 60, measurements=3)
    second = mlir_rl.optimize(perceptron(4), 0)
    assert (first.measurements, second.measurements) == (3, 0)
    assert len(second.schedule.steps) * 3 == len(first.schedule.steps) * 4 > 0
    assert_is_perceptron(second.kernel)


def test_ctrl_c_gives_the_blocks_so_far_checked_together(monkeypatch):
    record = Search.record

    def interrupt_the_third(self, *arguments):
        record(self, *arguments)
        if self.count == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Search, "record", interrupt_the_third)
    result = mlir_rl.optimize(perceptron(3), 600, method="greedy")
    assert (result.interrupted, result.measurements) == (True, 3)
    assert_is_perceptron(result.kernel)
    assert not workers()
