"""Measure the shipped policy's schedule for each eval program in two passes, and compare the two times."""

import statistics

from mlir_rl.agent.agent import load_agent
from mlir_rl.agent.checkpoint import SHIPPED
from mlir_rl.benchmarks.roots import record
from mlir_rl.benchmarks.sources import select
from mlir_rl.cli.output import print_table
from mlir_rl.measure.meter import Meter
from mlir_rl.schedule.schedule import Plan
from mlir_rl.tuning.noise import difference


def main() -> None:
    benchmarks, agent = select(split="eval"), load_agent(SHIPPED)
    plans = [agent.likeliest(Plan.of(each.program), 1) for each in benchmarks]
    passes: dict[str, list[list[int | None]]] = {"a reward": [], "a reported figure": []}
    with Meter(cache=False, workers=1) as meter:
        record(benchmarks, meter)
        for _ in range(2):
            for afresh, times in enumerate(passes.values()):
                times.append([meter.submit(plan, afresh=bool(afresh)).result().time_ns for plan in plans])
    rows = []
    for purpose, times in passes.items():
        differences = [difference(first, second) for first, second in zip(*times, strict=True) if first and second]
        tenths = statistics.quantiles(differences, n=10)
        rows.append((purpose, len(differences), f"{tenths[4]:.1%}", f"{tenths[8]:.1%}"))
    print_table(("timed for", "programs", "median difference", "90th percentile"), rows)


if __name__ == "__main__":
    main()
