import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from mlir_rl import Program, Schedule
from mlir_rl.benchmarks import operators
from mlir_rl.ir.builder import Builder
from mlir_rl.limits import Limits
from mlir_rl.measure.meter import Meter
from mlir_rl.measure.pool import LocalPool
from mlir_rl.schedule.schedule import Plan
from tests.support import hazard, workers

PROGRAM = Program.from_text(operators.matmul(24, 20, 48).source, name="mine")
PLAN = Plan.of(PROGRAM, Schedule.parse("operation_1: fuse(operation_0) vectorize(d1=16, d0=4)"))


def faulty(fault):
    return partial(LocalPool, command=(sys.executable, str(Path(__file__).with_name("faulty_worker.py")), fault))


def test_a_measurement_is_made_once_and_shared():
    with Meter() as meter:
        first = meter.submit(PLAN).result()
    with Meter() as meter:
        again = meter.submit(PLAN).result()
        assert not workers()
        assert not meter.submit(PLAN, afresh=True).result().cached
    assert (first.status, first.cached, again.cached, again.time_ns) == ("ok", False, True, first.time_ns)


def test_without_a_cache_nothing_is_kept(cache_dir):
    with Meter(cache=False) as meter:
        assert [meter.submit(PLAN).result().cached for _ in range(2)] == [False, False]
    assert not cache_dir.exists()


@pytest.mark.parametrize(
    ("fault", "status"),
    [("wrong_op", "wrong_result"), ("unwritten", "wrong_result"), ("crash", "crash"), ("hang", "timeout")],
)
def test_an_injected_fault_is_caught_and_the_next_job_runs(fault, status):
    limits = Limits(compile_seconds=1 if fault == "hang" else 60)
    with Meter(workers=1, limits=limits, make_measurer=faulty(fault)) as meter:
        measurement = meter.submit(PLAN).result()
        assert (measurement.status, measurement.time_ns) == (status, None)
        assert "mine" in measurement.detail
        assert meter.root(hazard("reverse")).result().status == "ok"


def test_a_crash_is_not_kept_as_final():
    with Meter(make_measurer=faulty("crash")) as meter:
        assert meter.submit(PLAN).result().status == "crash"
    with Meter() as meter:
        assert meter.submit(PLAN).result().status == "ok"


@pytest.mark.parametrize(("kills", "status"), [(1, "ok"), (2, "crash")])
def test_a_worker_killed_in_mid_measurement_costs_no_result_the_first_time(tmp_path, kills, status):
    paused = tmp_path / "paused"
    with Meter(workers=1, make_measurer=faulty(f"pause:{paused}")) as meter:
        future = meter.submit(PLAN)
        for kills_left in reversed(range(kills)):
            while not paused.is_symlink():
                time.sleep(0.01)
            pid = int(os.readlink(paused))
            if kills_left:
                paused.unlink()
            os.kill(pid, signal.SIGKILL)
        assert future.result().status == status
        assert len(meter.fastest(PROGRAM, 1, 9)) == 1 + (status == "ok")


def test_a_worker_that_died_idle_costs_nothing_and_none_outlives_the_meter():
    with Meter(workers=1) as meter:
        meter.root(PROGRAM).result()
        (worker,) = workers()
        worker.kill()
        assert meter.submit(PLAN).result().status == "ok"
    assert not workers()


@pytest.mark.parametrize("jobs", [0, 1])
def test_warming_up_starts_the_worker_that_takes_the_first_job(jobs):
    with Meter(workers=2) as meter:
        meter.warm_up(1)
        (early,) = workers()
        assert [meter.root(PROGRAM).result().status for _ in range(jobs)] == ["ok"] * jobs
        assert workers() == [early]
    assert not workers()


def test_buffers_past_the_memory_limit_are_never_allocated():
    with Meter() as meter:
        measurement = meter.root(Program.from_text(operators.add(1 << 20, 1 << 20).source, name="huge")).result()
    assert measurement.status == "out_of_memory"
    assert "huge" in measurement.detail


@pytest.mark.parametrize(
    ("body", "status"),
    [(["math.log %a"], "ok"), (["arith.subf %a, %a", "arith.divf %t0, %t0"], "wrong_result")],
    ids=["needs-positive-inputs", "always-nan"],
)
def test_a_check_is_never_against_nan(body, status):
    build = Builder()
    program = Program.from_text(build.text(build.map([build.argument(64)], *body)))
    with Meter() as meter:
        assert meter.submit(Plan.of(program, Schedule.parse("operation_0: vectorize(d0=16)"))).result().status == status


def test_a_reordered_long_sum_is_no_false_alarm():
    with Meter() as meter:
        plan = Plan.of(hazard("long_sum"), Schedule.parse("operation_1: vectorize(d1=64)"))
        assert meter.submit(plan).result().status == "ok"


def test_a_race_checks_times_and_keeps_each_entrant(tmp_path):
    program = operators.matmul(24, 32, 16).program
    steps = ("fuse(operation_0) vectorize(d1=8, d0=4)", "parallelize(d0=12) vectorize(d1=8)", "tile(d2=8)")
    plans = [Plan.of(program, Schedule.parse(f"operation_1: {each}")) for each in steps]
    with Meter(tmp_path) as meter:
        times = meter.race(plans, 2, 0).result().race_ns
        again = [meter.submit(plan, 2, with_root=False).result() for plan in plans]
    assert [(each.cached, each.time_ns) for each in again] == [(True, ns) for ns in times]
