"""Another checkout beside this one, in turns on one core: the cost of a reward, its worth, and the speed of kernels."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from mlir_rl.agent.agent import Agent, load_agent
from mlir_rl.agent.checkpoint import SHIPPED
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.benchmarks.kernel_list import kernel_list
from mlir_rl.benchmarks.sources import select
from mlir_rl.cli.output import print_table
from mlir_rl.env.actions import menu_of
from mlir_rl.machine import usable_cores
from mlir_rl.registry import presets
from mlir_rl.schedule.schedule import Plan

_ROUNDS, _TURN_SECONDS = 7, 0.02
_LONGEST_ROOT_FLOPS = 3e8


class Checkout:
    def __init__(self, path: Path) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("release_server.py"))]
        environment = os.environ | {"PYTHONPATH": str(path), "OPENBLAS_NUM_THREADS": "1"}
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
        )

    def ask(self, *request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


def saved(benchmark: Benchmark, folder: Path) -> str:
    (path := folder / f"{benchmark.name}.mlir").write_text(benchmark.program.code)
    return str(path)


def careful_times(checkouts: Sequence[Checkout], file: str, schedules: list[str]) -> np.typing.NDArray[np.float64]:
    """A row for each checkout."""
    for checkout in checkouts:
        checkout.ask("compile", file, schedules)
    return np.min([[checkout.ask("time", _TURN_SECONDS) for checkout in checkouts] for _ in range(_ROUNDS)], 0)


def rewards(checkouts: Sequence[Checkout], agent: Agent, folder: Path, samples: int) -> None:
    """On the policy's samples, as in training. The truth is a much longer timing in the same checkout."""
    benchmarks = select(split="validation")[::2]
    files = [saved(benchmark, folder) for benchmark in benchmarks]
    for checkout in checkouts:
        checkout.ask("open", files)
    seconds, count, orders, regrets = np.zeros(2), 0, [], []
    for benchmark, file in zip(benchmarks, files, strict=True):
        plans = agent.samples(Plan.of(benchmark.program), 1, samples, 0)
        schedules = list(dict.fromkeys(str(plan.schedule) for plan in plans if plan.schedule.steps))
        spent, paid = zip(*(checkout.ask("play", benchmark.name, schedules) for checkout in checkouts), strict=True)
        seconds, count = seconds + spent, count + len(schedules)
        pairs = list(zip(paid, careful_times(checkouts, file, schedules), strict=True))
        orders.append([spearmanr(quick, true).statistic for quick, true in pairs])
        regrets.append([true[np.argmin(quick)] / true.min() for quick, true in pairs])
        print(benchmark.name, np.round(orders[-1], 2), np.round(regrets[-1], 2), file=sys.stderr)
    rows = [
        ("checked, uncached episodes a second", *(f"{count / each:.1f}" for each in seconds)),
        ("rank correlation with a long timing", *(f"{each:.3f}" for each in np.mean(orders, 0))),
        ("the best paid over the truly best", *(f"{each:.3f}" for each in np.mean(regrets, 0))),
    ]
    print_table((f"{count} schedules", "other", "this"), rows)


def kernels(checkouts: Sequence[Checkout], agent: Agent, folder: Path) -> None:
    ratios: dict[str, list[float]] = {"scheduled": [], "root": []}
    for benchmark in kernel_list():
        program, root = benchmark.program, Plan.of(benchmark.program)
        best = min(agent.samples(root, 1, 24, 0), key=lambda plan: agent.cycles(plan.state, 1))
        schedules = [str(best.schedule), *["v1"] * (program.flops < _LONGEST_ROOT_FLOPS)]
        other, this = careful_times(checkouts, saved(benchmark, folder), schedules)
        for found, ratio in zip(ratios.values(), other / this, strict=False):
            found.append(ratio)
        print(benchmark.name, np.round(other / this, 2), best.schedule, file=sys.stderr)
    rows = [(kind, len(r), f"{statistics.geometric_mean(r):.3f}", f"{min(r):.2f}") for kind, r in ratios.items()]
    print_table(("the other's time over this one's", "kernels", "mean", "worst"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="as from `git worktree add PATH 1066aeb`")
    parser.add_argument("--samples", type=int, default=12, help="for each program")
    parser.add_argument("--only", choices=("rewards", "kernels"))
    options = parser.parse_args()
    os.sched_setaffinity(0, usable_cores()[:1])
    checkouts = [Checkout(options.checkout.absolute()), Checkout(Path(__file__).parents[1])]
    agent = load_agent(SHIPPED, menu_of(presets()["MlirRL-v0"], 1))
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "kernels":
            rewards(checkouts, agent, Path(folder), options.samples)
        if options.only != "rewards":
            kernels(checkouts, agent, Path(folder))


if __name__ == "__main__":
    main()
