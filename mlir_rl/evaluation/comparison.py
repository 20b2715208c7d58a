"""Agents beside each other: each one's runs together, with intervals across seeds as well as programs."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlir_rl.evaluation.means import mean_across
from mlir_rl.evaluation.overrides import differences
from mlir_rl.evaluation.record import Mean, Outcome
from mlir_rl.evaluation.runs import Run

_POINTS = 24


class Standing(NamedTuple):
    """Of one agent with one budget, on one machine and one set of programs."""

    agent: str
    measurements: int
    runs: list[Run]
    speedup: Mean
    progress: list[tuple[int, Mean]]
    """The best speedup so far, as it was measured during the search, against the measurements spent."""


def standings(runs: Sequence[Run]) -> list[Standing]:
    """The least budget comes first, and within it the fastest of the agents with the fewest failures."""
    groups, seen = defaultdict[tuple[str, int, object], list[Run]](list), Counter[object]()
    for run, agent in zip(runs, differences([run.setting for run in runs])[1], strict=True):
        # A seed that repeats is no new sample, and may be another agent's.
        seen[key := (agent, run.evaluation.budget, conditions(run), run.seed)] += 1
        groups[agent, run.evaluation.budget, (conditions(run), seen[key])].append(run)
    found = [_standing(agent, measurements, members) for (agent, measurements, _), members in groups.items()]
    return sorted(
        found,
        key=lambda each: (each.measurements, each.speedup.failures / each.speedup.count, -(each.speedup.geomean or 0)),
    )


def conditions(run: Run) -> object:
    """Only runs for which this is equal can be compared."""
    evaluation = run.evaluation
    return evaluation.machine, evaluation.threads, frozenset(row.program for row in evaluation.benchmarks)


def _standing(agent: str, measurements: int, runs: list[Run]) -> Standing:
    programs = list(dict.fromkeys(row.program for row in runs[0].evaluation.benchmarks))
    table = [[{row.program: row for row in run.evaluation.benchmarks}[each] for each in programs] for run in runs]
    final = np.array([[row.speedup or np.nan for row in rows] for rows in table])
    has_progress = any(row.progress for rows in table for row in rows)
    spent = np.unique(np.geomspace(1, measurements, _POINTS).round().astype(int)).tolist() * has_progress
    progress = [(count, mean_across(_best_after(table, count))) for count in spent]
    return Standing(agent, measurements, sorted(runs, key=lambda run: run.seed), mean_across(final), progress)


def _best_after(table: Sequence[Sequence[Outcome]], count: int) -> NDArray[np.float64]:
    def best(row: Outcome) -> float:
        return max((speedup for spent, speedup in row.progress if spent <= count), default=np.nan)

    return np.array([[best(row) for row in rows] for rows in table])
