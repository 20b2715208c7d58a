"""Time the root of each program in a folder, and write the JSON of root times."""

import argparse
import json
import os
from pathlib import Path

from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.benchmarks.roots import record
from mlir_rl.benchmarks.sources import from_folder, listed_file
from mlir_rl.benchmarks.times_file import DEFAULT_NAME, read_entries
from mlir_rl.cli.output import print_json, print_table
from mlir_rl.errors import MlirRLError
from mlir_rl.files import write_text
from mlir_rl.measure.meter import Meter
from mlir_rl.units import duration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a folder of .mlir files")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--out", type=Path, metavar="FILE", help=f"where to write; by default DIR/{DEFAULT_NAME}")
    where.add_argument("--update", type=Path, metavar="FILE", help="time only what FILE lists, and rewrite it")


def execute(options: argparse.Namespace) -> None:
    folder: Path = options.folder
    path: Path = options.update or options.out or folder / DEFAULT_NAME
    listed = read_entries(path) if options.update or os.path.exists(path) else {}
    if options.update:
        benchmarks = [Benchmark(name, listed_file(folder, name, path)) for name in listed]
    else:
        benchmarks = from_folder(folder)
    if not os.access(path.parent, os.W_OK):
        raise MlirRLError(f"{path}: its folder is missing or read-only; choose another place with --out")
    with Meter(workers=1) as meter:
        times = record(benchmarks, meter, afresh=True)
    write_text(path, json.dumps(listed | times, indent=2) + "\n")
    if options.json:
        print_json(times)
    else:
        print_table(("benchmark", "root"), ((name, duration(time)) for name, time in times.items()))
        print(f"Wrote {path}")
