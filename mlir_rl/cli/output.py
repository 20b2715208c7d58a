"""What the commands share: their common arguments, and how they print."""

import argparse
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from mlir_rl.errors import MismatchError, MlirRLError, ScheduleError
from mlir_rl.machine import TARGETS, Target, host
from mlir_rl.measure.job import MachineGoneError, WorkerError
from mlir_rl.measure.meter import MEASURES
from mlir_rl.process import exit_on_interrupt, sigterm_interrupts
from mlir_rl.schedule.transformation import parse_number
from mlir_rl.units import between

BAD_INPUT = 2
FAILED = 1
_UNLIMITED_WIDTH = 10_000


class FailedRunError(MlirRLError):
    """The input was good, and yet there is no result."""


@contextmanager
def exit_on_bad_input() -> Iterator[None]:
    try:
        with exit_on_interrupt(), sigterm_interrupts():
            yield
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; Python would try to flush again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(FAILED)
    except MlirRLError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(
            FAILED if isinstance(error, FailedRunError | MachineGoneError | MismatchError | WorkerError) else BAD_INPUT
        )
    except OSError as error:  # a full disk, say, under a library that writes for us
        print(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}", file=sys.stderr)
        sys.exit(FAILED)


def add_program_arguments(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    parser.add_argument("file", nargs="?" if optional else None, help="a linalg program, as .mlir text")
    parser.add_argument("--entry", help="the function to use, where there are several")


def add_kernel_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=count, default=1)
    parser.add_argument("--out", type=Path, metavar="DIR", help="export the schedule, its MLIR, an object and a header")
    parser.add_argument("--target", type=str.lower, choices=TARGETS, help="the CPU to export for; default: this one")


def export_target(options: argparse.Namespace) -> Target:
    if options.target and not options.out:
        raise MlirRLError(f"--target {options.target} is for an export; give its folder with --out")
    return Target(TARGETS[options.target] if options.target else host(), options.threads)


def add_measure_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--measure", type=str.lower, choices=MEASURES, default="local", help="where the workers are")
    parser.add_argument("--address", metavar="HOST:PORT", help="of the Ray cluster; default: start a local one")


def count(text: str) -> int:
    """An argparse type: a whole number of at least 1."""
    try:
        return parse_number(text.strip().lower(), 1)
    except ScheduleError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2))


def print_spread(spread: Sequence[float] | None, detail: str) -> None:
    """What to keep in mind about a speedup."""
    print(f"spread: {between(spread)} among the turns" if spread else "spread: unknown, from one turn")
    print_details([detail])


def print_details(details: Iterable[str | None]) -> None:
    for detail in filter(None, details):
        print(f"note: {detail}")


def print_export(folder: Path, no_script_because: str | None) -> None:
    print(f"exported to {folder}" + (f", with no transform script: {no_script_because}" if no_script_because else ""))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are plain text, and are never cut short. The first column is aligned left."""
    table = Table(box=None, pad_edge=False)
    for number, title in enumerate(header):
        table.add_column(title, justify="right" if number else "left")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    Console(width=_UNLIMITED_WIDTH).print(table)
