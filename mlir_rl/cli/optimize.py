"""Search for the fastest schedule of a program, and check it."""

import argparse
import sys
from contextlib import redirect_stdout

from mlir_rl.cli.output import (
    add_kernel_arguments,
    add_measure_arguments,
    add_program_arguments,
    count,
    export_target,
    print_export,
    print_json,
    print_spread,
)
from mlir_rl.compiler.export import export, prepare_folder
from mlir_rl.ir.program import Program
from mlir_rl.machine import Target
from mlir_rl.measure.meter import Meter, measurer_for
from mlir_rl.schedule.schedule import Plan
from mlir_rl.search.methods import GUIDED, METHODS
from mlir_rl.tuning.cross import answer_for
from mlir_rl.tuning.optimize import guide_for, menu_for, optimize
from mlir_rl.tuning.peak import gibps, measure_peak
from mlir_rl.units import duration, times


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(parser)
    add_kernel_arguments(parser)
    parser.add_argument("--budget", type=float, default=30, metavar="SECONDS", help="default: 30; 0 for no search")
    parser.add_argument("--measurements", type=count, metavar="N", help="also stop after this many schedules")
    parser.add_argument("--method", type=str.lower, choices=METHODS, default=GUIDED, help="default: guided")
    parser.add_argument("--policy", metavar="PATH", help="a checkpoint or its run's folder; default: the shipped one")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-winograd", dest="winograd", action="store_false", help="keep convolutions to plain sums")
    add_measure_arguments(parser)


def execute(options: argparse.Namespace) -> None:
    program, threads = Program.from_file(options.file, options.entry), options.threads
    target = export_target(options)
    if options.out:
        prepare_folder(options.out)
    if options.target:
        _export_for(target, program, options)
        return
    names = ("policy", "method", "measurements", "seed", "measure", "address", "winograd")
    settings = {key: getattr(options, key) for key in names}
    with redirect_stdout(sys.stderr):  # where Ray's news of lost nodes would spoil the JSON
        result = optimize(program, options.budget, threads, **settings)
        root_ns = result.root_time_ns
    no_script = export(Plan.of(program, result.schedule), target, options.out) if options.out else None
    with Meter(workers=1, make_measurer=measurer_for(options.measure, options.address)) as meter:
        peak = measure_peak(program, threads, meter)
    rates = {
        "GFLOP/s": (program.flops / result.time_ns, peak.gflops),
        "GiB/s": (gibps(program, result.time_ns), peak.gibps),
    }
    if options.json:
        print_json(
            {
                "benchmark": program.name,
                "status": "ok",
                "detail": result.detail,
                "schedule": str(result.schedule),
                "time_ns": result.time_ns,
                "root_time_ns": root_ns,
                "speedup": result.speedup,
                "speedup_spread": result.speedup_spread,
                "measurements": result.measurements,
                "interrupted": result.interrupted,
                "gflops": rates["GFLOP/s"][0],
                "peak_gflops": peak.gflops,
                "gibps": rates["GiB/s"][0],
                "peak_gibps": peak.gibps,
                "no_transform_script_because": no_script,
            }
        )
        return
    unit, (rate, most) = max(rates.items(), key=lambda item: item[1][0] / item[1][1])  # the nearer roof
    print(f"schedule: {result.schedule}")
    ending = ", interrupted" if result.interrupted else ""
    print(f"time: {duration(result.time_ns)}, checked; the best of {result.measurements}{ending}")
    print(f"root: {duration(root_ns)}\nspeedup: {times(result.speedup)}")
    print_spread(result.speedup_spread, result.detail)
    print(f"rate: {rate:.3g} {unit}, {rate / most:.0%} of this machine's measured peak of {most:.3g}")
    if options.out:
        print_export(options.out, no_script)


def _export_for(target: Target, program: Program, options: argparse.Namespace) -> None:
    menu, guide = menu_for(target.threads, options.winograd), guide_for(options.method, options.policy)
    plan = answer_for(program, target.machine, menu, guide, options.seed)
    no_script = export(plan, target, options.out)
    detail = f"this is the first answer for {options.target}, with no search; it was checked as compiled for this CPU"
    if options.json:
        facts = {"benchmark": program.name, "status": "ok", "detail": detail, "schedule": str(plan.schedule)}
        print_json(facts | {"target": options.target, "no_transform_script_because": no_script})
        return
    print(f"schedule: {plan.schedule}\nnote: {detail}")
    print_export(options.out, no_script)
