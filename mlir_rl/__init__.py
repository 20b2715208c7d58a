"""Reinforcement learning for scheduling MLIR linalg programs. Importing this registers the environments."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mlir_rl import registry
from mlir_rl.errors import MlirRLError

if TYPE_CHECKING:
    from mlir_rl.compiler.kernel import compile
    from mlir_rl.ir.program import Program
    from mlir_rl.schedule.schedule import Schedule
    from mlir_rl.tuning.optimize import optimize

__all__ = ["MlirRLError", "Program", "Schedule", "compile", "optimize"]

# Loaded on first use, since MLIR takes half a second to import.
_MODULES = {
    "Program": "ir.program",
    "Schedule": "schedule.schedule",
    "compile": "compiler.kernel",
    "optimize": "tuning.optimize",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


registry.register()
