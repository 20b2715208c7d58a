"""From StableHLO to programs."""

from mlir_rl.importers.stablehlo.outline import ask_jaxlib
from mlir_rl.importers.tidying import tidied
from mlir_rl.ir.program import Program


def from_stablehlo(text: str) -> Program:
    """The module's `@main`, as from JAX's `jit(f).lower(*arguments).as_text()`."""
    return read_stablehlo(text, "stablehlo", "stablehlo")


def read_stablehlo(text: str, name: str, origin: str) -> Program:
    return tidied(ask_jaxlib("lowered", origin, text), name, origin)
