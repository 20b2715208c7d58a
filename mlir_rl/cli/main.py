"""The `mlir-rl` command. It imports nothing slow until Ctrl-C is taken care of."""

import sys
import warnings
from collections.abc import Sequence

from mlir_rl.process import exit_on_interrupt, uninterrupted


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if arguments[:1] == ["train"]:
        sys.argv = [f"{sys.argv[0]} train", *arguments[1:]]
        train()
        return
    with exit_on_interrupt():
        with uninterrupted():
            from mlir_rl.cli.commands import run_command
        run_command(arguments)


def train() -> None:
    with exit_on_interrupt():
        with uninterrupted():
            from mlir_rl.cli.train import main  # imports torch, which no other command should wait for
        main()
