"""Fit the shipped cost model to the train split of every archive."""

import argparse
import pickle
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from tqdm import trange

from measurements.collect import archives
from mlir_rl.agent.cost_model import CostNetwork, Fitting, Timings
from mlir_rl.cost.model import SHIPPED_PATH
from mlir_rl.ir.program import Program
from mlir_rl.ir.screening import Generated
from mlir_rl.machine import Machine, Target, core_count
from mlir_rl.measure.archive import Record
from mlir_rl.search.driver import known_plans

_STEPS, _RISING_STEPS = 4000, 50
_LR, _WEIGHT_DECAY = 4e-3, 0.6

Measured = tuple[Machine, Record]


def timings_of(records: Sequence[Measured]) -> list[Timings]:
    with ProcessPoolExecutor(core_count()) as pool:
        return list(map(pickle.loads, pool.map(_pickled_timings, records, chunksize=8)))


def _pickled_timings(measured: Measured) -> bytes:
    """As bytes, since torch would hand over each tensor through a file of its own."""
    machine, record = measured
    known = known_plans(Program.from_text(Generated(record.code), name=record.name), list(record.times_ns.items()))
    return pickle.dumps(Timings.of([(plan.state, ns) for plan, ns in known], Target(machine, record.threads)))


def fitted(only: str = "", steps: int = _STEPS, lr: float = _LR, weight_decay: float = _WEIGHT_DECAY) -> CostNetwork:
    """The programs of a CPU that has few are drawn more often, or the others' habits would pass for its own."""
    chosen = (archive for archive in archives() if re.search(only, archive.machine.key))
    records = [(archive.machine, each) for archive in chosen for each in archive.records if each.split == "train"]
    machines, timings = [machine for machine, _ in records], timings_of(records)
    counts = Counter(machines)
    repeats = {machine: round((max(counts.values()) / count) ** 0.5) for machine, count in counts.items()}
    programs = [each for machine, each in zip(machines, timings, strict=True) for _ in range(repeats[machine])]
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    fitting = Fitting(network := CostNetwork(), weight_decay)
    for step in trange(steps, desc="Fitting", leave=False, mininterval=10):
        fitting.step(programs, lr * min(step / _RISING_STEPS, 1 - step / steps))
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="of the CPUs' names")
    parser.add_argument("--steps", type=int, default=_STEPS)
    parser.add_argument("--lr", type=float, default=_LR)
    parser.add_argument("--weight-decay", type=float, default=_WEIGHT_DECAY)
    parser.add_argument("--out", type=Path, default=SHIPPED_PATH)
    options = parser.parse_args()
    torch.set_num_threads(1)
    network = fitted(options.only, options.steps, options.lr, options.weight_decay)
    np.savez(options.out, *network.model.parameters)


if __name__ == "__main__":
    main()
