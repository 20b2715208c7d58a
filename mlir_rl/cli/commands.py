"""The commands other than `train`, and their parser."""

import argparse
from collections.abc import Sequence

from mlir_rl.cli import cache, dataset, evaluate, import_, inspect, optimize, record, report, run, split
from mlir_rl.cli.output import exit_on_bad_input

_COMMANDS = {
    "inspect": inspect,
    "run": run,
    "optimize": optimize,
    "record": record,
    "import": import_,
    "split": split,
    "evaluate": evaluate,
    "report": report,
    "dataset": dataset,
    "cache": cache,
}


def run_command(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="mlir-rl", description="Schedule MLIR linalg programs for the CPU.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(execute=module.execute)
    commands.add_parser("train", help="Train a policy. Takes Hydra's arguments, such as seed=1.")
    options = parser.parse_args(arguments)
    with exit_on_bad_input():
        options.execute(options)
