"""Time the schedules of an agent, a policy, a search or a file afresh, beside random and greedy search and PyTorch."""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from mlir_rl.benchmarks.sources import SUITES
from mlir_rl.benchmarks.splits import SPLITS
from mlir_rl.cli.output import FAILED, add_measure_arguments, count, print_details, print_table
from mlir_rl.errors import MlirRLError
from mlir_rl.evaluation.standing import CAP
from mlir_rl.measure.meter import measurer_for
from mlir_rl.process import uninterrupted
from mlir_rl.units import between, duration, times

if TYPE_CHECKING:
    from mlir_rl.evaluation.record import Evaluation, Mean

_SELECTING = ("suite", "files", "benchmarks_folder_path", "json_file")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = "mine.py:play, a checkpoint or its run's folder, a search method, or a .json file of schedules"
    parser.add_argument("subject", nargs="?", default="shipped", help=f"{kinds}; default: the shipped policy")
    parser.add_argument("--suite", type=str.lower, choices=SUITES, help="default: the checkpoint's, else operators")
    parser.add_argument("--split", type=str.lower, choices=SPLITS, default="eval")
    parser.add_argument("--files", nargs="+", metavar="FILE", help="your own programs instead")
    parser.add_argument("--benchmarks-folder-path", metavar="DIR", help="a benchmark folder instead")
    parser.add_argument("--json-file", metavar="FILE", help="the JSON that lists that folder's benchmarks")
    parser.add_argument("--only", default="*", metavar="PATTERN", help="of the benchmarks' names, such as 'matmul*'")
    parser.add_argument(
        "--measurements", type=count, metavar="N", help="a program; default: 1, and 32 for an agent or a search"
    )
    parser.add_argument("--policy", metavar="PATH", help="for the method guided; default: the shipped policy")
    parser.add_argument("--threads", type=count, help="default: those of the checkpoint or the file, else 1")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--name", help="for `report`, which takes evaluations of one name as seeds of one agent")
    waiting = "that an agent may take for each measurement; default: 120"
    parser.add_argument("--timeout", type=float, default=120, metavar="SECONDS", help=waiting)
    parser.add_argument("--without", nargs="+", type=str.lower, choices=("baselines", "pytorch"), default=[])
    parser.add_argument("--out", type=Path, metavar="FILE", help="where to write the JSON")
    add_measure_arguments(parser)


def execute(options: argparse.Namespace) -> None:
    # These import torch, which the other commands should not wait for.
    with uninterrupted():
        from mlir_rl.evaluation.evaluate import Protocol, evaluate_subject
        from mlir_rl.evaluation.subjects import benchmarks_for, find_subject

    subject = find_subject(options.subject, options.policy, options.timeout)
    if subject.names and options.measurements:
        raise MlirRLError(f"{options.subject}: it has one schedule a program, so --measurements does not apply")
    if (out := options.out) and (out.is_dir() or not os.access(out.parent, os.W_OK)):
        raise MlirRLError(f"{out}: it is a folder, or its folder is missing or read-only")
    sources = [Path(each) for each in (options.subject, options.subject.rpartition(":")[0], *(options.files or ()))]
    if out and out.exists() and any(each.is_file() and out.samefile(each) for each in sources):
        raise MlirRLError(f"{out}: it is what is being evaluated; choose another file for --out")
    benchmarks = benchmarks_for(
        subject, {key: getattr(options, key) for key in _SELECTING}, options.split, options.only
    )
    wanted = {name: name not in options.without for name in ("baselines", "pytorch")}
    protocol = Protocol(options.threads, options.measurements, options.seed, name=options.name, **wanted)
    with redirect_stdout(sys.stderr):  # where Ray's news of lost nodes would spoil the JSON
        evaluation = evaluate_subject(subject, benchmarks, protocol, measurer_for(options.measure, options.address))
    if options.json:
        print(evaluation.model_dump_json(indent=2))
    else:
        _print(evaluation)
    if out:
        evaluation.write(out)
    failed = [row.status != "ok" for row in evaluation.benchmarks]
    if any(failed) if subject.names else all(failed):
        sys.exit(FAILED)


def _print(evaluation: Evaluation) -> None:
    rows = [
        (
            row.name,
            row.status,
            duration(row.time_ns) if row.time_ns else "-",
            times(row.speedup),
            between(row.speedup_spread),
        )
        for row in evaluation.benchmarks
    ]
    print_table(("benchmark", "status", "time", "speedup", "spread"), rows)
    print_details(row.detail for row in evaluation.benchmarks)
    print(f"\nSpeedups of {evaluation.subject}: geometric means, with 95% confidence intervals")
    contenders = [name for name in evaluation.speedups["all"] if name != "pytorch"]
    families = [
        (
            family,
            means["subject"].count,
            *map(_mean, (*map(means.get, contenders), evaluation.pytorch_over_ours.get(family))),
        )
        for family, means in evaluation.speedups.items()
    ]
    print_table(("family", "programs", *contenders, f"PyTorch's time over ours, capped at {CAP:g}"), families)
    print("\nFailures: " + ", ".join(f"{name} {evaluation.speedups['all'][name].failures}" for name in contenders))


def _mean(mean: Mean | None) -> str:
    if mean is None:
        return times(None)
    interval = f" ({mean.low:.2f} to {mean.high:.2f})" if mean.low else ""
    return times(mean.geomean) + interval + (f", worst {times(mean.worst)}" if mean.worst else "")
