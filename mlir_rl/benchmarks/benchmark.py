"""A named program that is read when it is first needed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mlir_rl.ir.program import Program


@dataclass(frozen=True)
class SuppliedTime:
    time_ns: float
    json_file: Path


@dataclass(frozen=True, eq=False)
class Benchmark:
    name: str
    source: str | Path | Program | Callable[[], Program]
    """MLIR text, the file that holds it, the program, or a function that makes it."""
    supplied: SuppliedTime | None = None

    @cached_property
    def program(self) -> Program:
        if isinstance(self.source, Program):
            return self.source
        if callable(self.source):
            return self.source()
        if isinstance(self.source, Path):
            return Program.from_file(self.source)
        return Program.from_text(self.source, name=self.name)
