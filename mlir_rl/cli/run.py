"""Compile a program under a schedule, check it against the reference, and time it in turns with the root."""

import argparse
import sys

from mlir_rl.cli.output import (
    FAILED,
    add_kernel_arguments,
    add_program_arguments,
    export_target,
    print_export,
    print_json,
    print_spread,
    print_table,
)
from mlir_rl.compiler.export import export
from mlir_rl.compiler.op_counts import op_count_diff
from mlir_rl.env.rewards import speedup
from mlir_rl.errors import ProgramError
from mlir_rl.ir.program import Program
from mlir_rl.machine import Target, host
from mlir_rl.measure.meter import Meter
from mlir_rl.schedule.schedule import Plan, Schedule
from mlir_rl.units import duration, times


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(parser)
    parser.add_argument("--schedule", default="", metavar="TEXT", help="without one, the root runs alone")
    add_kernel_arguments(parser)


def execute(options: argparse.Namespace) -> None:
    program = Program.from_file(options.file, options.entry)
    plan = Plan.of(program, Schedule.parse(options.schedule))
    target = export_target(options)
    with Meter(workers=1) as meter:
        measurement = meter.compare(plan, options.threads).result()
    if measurement.status == "out_of_memory" and not measurement.root_ns:
        raise ProgramError(measurement.detail)
    diff = op_count_diff(plan, Target(host(), options.threads)) if measurement.status == "ok" else ()
    ratio = speedup(measurement, measurement.root_ns)
    no_script = export(plan, target, options.out) if options.out and measurement.status == "ok" else None
    if options.json:
        print_json(
            {
                "benchmark": program.name,
                "status": measurement.status,
                "detail": measurement.detail,
                "schedule": str(plan.schedule),
                "exec_time_ns": measurement.time_ns,
                "root_time_ns": measurement.root_ns,
                "speedup": ratio,
                "speedup_spread": measurement.spread,
                "op_count_diff": diff,
                "no_transform_script_because": no_script,
            }
        )
    elif measurement.time_ns and measurement.root_ns:
        print(f"status: ok\nschedule: {plan.schedule}")
        print(f"time: {duration(measurement.time_ns)} ({program.flops / measurement.time_ns:.3g} GFLOP/s)")
        print(f"root: {duration(measurement.root_ns)}\nspeedup: {times(ratio)}")
        print_spread(measurement.spread, measurement.detail)
        print()
        print_table(("op", "count", "change"), diff)
        if options.out:
            print_export(options.out, no_script)
    else:
        print(f"status: {measurement.status}\n{measurement.detail}")
    if measurement.status != "ok":
        sys.exit(FAILED)
