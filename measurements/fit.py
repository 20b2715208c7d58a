"""Fit the shipped cost model to the train split of every archive.

Several networks are fitted, and they disagree about schedules that are unlike any in the archives. The shipped one
learns from the measurements and from those networks, and takes a schedule to be slower the more they disagree about it.
"""

import argparse
import pickle
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

from measurements.collect import archives
from mlir_rl.agent.cost_model import CostNetwork, Fitting, Timings
from mlir_rl.cost.model import CALL_CYCLES, SHIPPED_PATH, CostModel
from mlir_rl.env.actions import default_menu
from mlir_rl.ir.program import Program
from mlir_rl.ir.screening import Generated
from mlir_rl.machine import Machine, core_count
from mlir_rl.measure.archive import Record
from mlir_rl.search.driver import known_plans
from mlir_rl.search.space import Space

_STEPS, _RISING_STEPS = 4000, 50
_LR, _WEIGHT_DECAY = 4e-3, 0.6
_MEMBERS = 4
_PARENTS, _CHANGES = 4, 20
_PESSIMISM = 1.5
"""Standard deviations of the ensemble's guesses that are added to their mean."""
_ALIGNED = 8
"""The networks learn only ratios, so their scales are aligned on this many of a program's fastest schedules."""


def _pickled_timings(machine: Machine, record: Record, seed: int) -> bytes:
    """The record's schedules, and unmeasured changes to its fastest.

    They are bytes, since torch would hand over each tensor through a file of its own.
    """
    program = Program.from_text(Generated(record.code), name=record.name)
    known = known_plans(program, sorted(record.times_ns.items(), key=lambda pair: pair[1]))
    space, plans = Space(program, default_menu(record.threads), seed, machine), [plan for plan, _ in known[:_PARENTS]]
    for number in range(_CHANGES):
        plans.append(space.mutated(space.random.choice(plans if number % 2 else plans[:_PARENTS])))
    unmeasured = [(plan.state, 1) for plan in {plan.schedule: plan for plan in plans}.values()]
    measured = [(plan.state, ns) for plan, ns in known]
    return pickle.dumps([Timings.of(each, space.target) for each in (measured, unmeasured)])


def _trained(pickled: bytes, steps: int, lr: float, weight_decay: float, seed: int) -> CostModel:
    programs = pickle.loads(pickled)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(seed)
    fitting = Fitting(network := CostNetwork(), weight_decay, seed)
    for step in range(steps):
        fitting.step(programs, lr * min(step / _RISING_STEPS, 1 - step / steps))
    return network.model


def pessimistic(ensemble: Sequence[CostModel], timings: Timings) -> Timings:
    """The same schedules, with times from the ensemble."""
    rows, owners = timings.rows.numpy(), timings.owners.numpy()
    guesses = np.log([np.bincount(owners, each.cycles_of(rows)) + CALL_CYCLES for each in ensemble])
    guesses -= guesses[:, guesses.mean(0).argsort()[:_ALIGNED]].mean(1, keepdims=True)
    return timings._replace(log_times=torch.tensor(guesses.mean(0) + _PESSIMISM * guesses.std(0, ddof=1)).float())


def fitted(only: str = "", steps: int = _STEPS, lr: float = _LR, weight_decay: float = _WEIGHT_DECAY) -> CostModel:
    """The programs of a CPU that has few are drawn more often, or the others' habits would pass for its own."""
    chosen = (archive for archive in archives() if re.search(only, archive.machine.key))
    pairs = [(archive.machine, each) for archive in chosen for each in archive.records if each.split == "train"]
    machines, records = zip(*pairs, strict=True)
    counts = Counter(machines)
    repeats = {machine: round((max(counts.values()) / count) ** 0.5) for machine, count in counts.items()}
    with ProcessPoolExecutor(core_count()) as pool:
        found = map(pickle.loads, pool.map(_pickled_timings, machines, records, range(len(records)), chunksize=8))
        drawn = [each for machine, each in zip(machines, found, strict=True) for _ in range(repeats[machine])]
        measured, unmeasured = map(list, zip(*drawn, strict=True))
        ensemble = list(pool.map(partial(_trained, pickle.dumps(measured), steps, lr, weight_decay), range(_MEMBERS)))
        taught = pickle.dumps([*measured, *(pessimistic(ensemble, each) for each in unmeasured)])
        return pool.submit(_trained, taught, steps * 5 // 4, lr, weight_decay / 2, _MEMBERS).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="of the CPUs' names")
    parser.add_argument("--steps", type=int, default=_STEPS)
    parser.add_argument("--lr", type=float, default=_LR)
    parser.add_argument("--weight-decay", type=float, default=_WEIGHT_DECAY)
    parser.add_argument("--out", type=Path, default=SHIPPED_PATH)
    options = parser.parse_args()
    torch.set_num_threads(1)
    np.savez(options.out, *fitted(options.only, options.steps, options.lr, options.weight_decay).parameters)


if __name__ == "__main__":
    main()
