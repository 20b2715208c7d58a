"""Write one HTML page, and its figures as CSV, that compares runs and evaluations."""

import argparse
from pathlib import Path

from mlir_rl.cli.output import print_json
from mlir_rl.files import make_folder
from mlir_rl.process import uninterrupted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = "a run's folder, a JSON file of `evaluate`, or a folder of either"
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help=kinds)
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: report, in or beside the first PATH")


def execute(options: argparse.Namespace) -> None:
    # These import torch, which the other commands should not wait for.
    with uninterrupted():
        from mlir_rl.evaluation.report import write_report
        from mlir_rl.evaluation.runs import files_in, runs_in

    for path in options.paths:
        files_in(path)  # a mistyped one should leave no folder behind
    first = options.paths[0]
    out = options.out or (first if first.is_dir() else first.parent) / "report"
    make_folder(out)  # before any run is evaluated, which takes minutes
    files = write_report(runs_in(options.paths), out)
    if options.json:
        print_json([str(file) for file in files])
    else:
        print(*(f"Wrote {file}" for file in files), sep="\n")
