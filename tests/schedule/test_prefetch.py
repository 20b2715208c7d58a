import pytest

import mlir_rl
from mlir_rl import MlirRLError, Schedule
from mlir_rl.benchmarks import operators
from mlir_rl.compiler.op_counts import op_count_diff
from mlir_rl.machine import Machine, Target
from mlir_rl.schedule.render import render_all
from mlir_rl.schedule.schedule import Plan
from tests.support import arguments_for, assert_close

MATMUL = operators.matmul(24, 20, 48).program


def plan_of(text):
    return Plan.of(MATMUL, Schedule.parse(f"operation_1: {text}"))


@pytest.mark.parametrize(
    "text",
    [
        "prefetch(0, 64)",
        "prefetch(1, 8) vectorize(d1=32, d0=5)",
        "tile(d2=8) pack(1) prefetch(1, 4) prefetch(0, 1) vectorize(d1=16, d0=6)",
        "prefetch(0, 2) vectorize(d2=8)",
    ],
)
def test_it_changes_no_result(text):
    a, b = arguments_for(MATMUL)
    assert_close(mlir_rl.compile(MATMUL, plan_of(text).schedule)(a, b), a @ b)


@pytest.mark.parametrize("vector_bytes", [32, 64])
def test_each_cache_line_of_the_tile_is_asked_for_once(vector_bytes):
    plan = plan_of("prefetch(1, 8) vectorize(d1=48, d0=4)")
    target = Target(Machine("other", vector_bytes, 16, (1 << 15, 1 << 20, 1 << 24)))
    assert [count for name, count, _ in op_count_diff(plan, target) if "prefetch" in name] == [3]
    assert "8 ahead in d2" in render_all(plan.state)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("prefetch(2, 1)", "the inputs are"), ("prefetch(0, 65)", "at most 64"), ("prefetch(0, 1) " * 2, "already")],
)
def test_refusals(text, cause):
    with pytest.raises(MlirRLError, match=cause):
        plan_of(text)
