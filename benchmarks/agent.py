"""Time a policy's answers beside searches and PyTorch on the kernel list, each contestant from an empty cache."""

import argparse
import json
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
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
from mlir_rl.evaluation.standing import CAP, standing
from mlir_rl.machine import host
from mlir_rl.measure.cache import FOLDER_VARIABLE
from mlir_rl.process import environment
from mlir_rl.schedule.schedule import Plan, Schedule

Contestant = Callable[[Benchmark], Schedule]
_PYTORCH_ON_AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
"""Under `MLIR_RL_ISA=avx2`, PyTorch gets the same instructions as we do."""


def optimized(benchmark: Benchmark, **settings: Any) -> Schedule:
    return mlir_rl.optimize(benchmark.program, progress=False, **settings).schedule


def likeliest(agent: Agent, threads: int, benchmark: Benchmark) -> Schedule:
    return agent.likeliest(Plan.of(benchmark.program), threads).schedule


def contestants(policy: str, others: list[str], threads: int) -> dict[str, Contestant]:
    return {
        "likeliest": partial(likeliest, load_agent(policy), threads),
        **{f"likeliest of {other}": partial(likeliest, load_agent(other), threads) for other in others},
        "first": partial(optimized, budget=0, threads=threads, policy=policy),
        "guided-3s": partial(optimized, budget=3, threads=threads, policy=policy),
        "unguided-30s": partial(optimized, budget=30, threads=threads, method="evolutionary"),
    }


def compare(
    benchmark: Benchmark, entered: dict[str, Contestant], contenders: dict[str, Contender], threads: int
) -> dict[str, Any]:
    schedules, seconds = {}, {}
    for name, contestant in entered.items():
        with tempfile.TemporaryDirectory() as folder, environment({FOLDER_VARIABLE: folder}):
            start = time.monotonic()
            schedules[name] = str(contestant(benchmark))
            seconds[name] = time.monotonic() - start
    case = case_of(benchmark, "", threads)
    for name, contender in contenders.items():
        contender.prepare(replace(case, schedule=schedules.get(name, "")))
    turns = {name: partial(each.time, TURN_SECONDS) for name, each in contenders.items()}
    times = least_in_turns(turns, ROUNDS, threads)
    ratios = {name: min(times["PyTorch"].values()) / min(times[name].values()) for name in entered}
    facts = {"name": benchmark.name, "family": benchmark.program.family, "schedules": schedules, "seconds": seconds}
    return facts | {"times_ns": times, "ratios": ratios}


def summarize(kernels: list[dict[str, Any]]) -> None:
    names = list(kernels[0]["ratios"])
    rows = [(each["name"], *(f"{each['ratios'][name]:.2f}" for name in names)) for each in kernels]
    for title, family in GROUPS.items():
        timed = [each["times_ns"] for each in kernels if family in each["family"]]
        pairs = ([(min(times[name].values()), times["PyTorch"].values()) for times in timed] for name in names)
        if found := list(filter(None, map(standing, pairs))):
            rows.append((f"geometric mean (cap {CAP:g}), {title}", *(f"{each.mean:.2f}" for each in found)))
            rows.append((f"worst, {title}", *(f"{each.worst:.2f}" for each in found)))
    # The cap hides how contestants differ wherever PyTorch is slow.
    shares = [[each["ratios"][name] / max(each["ratios"].values()) for each in kernels] for name in names]
    rows.append(("the fastest contestant's time over ours", *(f"{statistics.geometric_mean(s):.3f}" for s in shares)))
    rows.append(("worst of those", *(f"{min(each):.2f}" for each in shares)))
    seconds = [[each["seconds"][name] for each in kernels] for name in names]
    rows.append(("median seconds", *(f"{statistics.median(each):.2f}" for each in seconds)))
    rows.append(("most seconds", *(f"{max(each):.2f}" for each in seconds)))
    print_table(("PyTorch's time over ours", *names), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default=SHIPPED, help="a checkpoint, or its run's folder")
    parser.add_argument("--others", nargs="*", default=[], help="more policies, whose likeliest schedules join")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--contestants", default="", metavar="REGEX", help="of their names")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the kernels' names")
    parser.add_argument("--out", type=Path, default=Path("outputs/agent.json"))
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    offered = contestants(options.policy, options.others, options.threads)
    entered, kernels = {name: each for name, each in offered.items() if re.search(options.contestants, name)}, []
    with ExitStack() as stack:
        if host().isa != "native":
            # Inductor's cache ignores these settings, and its loops for wider vectors would leave lanes unwritten.
            own_cache = {"TORCHINDUCTOR_CACHE_DIR": stack.enter_context(tempfile.TemporaryDirectory())}
            stack.enter_context(environment(_PYTORCH_ON_AVX2 | own_cache))
        modules = dict.fromkeys(entered, "ours") | {"PyTorch": "pytorch"}
        contenders = {
            name: stack.enter_context(closing(Contender(f"mlir_rl.baselines.{module}", options.threads)))
            for name, module in modules.items()
        }
        for benchmark in (each for each in kernel_list() if re.search(options.only, each.name)):
            kernels.append(compare(benchmark, entered, contenders, options.threads))
            print(benchmark.name, kernels[-1]["ratios"], file=sys.stderr)
            options.out.write_text(json.dumps({"machine": host().key, "kernels": kernels}, indent=2))
    summarize(kernels)


if __name__ == "__main__":
    main()
