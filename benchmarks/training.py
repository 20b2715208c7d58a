"""Time the likeliest schedules of training runs, in turns with PyTorch and with the best fixed schedule."""

import argparse
import statistics
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import mlir_rl
from benchmarks.fixed_schedules import LOOP_PAIRS, best_fixed, planned
from benchmarks.peers import ROUNDS
from mlir_rl.agent.agent import load_agent
from mlir_rl.baselines.contender import TURN_SECONDS, Case, Contender, least_in_turns
from mlir_rl.baselines.problem import Problem, recognize
from mlir_rl.baselines.pytorch import expected
from mlir_rl.benchmarks.sources import select
from mlir_rl.cli.output import print_table
from mlir_rl.evaluation.standing import standing
from mlir_rl.ir.program import Program
from mlir_rl.measure.meter import Meter
from mlir_rl.schedule.schedule import Plan

FIXED, PYTORCH = "fixed", "PyTorch"
AGAINST_PYTORCH = {"matmuls": ["matmul"], "convolutions": ["conv"], "both": ["matmul", "conv"]}
Times = dict[str, float]


def timed(
    program: Program, plans: dict[str, Plan], contenders: dict[str, Contender], options: argparse.Namespace
) -> Times:
    problem, arguments, random = recognize(program), program.signature.arguments, np.random.default_rng(0)
    read = arguments[: len(problem.inputs)] if problem else arguments
    operands = [random.standard_normal(each.shape).astype(each.dtype) for each in read]
    # PyTorch starts its result afresh, so one that we add to starts as zeros.
    inputs = [*operands, *(np.zeros(each.shape, each.dtype) for each in arguments[len(operands) :])]
    answer = expected(problem, operands) if problem else mlir_rl.compile(program)(*inputs)
    case = Case(program.code, problem or Problem(""), inputs, answer, 1, compiled=not options.eager)
    cases = {name: replace(case, schedule=str(plan.schedule)) for name, plan in plans.items()}
    if program.family in AGAINST_PYTORCH["both"]:
        cases[PYTORCH] = replace(case, inputs=operands)
    for name, each in cases.items():
        contenders[name].prepare(each)
    turns = {name: partial(contenders[name].time, TURN_SECONDS) for name in cases}
    return {name: min(times.values()) for name, times in least_in_turns(turns, options.rounds, 1).items()}


def report(times: dict[str, list[Times]], runs: list[str]) -> None:
    rows, names = [], [*runs, FIXED]
    for title, families in AGAINST_PYTORCH.items():
        kernels = [each for family in families for each in times[family]]
        found = (standing((each[name], [each[PYTORCH]]) for each in kernels) for name in names)
        rows.append((title, *(f"{each.mean:.2f} ({each.worst:.2f})" for each in found if each)))
    print_table(("PyTorch's time over ours: mean (worst)", *names), rows)
    rows = [
        (family, *(f"{statistics.geometric_mean(each[FIXED] / each[run] for each in kernels):.2f}" for run in runs))
        for family, kernels in times.items()
    ]
    print_table(("the fixed schedule's time over ours", *runs), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="the folders of `python train.py`")
    parser.add_argument("--split", choices=("eval", "validation"), default="eval", help="tune on validation alone")
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    options = parser.parse_args()
    agents = {run.name: load_agent(run) for run in options.runs}
    with Meter() as meter:
        fixed = {family: best_fixed(family, meter) for family in LOOP_PAIRS}
    print_table(("family", "best fixed schedule"), list(fixed.items()))
    times: dict[str, list[Times]] = {family: [] for family in fixed}
    with ExitStack() as stack:
        modules = dict.fromkeys([*agents, FIXED], "ours") | {PYTORCH: "pytorch"}
        contenders = {
            name: stack.enter_context(closing(Contender(f"mlir_rl.baselines.{module}", 1)))
            for name, module in modules.items()
        }
        for benchmark in select(split=options.split):
            program = benchmark.program
            plans = {name: agent.likeliest(Plan.of(program), 1) for name, agent in agents.items()}
            found = timed(program, plans | {FIXED: planned(benchmark, fixed[program.family])}, contenders, options)
            times[program.family].append(found)
            print(benchmark.name, {name: round(ns / 1e3, 1) for name, ns in found.items()}, file=sys.stderr)
    report(times, list(agents))


if __name__ == "__main__":
    main()
