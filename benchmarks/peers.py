"""Optimize each kernel of the list from an empty cache, then time it beside the peers, taking turns."""

import argparse
import importlib.util
import json
import os
import re
import shutil
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import mlir_rl
from benchmarks.peer_report import FIRST, OURS, write_report
from mlir_rl.baselines import benchdnn
from mlir_rl.baselines.contender import TURN_SECONDS, Case, Contender, ContenderError, Turn, least_in_turns
from mlir_rl.baselines.problem import Problem, recognize
from mlir_rl.baselines.pytorch import expected
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.benchmarks.kernel_list import AGAINST_TVM, kernel_list
from mlir_rl.ir.bindings import fresh_context, parse, run_passes
from mlir_rl.machine import host
from mlir_rl.search.methods import GUIDED, METHODS

ROUNDS = 15
MODULES = {OURS: "ours", FIRST: "ours", "PyTorch": "pytorch", "IREE": "iree_cpu", "TVM": "metaschedule"}
OPTIONAL = {"IREE": "iree", "TVM": "tvm"}


def onednn_turn(binary: str, driver: str, shape: str, threads: int) -> dict[str, float]:
    environment = {"OMP_NUM_THREADS": str(threads), "OMP_PROC_BIND": "true"}
    output = benchdnn.run(binary, "P", driver, f"--max-ms-per-prb={TURN_SECONDS * 1e3:.0f} {shape}", environment)
    row = benchdnn.perf_row(output)
    # The least time is 0 for a call that is shorter than a tick of benchdnn's clock.
    return {row["impl"]: (benchdnn.milliseconds(row, "min_time") or benchdnn.milliseconds(row, "avg_time")) * 1e6}


def generalized(code: str) -> str:
    """IREE's MLIR no longer has `linalg.add`."""
    with fresh_context():
        module = parse(code, "the kernel")
        run_passes(module, "linalg-generalize-named-ops")
        return str(module)


def case_of(benchmark: Benchmark, schedule: str, threads: int) -> Case:
    program, random = benchmark.program, np.random.default_rng(0)
    inputs = [random.standard_normal(each.shape).astype(each.dtype) for each in program.signature.arguments]
    # Chains of ops are no single library call. Their names say what PyTorch should do.
    problem = recognize(program) or Problem(re.split("_[0-9]", benchmark.name)[0])
    return Case(str(benchmark.source), problem, inputs, expected(problem, inputs), threads, schedule)


def compare(benchmark: Benchmark, contenders: dict[str, Contender], options: argparse.Namespace) -> dict[str, Any]:
    program, threads = benchmark.program, options.threads
    first = mlir_rl.optimize(program, 0, threads, progress=False)
    result = mlir_rl.optimize(program, options.budget, threads, method=options.method, progress=False)
    case = case_of(benchmark, str(result.schedule), threads)
    turns: dict[str, Turn] = {}
    missing = {}
    for name, contender in contenders.items():
        try:
            if name != "TVM" or benchmark.name in AGAINST_TVM:
                code = generalized(case.code) if name == "IREE" and program.family == "elementwise" else case.code
                schedule = str(first.schedule) if name == FIRST else case.schedule
                seconds = options.budget * options.tvm_factor
                contender.prepare(replace(case, code=code, schedule=schedule, tuning_seconds=seconds))
                turns[name] = partial(contender.time, TURN_SECONDS)
        except ContenderError as error:
            if name in (OURS, FIRST):
                raise SystemExit(f"{benchmark.name}: our kernel fails under {schedule}: {error}") from None
            missing[name] = str(error)
    if not options.benchdnn:
        missing["oneDNN"] = benchdnn.HOW_TO_GET
    elif derived := benchdnn.derive_benchdnn_problem(program):
        turns["oneDNN"] = partial(onednn_turn, options.benchdnn, *derived, threads)

    times = least_in_turns(turns, ROUNDS, threads)
    facts = {"name": benchmark.name, "family": program.family, "flops": program.flops, "schedule": case.schedule}
    return facts | {"tried": result.measurements, "times_ns": times, "missing": missing}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--budget", type=float, default=30, help="seconds for each kernel")
    parser.add_argument("--method", choices=METHODS, default=GUIDED)
    parser.add_argument("--tvm-factor", type=float, default=1, help="TVM's tuning time over ours")
    parser.add_argument("--benchdnn", default=shutil.which("benchdnn"), help="the path of oneDNN's benchdnn")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the kernels' names")
    parser.add_argument("--without", nargs="*", choices=OPTIONAL, default=[])
    parser.add_argument("--out", type=Path, default=Path("outputs/peers"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    absent = {name for name, package in OPTIONAL.items() if not importlib.util.find_spec(package)}
    report = {"machine": host().key, "threads": options.threads, "budget": options.budget}
    report |= {"method": options.method, "kernels": []}
    with ExitStack() as stack:
        os.environ["MLIR_RL_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        contenders = {
            name: stack.enter_context(closing(Contender(f"mlir_rl.baselines.{module}", options.threads)))
            for name, module in MODULES.items()
            if name not in (*absent, *options.without)
        }
        for benchmark in (each for each in kernel_list() if re.search(options.only, each.name)):
            report["kernels"].append(compare(benchmark, contenders, options))
            print(benchmark.name, report["kernels"][-1]["times_ns"], file=sys.stderr)
            (options.out / "peers.json").write_text(json.dumps(report, indent=2))
    print(write_report(report, options.out))


if __name__ == "__main__":
    main()
