from random import Random

import numpy as np
import pytest

import mlir_rl
from benchmarks.random_program_episodes import compare, play
from benchmarks.random_programs import random_program
from mlir_rl import Program, Schedule
from mlir_rl.ir.builder import Builder
from mlir_rl.schedule.cursor import Cursor
from mlir_rl.schedule.equivalence import equivalent
from mlir_rl.schedule.schedule import Plan
from tests.support import arguments_for, assert_close, menu, random_plan


def diamond():
    build = Builder()
    x = build.argument(32, 8)
    a = build.map([x], "arith.addf %a, %a")
    b = build.map([a, x], "arith.mulf %a, %b")
    return Program.from_text(build.text(build.map([a, b], "arith.addf %a, %b")))


def tangle(seed):
    """Elementwise ops and matmuls that read earlier ones at random."""
    build, random = Builder(), Random(seed)
    values = [build.argument(8, 8)]
    for _ in range(6):
        inputs = [values[-1], random.choice(values)]
        is_product = random.random() < 0.2
        start = random.choice(values)
        values.append(
            build.product("ik,kj->ij", inputs, start) if is_product else build.map(inputs, "arith.addf %a, %b")
        )
    return Program.from_text(build.text(values[-1]))


@pytest.mark.parametrize(
    "steps",
    [
        "fuse(operation_0) fuse(operation_1) fuse(operation_0) vectorize(d1=8)",
        "fuse(operation_0) fuse(operation_1) vectorize(d1=8); operation_0: vectorize(d1=8)",
        "fuse(operation_1) fuse(operation_0)",
        "tile(d0=4) interchange(d1, d0) fuse_tile(operation_1) interchange(d0, d1)",
    ],
)
def test_steps_keep_their_order_where_it_matters(steps):
    program, text = diamond(), f"v1; operation_2: {steps}"
    kernel, (x,) = mlir_rl.compile(program, text), arguments_for(program)
    assert str(kernel.schedule) == text
    assert_close(kernel(x), 2 * x + 2 * x * x)


def test_steps_are_sorted_where_their_order_does_not_matter():
    build = Builder()
    x = build.argument(8)
    inputs = [build.map([x], "arith.negf %a"), build.map([x], "math.exp %a")]
    program = Program.from_text(build.text(build.map(inputs, "arith.addf %a, %b")))
    plan = Plan.of(program, Schedule.parse("operation_2: fuse(operation_0) fuse(operation_1)"))
    assert str(plan.schedule) == "v1; operation_2: fuse(operation_1) fuse(operation_0)"


@pytest.mark.parametrize("seed", range(12))
def test_recorded_text_leads_to_the_nests_that_were_played(seed):
    program, random = tangle(seed), Random(seed)
    names = [action.name for action in menu(2).actions]
    for _ in range(15):
        cursor = Cursor(Plan.of(program), menu(2))
        while not cursor.done:
            options = cursor.choice.options
            deciding = cursor.choice.kind == "transformation"
            weights = [8 if deciding and names[option].startswith("fuse") else 1 for option in options]
            cursor.choose(random.choices(options, weights)[0])
        replayed = Plan.of(program, Schedule.parse(str(cursor.plan.schedule)))
        assert replayed.schedule == cursor.plan.schedule
        while not replayed.state.done:
            replayed = Plan(replayed.state.advanced())
        assert equivalent(replayed.state, cursor.plan.state)


def test_a_seed_gives_one_program():
    one, other = random_program(3), random_program(3)
    assert one.text == other.text != random_program(4).text
    assert all(map(np.array_equal, one.results, other.results))


@pytest.mark.parametrize("seed", range(12))
def test_random_schedules_of_random_programs_equal_numpy(seed):
    program, threads = random_program(seed), 1 + seed % 2
    schedule = random_plan(Program.from_text(program.text), seed, threads).schedule
    assert compare(program, str(schedule), threads) == ("ok", "")


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_episodes_on_random_programs_are_ok(threads):
    episodes = list(play(range(100 * threads, 100 * threads + 10), 2, threads))
    assert len(episodes) == 20
    assert [episode for episode in episodes if episode.outcome != "ok"] == []
