from random import Random

import pytest

import mlir_rl
from benchmarks.random_programs import random_program
from mlir_rl import MlirRLError, Program, Schedule
from mlir_rl.benchmarks import operators
from mlir_rl.benchmarks.sources import select
from mlir_rl.machine import host
from mlir_rl.schedule.cursor import Cursor
from mlir_rl.schedule.schedule import Plan, scan
from mlir_rl.schedule.tree import For, Microkernel, Producer, loop_trees
from mlir_rl.search.space import Space
from mlir_rl.tuning.single import first_guess
from tests.support import HAZARDS, arguments_for, assert_close, hazard, menu

MATMUL = operators.matmul(200, 300, 500).program


def written(program, text, threads=1):
    cursor = Cursor(Plan.of(program), menu(threads))
    for tag, transformation in scan(text):
        cursor = cursor.applied(tag, transformation)
    return cursor


def behaviour(tree):
    """Without loops of one trip, and the order in which the register tile is unrolled."""
    nodes = [node for node in tree.nodes if not isinstance(node, For) or node.trips > 1]
    loops = [node for node in nodes if isinstance(node, For)]
    others = [
        (type(node), sum(each in loops for each in nodes[:n])) for n, node in enumerate(nodes) if node not in loops
    ]
    assert {kind for kind, _ in others} >= {Microkernel}
    producers = [node.tree.tag for node in nodes if isinstance(node, Producer)]
    return loops, sorted(others, key=str), producers, tree.kernel[:2], set(tree.copies.values())


def programs():
    yield from (hazard(name) for name in HAZARDS)
    yield from (each.program for each in select("blocks", "validation")[::2])
    yield from (Program.from_text(random_program(seed).text) for seed in range(10))


def test_the_layers_of_a_blas_kernel_are_chosen_from_the_inside_out():
    steps = (
        "vectorize(d1=16, d0=6) interchange(d1, d0) tile(d0=48, d1=256, d2=128) pack(0) tile(d1=256, d2=128) pack(1)"
    )
    cursor = written(MATMUL, f"fuse(operation_0) {steps} stop")
    assert cursor.done
    assert str(cursor.plan.schedule) == (
        "v1; operation_1: fuse(operation_0) tile(d1=256, d2=128) pack(1) tile(d0=48) interchange(d1, d0, d2) pack(0) "
        "vectorize(d1=16, d0=6)"
    )
    a, b = arguments_for(MATMUL)
    assert_close(mlir_rl.compile(MATMUL, cursor.plan.schedule)(a, b), a @ b)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tile(d0=8) vectorize(d1=8)", "the register tile must come before"),
        ("vectorize(d1=8) fuse(operation_0)", "before the register tile"),
        ("vectorize(d1=8) vectorize(d0=8)", "already"),
        ("vectorize(d1=8, d0=6) tile(d0=64)", "the sizes of d0 on offer are 6, 12, 18"),
        ("vectorize(d1=13)", "the sizes of d1 on offer are 2, 3"),
        ("vectorize(d1=8) interchange(d2, d0)", "nearest that is on offer is interchange.d1, d0, d2"),
        ("tile(d0=8) tile(d0=8)", "on offer"),
        ("tile(d0=200)", "changes nothing"),
        ("parallelize(d0=8)", "not on offer"),
        ("tile(d7=2)", "no loop d7"),
        ("fuse(operation_7)", "operands on offer"),
    ],
)
def test_text_is_held_to_the_rules_of_the_mask(text, cause):
    with pytest.raises(MlirRLError, match=cause):
        written(MATMUL, text)


@pytest.mark.parametrize("threads", [1, 2])
def test_every_masked_episode_replays_from_its_text_its_steps_and_its_nests(threads):
    for number, program in enumerate(programs()):
        for seed in range(6):
            random, cursor = Random(100 * number + seed), Cursor(Plan.of(program), menu(threads))
            by_text = cursor.copy()
            while not cursor.done:
                if step := cursor.choose(random.choice(cursor.choice.options)):
                    by_text = by_text.applied(None, step)
            schedule, trees = cursor.plan.schedule, loop_trees(cursor.plan.state)
            replayed = Plan.of(program, Schedule.parse(str(schedule)))
            assert by_text.plan.schedule == replayed.schedule == schedule

            retraced = Cursor(Plan.of(program), menu(threads))
            list(retraced.retrace(replayed))
            again = loop_trees(retraced.plan.state)
            assert {tag: behaviour(again[tag]) for tag in again} == {tag: behaviour(trees[tag]) for tag in trees}


def test_a_schedule_with_sizes_that_are_not_on_offer_is_approached():
    goal = Plan.of(MATMUL, Schedule.parse("operation_1: fuse(operation_0) tile(d2=131) pack(1) vectorize(d1=16, d0=6)"))
    with pytest.raises(MlirRLError, match="on offer"):
        list(Cursor(Plan.of(MATMUL), menu()).retrace(goal))
    nearest = Cursor(Plan.of(MATMUL), menu()).approach(goal)
    assert str(nearest.schedule) == str(goal.schedule).replace("131", "128")


def test_what_search_finds_is_approached_by_a_schedule_that_an_episode_can_end_in():
    reached = 0
    for number, program in enumerate(programs()):
        space = Space(program, menu(1 + number % 2), number, host())
        for nearest in (*space.reachable(space.mutated(space.fused())), *space.reachable(first_guess(space))):
            list(Cursor(space.root, space.menu).retrace(nearest))
            reached += 1
    assert reached > 1.8 * (number + 1)
