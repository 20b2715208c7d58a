import json
import math
from contextlib import closing
from dataclasses import replace
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlir_rl import Program, Schedule
from mlir_rl.benchmarks import operators
from mlir_rl.machine import host
from mlir_rl.measure import session
from mlir_rl.measure.cache import Cache, Key, toolchain
from mlir_rl.measure.job import Measurement
from mlir_rl.measure.meter import ROOT, Meter
from mlir_rl.measure.timing import Run, in_turns
from mlir_rl.schedule.schedule import Plan
from tests.support import FakeMeasurer, command

MS = 10**6
PROGRAM = operators.matmul(24, 20, 48).program
PLAN = Plan.of(PROGRAM, Schedule.parse("operation_1: vectorize(d1=16, d0=4)"))
PARALLEL = Plan.of(PROGRAM, Schedule.parse("operation_1: parallelize(d0=12)"))


def side(name, times, log):
    def run():
        log.append(name)
        return Run(next(times))

    return run, run()


def answering(*answers):
    """A meter whose workers give these measurements in order."""
    left = iter(answers)

    class Scripted(FakeMeasurer):
        def measure(self, job):
            return next(left)

    return Meter(make_measurer=Scripted)


def test_the_sides_alternate_so_a_machine_that_slows_down_hurts_both():
    log, slowdown = [], (1 + number // 2 for number in count())
    sides = [side(name, map(ns.__mul__, slowdown), log) for name, ns in (("root", 600 * MS), ("own", 60 * MS))]
    assert in_turns(sides, 600, 0) == (600 * MS, 60 * MS, (10, 10))
    assert log == ["root", "own"] * 5


@pytest.mark.parametrize(("own_ms", "own_runs"), [(60, 4), (900, 2), (2500, 1)])
def test_a_slow_root_runs_once(own_ms, own_runs):
    log = []
    found = in_turns([side("root", count(3000 * MS), log), side("own", count(own_ms * MS), log)], 0.25, 0)
    assert (log.count("root"), log.count("own"), found.spread is None) == (1, own_runs, own_runs == 1)


@given(*[st.lists(st.integers(60 * MS, 900 * MS), min_size=5, max_size=5)] * 2, st.floats(0.1, 5))
def test_the_speedup_lies_within_its_spread(roots, owns, seconds):
    root_ns, time_ns, (low, high) = in_turns([side("", iter(each), []) for each in (roots, owns)], seconds, 0)
    assert low <= root_ns / time_ns <= high


def test_run_does_not_divide_by_a_root_from_the_cache(capsys, matmul_file, cache_dir):
    key, inflated = Key(Program.from_file(matmul_file).hash, host().key, toolchain(), 1, ROOT), 10**12
    with closing(Cache(cache_dir)) as cache:
        cache.put(key, "code", Measurement("ok", inflated))
        report = json.loads(command(capsys, "run", matmul_file, "--schedule", "operation_1: tile(d0=8)", "--json"))
        assert cache.get(key).time_ns == report["root_time_ns"] < inflated
    assert report["speedup_spread"][0] <= report["speedup"] <= report["speedup_spread"][1]


def test_a_cut_off_time_serves_only_a_search_that_it_would_lose_again():
    root, cut_off = Measurement("ok", 900), Measurement("ok", 500, cut_off=True)
    with answering(root, cut_off, Measurement("ok", 300)) as meter:
        meter.submit(PLAN, cutoff_ns=100)
        assert meter.submit(PLAN, cutoff_ns=200).result().cached
        assert [len(meter.fastest(PROGRAM, 1, 9, cut_off=each)) for each in (False, True)] == [1, 2]
        assert meter.submit(PLAN).result().time_ns == 300
        assert meter.submit(PLAN, cutoff_ns=100).result().time_ns == 300


def test_a_slower_time_never_replaces_a_faster_one():
    with answering(*(Measurement("ok", ns, root_ns=3 * ns) for ns in (200, 100, 700))) as meter:
        assert [meter.compare(PLAN).result().time_ns for _ in range(3)] == [200, 100, 700]
        assert meter.fastest(PROGRAM, 1, 9) == [(str(PLAN.schedule), 100), (ROOT, 300)]


def test_a_time_on_too_few_cores_is_given_with_a_note_and_not_kept():
    with answering(Measurement("ok", 900), Measurement("ok", 800, too_few_cores=True), Measurement("ok", 400)) as meter:
        assert "fewer cores than its 2 threads" in meter.submit(PARALLEL, 2).result().detail
        assert meter.submit(PARALLEL, 2).result().time_ns == 400


def test_the_note_on_a_result_that_passed_is_kept():
    with answering(Measurement("ok", 100, "a weak check", root_ns=900)) as meter:
        meter.compare(PLAN)
        assert [each.result().detail for each in (meter.submit(PLAN), meter.root(PROGRAM))] == ["a weak check"] * 2


@pytest.mark.parametrize("root", [Measurement("ok", 900), Measurement("wrong_result", detail="the root's")])
def test_a_pair_that_fails_is_blamed_on_the_side_that_fails_alone(root):
    own = Measurement("wrong_result", detail="the pair's")
    with answering(own, root) as meter:
        found = meter.compare(PLAN).result()
        assert found == replace(own if root.time_ns else root, machine=host(), root_ns=root.time_ns)
        assert meter.submit(PLAN).result().detail == found.detail


def test_a_root_that_timed_out_is_tried_again_but_not_for_every_episode(monkeypatch):
    with answering(Measurement("timeout"), Measurement("timeout"), Measurement("ok", 900)) as meter:
        assert [meter.root(PROGRAM).result().status for _ in range(5)] == ["timeout"] * 5
        monkeypatch.setattr(session.time, "monotonic", lambda: math.inf)
        assert meter.root(PROGRAM).result().status == "ok"
