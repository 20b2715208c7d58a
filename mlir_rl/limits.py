"""How large a program may be, and what compiling and running it may take."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace

from mlir_rl.errors import MlirRLError


@dataclass
class Limits:
    """All are floats, so that 1e6 is accepted."""

    file_gib: float = 2.0
    ops: float = 200_000.0
    """MLIR ops of every kind, in the text and again once calls are inlined."""
    loops: float = 64.0
    """Of one op."""
    nesting: float = 200.0
    memory_gib: float = 12.0
    """For one run's buffers: inputs, results, their reference and the workspace."""
    compile_seconds: float = 60.0
    """Plus one second for each op."""
    run_seconds: float = 10.0
    """A schedule gets 30 times its root's time more; a root gets 50 ns for each operation more."""
    patience_seconds: float = 1.0
    """For a slowed core to recover, in a reported figure. A root waits 25% of this, and a reward at most 2%."""

    @classmethod
    def in_force(cls) -> "Limits":
        """Those that have been applied, or else the defaults and over them what the environment sets."""
        if applied := _APPLIED.get():
            return replace(applied)
        texts = {each.name: os.environ.get(variable(each.name), "").strip() for each in fields(cls)}
        return cls(**{name: _checked(variable(name), text) for name, text in texts.items() if text})

    @contextmanager
    def applied(self) -> Iterator[None]:
        """In force on this thread, for the length of a block. Child processes are handed them."""
        for name, value in vars(self).items():
            _checked(f"limits.{name}", value)
        token = _APPLIED.set(self)
        try:
            yield
        finally:
            _APPLIED.reset(token)


_APPLIED: ContextVar[Limits | None] = ContextVar("limits", default=None)


def variable(name: str) -> str:
    return f"MLIR_RL_LIMIT_{name.upper()}"


def how_to_raise(name: str) -> str:
    return f"{variable(name)} or limits.{name} raises it"


def _checked(name: str, given: str | float) -> float:
    try:
        value = float(given)
    except ValueError:
        value = math.nan
    if not 0 < value < 1e9:
        raise MlirRLError(f"{name} must be a number above 0 and below 1e9, not {given!r}")
    return value
