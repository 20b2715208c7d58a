import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlir_rl
from mlir_rl import MlirRLError, Program, Schedule
from mlir_rl.benchmarks import operators
from mlir_rl.schedule.schedule import Plan
from tests.support import FORMATS, HAZARDS, arguments_for, assert_close, hazard, random_plan

MATMUL = Program.from_text(operators.matmul(24, 20, 48).source, name="mine.mlir")


def canonical(text):
    return str(Plan.of(MATMUL, Schedule.parse(text)).schedule)


@pytest.mark.parametrize("name", HAZARDS)
def test_the_text_of_a_random_schedule_replays(name):
    program = hazard(name)
    for seed in range(40):
        schedule = random_plan(program, seed, threads=2).schedule
        assert Plan.of(program, Schedule.parse(str(schedule))).schedule == schedule


@pytest.mark.parametrize(
    "typed",
    [
        "v1; operation_1: tile(d0=8, d1=16)",
        "operation_1:tile( d1 = 16,d0=8 )",
        "\ufeffV1\r\nOPERATION_1: Tile(D0=8.0, D1=1.6e1);\r\n",
        "operation_1: interchange(d2, d0) interchange(d1, d0) interchange(d0, d1, d2) tile(d0=8, d1=16)",
        "operation_1: interchange(d0, d1) tile(d0=8, d1=16, d2=20) stop",
    ],
)
def test_equal_schedules_have_one_text(typed):
    assert canonical(typed) == "v1; operation_1: tile(d0=8, d1=16)"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("v2; operation_1: stop", "grammar v2"),
        ("tile(d0=4)", "name the op first"),
        ("operation_1: tilt(d0=4)", "character 14"),
        ("operation_1: tile(d0=0)", "at least 1"),
        ("operation_1: tile(d0=4, d0=8)", "named twice"),
        ("operation_1: tile(d7=4)", "mine.mlir.*no loop d7"),
        ("operation_9: stop", "mine.mlir.*no such op"),
        ("operation_1: parallelize(d2=4)", "race"),
        ("operation_1: tile(d0=8) tile(d0=3)", "does not divide"),
        ("operation_1: img2col", "no convolution"),
        ("operation_1: vectorize(d1=48, d0=24)", "the limit is 32"),
        ("operation_1: pack(2)", "the inputs are: 0 for"),
        ("operation_1: pack(1) pack(1)", "packed already"),
        ("operation_1: unroll(d0=2)", "d0 is parallel"),
        ("operation_1: unroll(d2=20)", "at most 16"),
        ("operation_1: split(d2=7)", "does not divide"),
        ("operation_1: tile(d0=8) split(d2=4)", "must come before"),
        ("operation_1: vectorize(d1=16) tile(d0=4)", "finished"),
    ],
)
def test_an_illegal_schedule_says_why(text, cause):
    with pytest.raises(MlirRLError, match=cause):
        canonical(text)


@pytest.mark.parametrize("text", ["tile(d1=2)", "interchange(d2, d1)", "vectorize(d2=8)", "split(d1=2)"])
def test_a_reduction_that_is_not_associative_keeps_its_order(text):
    with pytest.raises(MlirRLError, match="not associative"):
        Plan.of(hazard("decayed_sum"), Schedule.parse(f"operation_1: {text}"))


WORDS = [*"(),=:; 01", "operation_1", "operation_0", "d0", "d1", "d2", "16", "e9", *mlir_rl.schedule.actions.ACTIONS]


@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=2), max_size=14).map("".join))
def test_any_text_is_a_schedule_or_a_clear_error(text):
    try:
        once = canonical(f"operation_1: {text}")
    except MlirRLError as error:
        assert str(error).startswith(("schedule", "mine.mlir"))
    else:
        assert canonical(once) == once


@given(st.sampled_from(sorted(HAZARDS)), st.integers(0, 10**6), st.sampled_from([" ", "\t", "\r\n"]), st.booleans())
def test_any_schedule_reads_back_however_it_is_spaced(name, seed, space, shouted):
    plan = random_plan(hazard(name), seed, threads=2)
    text = re.sub("[(),=:;]", lambda mark: space + mark[0] + space, str(plan.schedule))
    assert Schedule.parse(text.upper() if shouted else text) == plan.schedule


@pytest.mark.parametrize("line", (FORMATS / "schedules-v1.txt").read_text().splitlines())
def test_stored_schedules_replay_unchanged(line):
    name, text = line.split(" ", 1)
    program = hazard(name)
    kernel, arguments = mlir_rl.compile(program, Schedule.parse(text), threads=2), arguments_for(program)
    assert str(kernel.schedule) == text
    assert_close(kernel(*arguments), HAZARDS[name](*arguments))
