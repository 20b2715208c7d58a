import time
from functools import partial
from itertools import count

import pytest

from mlir_rl.locks import locked
from mlir_rl.measure.timing import Effort, Run, Stopwatch, fastest, race

MS = 10**6


def test_the_least_of_the_runs_counts():
    assert fastest(map(Run, [7, 3, 5]).__next__, Run(9), Effort(0, 4, 60), 0) == 3


def test_a_preempted_measurement_is_repeated():
    runs = iter([*[Run(9 * MS, preempted=True)] * 3, *[Run(5 * MS)] * 3, Run(1)])
    assert fastest(runs.__next__, next(runs), Effort(0, 3, 60), 0) == 5 * MS


def test_a_machine_that_always_preempts_gets_three_rounds():
    runs = (Run(number * MS, preempted=True) for number in range(20, 0, -1))
    assert fastest(runs.__next__, next(runs), Effort(0, 3, 60), 0) == 12 * MS


@pytest.mark.parametrize(("patience_seconds", "least"), [(600, 5 * MS), (0, 9 * MS)])
def test_a_slowed_core_is_waited_for_as_long_as_patience_lasts(patience_seconds, least):
    runs = iter([*[Run(9 * MS, slowed=True)] * 50, Run(6 * MS), Run(7 * MS), Run(5 * MS), Run(1)])
    assert fastest(runs.__next__, next(runs), Effort(0, 3, 60, 1), patience_seconds) == least


def test_a_run_without_the_core_is_noticed():
    assert Stopwatch().time(lambda: time.sleep(0.2)).preempted


def test_a_slow_core_is_noticed_until_it_has_been_slow_for_a_minute():
    core = {"probe": 0, "now": 0}
    stopwatch, slowed = Stopwatch(lambda: core["probe"], lambda: core["now"]), []
    for core["now"], core["probe"] in [(0, 100), (1, 110), (2, 170), (3, 100), (60, 170), (70, 170), (71, 170)]:
        slowed.append(stopwatch.time(lambda: None).slowed)
    assert slowed == [False, False, True, False, True, False, False]


def test_a_clear_loser_runs_once():
    effort = Effort(0, 4, 60, 1)
    assert fastest(lambda: Run(1), Run(10**9, slowed=True), effort, 600, cutoff_ns=1e7) == 10**9
    assert fastest(lambda: Run(1), Run(10**9, preempted=True), effort, 0, cutoff_ns=1e7) == 1


def test_a_lease_has_one_holder(tmp_path):
    with locked(tmp_path / "core"), pytest.raises(BlockingIOError), locked(tmp_path / "core", wait=False):
        pass


def test_a_race_is_not_won_by_one_lucky_run_on_a_machine_that_changes_speed():
    calls = count()

    def run(ns, lucky_laps=()):
        lap = next(calls) // 3
        return round(ns * (0.5 if lap in lucky_laps else 1.8 if lap % 3 == 0 else 1))

    runs = [partial(run, 11 * MS, [4]), partial(run, 10 * MS), partial(run, 12 * MS)]
    assert race(runs, [10 * MS] * 3, 60) == pytest.approx([11 * MS, 10 * MS, 12 * MS])
