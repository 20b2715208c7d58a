import pytest
import torch

import mlir_rl
from mlir_rl import Schedule
from mlir_rl.benchmarks import operators
from mlir_rl.compiler.op_counts import op_count_diff
from mlir_rl.compiler.pipeline import whole_module
from mlir_rl.ir.bindings import fresh_context
from mlir_rl.machine import Machine, Target
from mlir_rl.schedule.schedule import Plan

TARGET = Target(Machine("other", 64, 32, (32 << 10, 1 << 20, 32 << 20)))
SUM = "operation_1: fuse(operation_0)"


def prefetches(benchmark, schedule):
    plan = Plan.of(benchmark.program, Schedule.parse(schedule))
    return sum(count for name, count, _ in op_count_diff(plan, TARGET) if "prefetch" in name)


@pytest.mark.parametrize(
    ("rows", "columns", "steps", "lines"),
    [
        (1000, 512, "vectorize(d1=32, d0=2)", 4),
        (1000, 512, "tile(d0=40) vectorize(d1=32, d0=4)", 8),
        (1000, 512, "vectorize(d1=32)", 0),
        (400, 512, "vectorize(d1=32, d0=2)", 0),
        (8000, 64, "vectorize(d1=32, d0=2)", 0),
        (100, 8192, "vectorize(d1=32, d0=2)", 0),
        (1000, 512, "tile(d1=128) vectorize(d1=32, d0=2)", 0),
    ],
)
def test_each_line_of_a_few_whole_rows_of_a_large_input_is_asked_for_once(rows, columns, steps, lines):
    assert prefetches(operators.row_sum(rows, columns), f"{SUM} {steps}") == lines


def test_a_schedule_s_own_prefetch_takes_its_place():
    assert prefetches(operators.row_sum(1000, 512), f"{SUM} prefetch(0, 4) vectorize(d1=32, d0=2)") == 4


def test_an_output_is_fetched_too():
    assert prefetches(operators.add(1000, 512), "operation_0: vectorize(d1=32, d0=2)") == 3 * 4


def test_an_input_that_is_read_many_times_is_left_alone():
    schedule = "operation_1: fuse(operation_0) vectorize(d2=32, d0=2)"
    assert prefetches(operators.matmul(1000, 512, 24), schedule) == 0


@pytest.mark.parametrize("steps", ["vectorize(d1=32, d0=2)", "tile(d0=96) vectorize(d1=48, d0=3)"])
def test_it_changes_no_result(steps):
    torch.manual_seed(0)
    a, b = torch.randint(-9, 9, (2, 1501, 777)).float()
    assert torch.equal(mlir_rl.compile(operators.row_sum(1501, 777).program, f"{SUM} {steps}")(a), a.sum(1))
    assert torch.equal(mlir_rl.compile(operators.add(1501, 777).program, f"operation_0: {steps}")(a, b), a + b)


def is_hinted(function, count):
    program = mlir_rl.from_torch(function, (torch.ones(count, 100),))
    state = Plan.of(program, Schedule.parse("operation_0: flatten")).state
    with fresh_context():
        return "width = 8" in str(whole_module(state, TARGET))


def test_only_a_large_flat_loop_of_cheap_arithmetic_takes_a_line_a_step():
    assert is_hinted(torch.relu, 3000)
    assert not is_hinted(torch.relu, 2000)
    assert not is_hinted(torch.exp, 3000)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8])
def test_a_line_a_step_changes_no_result(dtype, capfd):
    torch.manual_seed(0)
    a, b = torch.randint(0, 99, (2, 1501, 3001)).to(dtype)
    assert torch.equal(mlir_rl.compile(mlir_rl.from_torch(torch.add, (a, b)), "operation_0: flatten")(a, b), a + b)
    assert not capfd.readouterr().err
