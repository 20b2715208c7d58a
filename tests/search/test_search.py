from functools import reduce

import pytest

import mlir_rl
from mlir_rl import Program, Schedule
from mlir_rl.benchmarks import operators
from mlir_rl.env.simulator import MACHINES
from mlir_rl.machine import Target, host
from mlir_rl.measure.job import Measurement
from mlir_rl.measure.meter import Meter
from mlir_rl.schedule.schedule import Plan
from mlir_rl.search.driver import Budget, Search
from mlir_rl.search.methods import METHODS
from mlir_rl.search.sketches import sketches
from mlir_rl.search.space import Space
from mlir_rl.search.sweep import with_other_register_tiles
from mlir_rl.search.tilings import finishing_touches, loops_around, register_tiles
from tests.support import HAZARDS, FakeMeasurer, arguments_for, assert_close, hazard, menu

MATMUL = operators.matmul(96, 200, 160).program


class Counting(FakeMeasurer):
    """Longer schedules are faster, and packing miscompiles."""

    def measure(self, job):
        text = job.schedule or ""
        return Measurement("wrong_result") if "pack" in text else Measurement("ok", 10_000 - len(text))


def searched(program, method, budget):
    with Meter(make_measurer=Counting) as meter:
        search = Search(Space(program, menu(), seed=0, machine=host()), meter, budget, lambda: None)
        search.run(METHODS[method])
    return search


@pytest.mark.parametrize("method", METHODS)
def test_a_method_spends_its_measurements_and_keeps_the_fastest_that_is_right(method):
    search = searched(MATMUL, method, Budget(seconds=8, measurements=21))
    assert search.count == 21
    assert search.best.time_ns == min(10_000 - len(str(each)) for each in search.tried if "pack" not in str(each))


@pytest.mark.parametrize("method", METHODS)
def test_a_search_ends_when_a_program_has_no_more_schedules(method):
    assert searched(operators.add(1).program, method, Budget(seconds=2, measurements=50)).count == 0


@pytest.mark.parametrize("name", HAZARDS)
def test_changed_schedules_are_legal_and_finished(name):
    program = hazard(name)
    space = Space(program, menu(threads=2), seed=1, machine=host())
    plan = space.fused()
    for step in range(60):
        plan = space.mutated(plan) if step % 4 else space.crossed(plan, space.uniform())
        assert plan.state.done
        assert Plan.of(program, Schedule.parse(str(plan.schedule))).schedule == plan.schedule
        assert space.estimate(plan) > 0
        for other in with_other_register_tiles(space, plan)[:2] if step % 10 == 0 else ():
            assert other.state.done
            assert Plan.of(program, Schedule.parse(str(other.schedule))).schedule == other.schedule


def test_the_estimate_prefers_register_tiles_to_single_vectors_to_the_root():
    space = Space(Program.from_text(MATMUL.code), menu(), seed=0, machine=host())
    texts = ["operation_1: vectorize(d1=16, d0=6)", "operation_1: vectorize(d1=4)", ""]
    estimates = [space.estimate(Plan.of(MATMUL, Schedule.parse(text))) for text in texts]
    assert estimates == sorted(set(estimates))


def test_a_deep_matmul_is_sketched_with_reduction_tiles_prefetches_and_unrolling_that_are_right():
    program, target = operators.matmul(13, 1030, 70).program, Target(MACHINES["skylake-sp"])
    root, (a, b) = Plan.of(program), arguments_for(program)
    tile = list(register_tiles(root.state, target))[-1]
    options = [(*around, *tile) for around in loops_around(root.state, tile, target)]
    options += [(*options[0][:-1], touch, tile[-1]) for touch in finishing_touches(root.state, options[0])]
    for wanted in ("tile(d2=", "prefetch(1, 8)", "unroll(d2=4)"):
        steps = next(steps for steps in options if any(wanted in str(step) for step in steps))
        assert_close(mlir_rl.compile(program, reduce(Plan.then, steps, root).schedule)(a, b), a @ b)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("benchmark", [operators.matmul(1, 403, 701), operators.batch_matmul(3, 5, 301, 250)])
def test_a_few_rows_times_a_large_matrix_are_sketched_to_stream_it(benchmark, threads):
    program, (a, b) = benchmark.program, arguments_for(benchmark.program)
    plan = sketches(Space(program, menu(threads=threads), seed=0, machine=MACHINES["zen3"]))[-1]
    assert plan.state.nests["operation_1"].tile[-1] == 8
    assert plan.state.parallel == (threads > 1)
    assert_close(mlir_rl.compile(program, plan.schedule, threads)(a, b), a @ b)


def test_other_register_tiles_keep_the_loops_and_round_the_cache_tiles():
    space, (a, b) = Space(MATMUL, menu(), seed=0, machine=MACHINES["zen3"]), arguments_for(MATMUL)
    text = "operation_1: fuse(operation_0) tile(d1={}) pack(1) unroll(d2=2) vectorize(d1={}, d0={})"
    found = with_other_register_tiles(space, Plan.of(MATMUL, Schedule.parse(text.format(64, 32, 3))))
    (plan,) = [each for each in found if each.state.nests["operation_1"].registers[1] == 24]
    assert plan.schedule in [Schedule.parse(text.format(72, 24, rows)) for rows in (2, 3, 4)]
    assert_close(mlir_rl.compile(MATMUL, plan.schedule)(a, b), a @ b)


def test_other_register_tiles_of_a_window_run_along_each_side_of_the_image():
    program = operators.depthwise_conv("nhwc", 1, 32, 20, 3, 1).program
    space = Space(program, menu(), seed=0, machine=MACHINES["zen3"])
    plan = Plan.of(program, Schedule.parse("operation_1: unroll(d5=3) vectorize(d3=8, d1=2, d2=3)"))
    tiles = [each.state.nests["operation_1"].registers for each in with_other_register_tiles(space, plan)]
    assert {(rows > 1, columns > 1) for _, rows, columns, *_ in tiles} >= {(True, False), (False, True)}
    assert with_other_register_tiles(space, space.root) == []
