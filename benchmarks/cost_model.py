"""How near the best a model's first picks are, among the schedules that a search measured on held-out programs."""

import argparse
import math
from pathlib import Path

import numpy as np

from measurements.collect import archives
from mlir_rl.cli.output import print_table
from mlir_rl.cost.estimate import estimated_cycles
from mlir_rl.cost.model import SHIPPED_PATH, read_model
from mlir_rl.ir.program import Program
from mlir_rl.ir.screening import Generated
from mlir_rl.machine import Target
from mlir_rl.search.driver import known_plans

PICKS = (1, 5)


def over_best(guesses: list[float], times: list[int]) -> list[float]:
    """For each number of picks: the best time among them, over the best of all."""
    ranked = np.array(times)[np.argsort(guesses, kind="stable")]
    return [ranked[:count].min() / ranked.min() for count in PICKS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", type=Path, help="more models, from `python -m measurements.fit --out`")
    models = {"shipped model": SHIPPED_PATH} | {path.name: path for path in parser.parse_args().others}
    rankers = {name: read_model(path).cycles for name, path in models.items()} | {"estimate": estimated_cycles}
    rows = []
    for archive in archives():
        found: dict[str, list[list[float]]] = {name: [] for name in (*rankers, "second measurement")}
        for record in (each for each in archive.records if each.split == "validation"):
            program, target = Program.from_text(Generated(record.code)), Target(archive.machine, record.threads)
            plans, times = map(list, zip(*known_plans(program, list(record.times_ns.items())), strict=True))
            for name, cycles in rankers.items():
                found[name].append(over_best([cycles(plan.state, target) for plan in plans], times))
            second = [record.second_times_ns.get(str(plan.schedule), math.inf) for plan in plans]
            found["second measurement"].append(over_best(second, times))
        rows += [
            (archive.machine.key, name, len(ratios), *(f"{each - 1:.1%}" for each in np.mean(ratios, 0)))
            for name, ratios in found.items()
            if ratios
        ]
    print_table(("CPU", "ranked by", "programs", "first pick", "best of five"), rows)


if __name__ == "__main__":
    main()
