"""Split functions. Each deals ops out to blocks, and lists those so that none needs a later one."""

from collections.abc import Callable, Sequence

from mlir_rl.errors import MlirRLError
from mlir_rl.importers.stablehlo.outline import Operation


def linear_split(
    operations: Sequence[Operation], block_lim: int = 1024, separator: str | Callable[[Operation], bool] | None = None
) -> list[list[Operation]]:
    """Runs of up to `block_lim` ops. A collective stands alone, and so does an op that `separator` picks.

    That is a test, or an op's name, such as `convolution` or `dot`, which takes in `dot_general`.
    """
    if not isinstance(block_lim, int) or block_lim < 1:
        raise MlirRLError(f"block_lim must be a whole number of at least 1, not {block_lim!r}")
    blocks: list[list[Operation]] = [[]]
    for op in operations:
        if op.communicates or _picks(separator, op):
            blocks += [[op], []]
        elif len(blocks[-1]) < block_lim:
            blocks[-1].append(op)
        else:
            blocks.append([op])
    return [block for block in blocks if block]


def individual_split(operations: Sequence[Operation]) -> list[list[Operation]]:
    return [[op] for op in operations]


def _picks(separator: str | Callable[[Operation], bool] | None, op: Operation) -> bool:
    if not isinstance(separator, str):
        return separator is not None and separator(op)
    name = op.name.partition(".")[2]
    return separator.strip().lower() in (op.name, name, name.removesuffix("_general"))
