"""Time a policy's answers beside searches and PyTorch on the kernel list, each contestant from an empty cache."""

import argparse
import json
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlir_rl
from benchmarks.peer_report import GROUPS
from benchmarks.peers import ROUNDS, case_of
from mlir_rl.agent.agent import Agent, load_agent
from mlir_rl.agent.checkpoint import SHIPPED
from mlir_rl.baselines.contender import TURN_SECONDS, Contender, least_in_turns
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.benchmarks.kernel_list import kernel_list
from mlir_rl.cli.output import print_table
from mlir_rl.cost.estimate import estimated_cycles
from mlir_rl.env.actions import default_menu
from mlir_rl.evaluation.standing import CAP, standing
from mlir_rl.evaluation.subjects import Subject, Trial, of_checkpoint, of_method
from mlir_rl.machine import Target, host
from mlir_rl.measure.meter import Meter
from mlir_rl.schedule.schedule import Schedule
from mlir_rl.search.driver import known_plans

Contestant = Callable[[Benchmark], Schedule]
_ALL = 100_000
_LEAST_TO_RANK = 20


def optimized(benchmark: Benchmark, **settings: Any) -> Schedule:
    return mlir_rl.optimize(benchmark.program, progress=False, **settings).schedule


def best_of(subject: Subject, count: int, benchmark: Benchmark) -> Schedule:
    with Meter() as meter:
        return subject.propose(Trial(benchmark, meter, default_menu(), count, 0)).plan.schedule


def contestants(policy: str) -> dict[str, Contestant]:
    return {
        "first": partial(optimized, budget=0, policy=policy),
        "likeliest": partial(best_of, of_checkpoint(policy), 1),
        "samples-8": partial(best_of, of_checkpoint(policy), 8),
        "random-200": partial(best_of, of_method("random"), 200),
        "guided-5s": partial(optimized, budget=5, policy=policy),
        "unguided-30s": partial(optimized, budget=30, method="evolutionary"),
    }


@contextmanager
def own_cache(start: str | None = None) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        if start:
            shutil.copytree(start, folder, dirs_exist_ok=True)
        os.environ["MLIR_RL_CACHE_DIR"] = folder
        yield folder


def rank_correlations(agent: Agent, benchmark: Benchmark, timed: list[tuple[str, int]]) -> dict[str, float]:
    """Spearman's, of each model's cycles with the measured times."""
    known = known_plans(benchmark.program, timed)
    guesses = {
        "cost model": [agent.cycles(plan.state, 1) for plan, _ in known],
        "rough estimate": [estimated_cycles(plan.state, Target(host())) for plan, _ in known],
    }
    times = _ranks([ns for _, ns in known])
    return {name: statistics.correlation(_ranks(cycles), times) for name, cycles in guesses.items()}


def _ranks(values: list[Any]) -> list[float]:
    ordered = sorted(values)
    return [ordered.index(value) + ordered.count(value) / 2 for value in values]


def compare(
    benchmark: Benchmark, entered: dict[str, Contestant], contenders: dict[str, Contender], agent: Agent
) -> dict[str, Any]:
    program, schedules, seconds, correlations = benchmark.program, {}, {}, {}
    with own_cache() as with_root:
        with Meter() as meter:
            meter.root(program).result()
        for name, contestant in entered.items():
            with own_cache(with_root):
                start = time.monotonic()
                schedules[name] = str(contestant(benchmark))
                seconds[name] = time.monotonic() - start
                with Meter() as meter:
                    if len(timed := meter.fastest(program, 1, _ALL, cut_off=True)) >= _LEAST_TO_RANK:
                        correlations[name] = rank_correlations(agent, benchmark, timed)
    case = case_of(benchmark, "", 1)
    for name, contender in contenders.items():
        contender.prepare(replace(case, schedule=schedules.get(name, "")))
    times = least_in_turns({name: partial(each.time, TURN_SECONDS) for name, each in contenders.items()}, ROUNDS, 1)
    ratios = {name: min(times["PyTorch"].values()) / min(times[name].values()) for name in entered}
    facts = {"name": benchmark.name, "family": program.family, "schedules": schedules, "seconds": seconds}
    return facts | {"times_ns": times, "ratios": ratios, "correlations": correlations}


def summarize(kernels: list[dict[str, Any]]) -> None:
    names = list(kernels[0]["ratios"])
    rows = [(each["name"], *(f"{each['ratios'][name]:.2f}" for name in names)) for each in kernels]
    for title, family in GROUPS.items():
        timed = [each["times_ns"] for each in kernels if family in each["family"]]
        pairs = ([(min(times[name].values()), times["PyTorch"].values()) for times in timed] for name in names)
        if found := list(filter(None, map(standing, pairs))):
            rows.append((f"geometric mean (cap {CAP:g}), {title}", *(f"{each.mean:.2f}" for each in found)))
            rows.append((f"worst, {title}", *(f"{each.worst:.2f}" for each in found)))
    seconds = [[each["seconds"][name] for each in kernels] for name in names]
    rows.append(("median seconds", *(f"{statistics.median(each):.2f}" for each in seconds)))
    rows.append(("most seconds", *(f"{max(each):.2f}" for each in seconds)))
    for model in ("cost model", "rough estimate"):
        ranks = ([each["correlations"][n][model] for each in kernels if n in each["correlations"]] for n in names)
        rows.append((f"mean rank correlation, {model}", *(f"{statistics.fmean(f):.2f}" if f else "" for f in ranks)))
    print_table(("PyTorch's time over ours", *names), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default=SHIPPED, help="a checkpoint, or its run's folder")
    parser.add_argument("--contestants", default="", metavar="REGEX", help="of their names")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the kernels' names")
    parser.add_argument("--out", type=Path, default=Path("outputs/agent.json"))
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    entered = {name: each for name, each in contestants(options.policy).items() if re.search(options.contestants, name)}
    agent, kernels = load_agent(options.policy), []
    with ExitStack() as stack:
        modules = dict.fromkeys(entered, "ours") | {"PyTorch": "pytorch"}
        contenders = {
            name: stack.enter_context(closing(Contender(f"mlir_rl.baselines.{module}", 1)))
            for name, module in modules.items()
        }
        for benchmark in (each for each in kernel_list() if re.search(options.only, each.name)):
            kernels.append(compare(benchmark, entered, contenders, agent))
            print(benchmark.name, kernels[-1]["ratios"], file=sys.stderr)
            options.out.write_text(json.dumps({"machine": host().key, "kernels": kernels}, indent=2))
    summarize(kernels)


if __name__ == "__main__":
    main()
