"""What an importer's process hands back. This module loads no MLIR."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

_DIALECTS = ("affine", "arith", "bufferization", "cf", "complex", "func", "linalg", "math", "memref", "scf", "tensor")


class Lowered(NamedTuple):
    code: str
    """A linalg module with a `@main`."""
    weights: dict[str, NDArray[Any]]
    """The values of its last arguments, in order."""
    example: tuple[tuple[NDArray[Any], ...], tuple[NDArray[Any], ...]] | None = None
    """Some arguments, and the framework's results for them."""
    borrowed: bool = False
    """Whether the program may share the weights' memory, since whoever made it watches them for changes."""


def is_lowered(op_name: str) -> bool:
    return op_name == "builtin.module" or op_name.partition(".")[0] in _DIALECTS
