"""Reinforcement learning for scheduling MLIR linalg programs. Importing this registers the environments."""

import os
import sys
from contextlib import nullcontext
from importlib import import_module
from typing import TYPE_CHECKING, Any

from mlir_rl import process
from mlir_rl.errors import BudgetSpentError, MlirRLError

if TYPE_CHECKING:
    from mlir_rl.agent.pretrained import load_policy
    from mlir_rl.compiler.kernel import compile
    from mlir_rl.env.graph import GraphObservation
    from mlir_rl.env.text.environment import TextEnv
    from mlir_rl.evaluation.evaluate import evaluate
    from mlir_rl.importers.einsum import from_einsum
    from mlir_rl.importers.pytorch.exporting import from_torch
    from mlir_rl.importers.stablehlo.programs import from_stablehlo
    from mlir_rl.ir.program import Program
    from mlir_rl.runtime.kernel import load
    from mlir_rl.schedule.custom import Action
    from mlir_rl.schedule.schedule import Schedule
    from mlir_rl.tuning.optimize import optimize

__all__ = [
    "Action",
    "BudgetSpentError",
    "GraphObservation",
    "MlirRLError",
    "Program",
    "Schedule",
    "TextEnv",
    "compile",
    "evaluate",
    "from_einsum",
    "from_stablehlo",
    "from_torch",
    "load",
    "load_policy",
    "optimize",
]

# Loaded on first use, since MLIR takes half a second to import.
_MODULES = {
    "Action": "schedule.custom",
    "GraphObservation": "env.graph",
    "Program": "ir.program",
    "Schedule": "schedule.schedule",
    "TextEnv": "env.text.environment",
    "compile": "compiler.kernel",
    "evaluate": "evaluation.evaluate",
    "from_einsum": "importers.einsum",
    "from_stablehlo": "importers.stablehlo.programs",
    "from_torch": "importers.pytorch.exporting",
    "load": "runtime.kernel",
    "load_policy": "agent.pretrained",
    "optimize": "tuning.optimize",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


# The command's script imports this before any of its own code can take care of Ctrl-C.
_is_command = os.path.basename(sys.argv[0] if sys.argv else "") == "mlir-rl"
with process.exit_on_interrupt() if _is_command else nullcontext(), process.uninterrupted():
    from mlir_rl import registry

    registry.register()
