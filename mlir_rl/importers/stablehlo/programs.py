"""From StableHLO to programs."""

from collections.abc import Sequence

from mlir_rl.errors import ProgramError
from mlir_rl.importers.stablehlo.outline import ask_jaxlib
from mlir_rl.importers.tidying import tidied
from mlir_rl.ir.program import Program


def from_stablehlo(text: str) -> Program:
    """The module's `@main`, as from JAX's `jit(f).lower(*arguments).as_text()`."""
    return read_stablehlo(text, "stablehlo", "stablehlo")


def read_stablehlo(text: str, name: str, origin: str) -> Program:
    return tidied(ask_jaxlib("lowered", origin, text), name, origin)


def read_each(texts: Sequence[str], origins: Sequence[str]) -> list[Program | ProgramError]:
    """Many modules for the price of one importer's process. One that is no program gives its error."""
    programs: list[Program | ProgramError] = []
    for lowered, origin in zip(ask_jaxlib("each_lowered", "stablehlo", "", texts, origins), origins, strict=True):
        try:
            programs.append(lowered if isinstance(lowered, ProgramError) else tidied(lowered, origin, origin))
        except ProgramError as error:
            programs.append(error)
    return programs
