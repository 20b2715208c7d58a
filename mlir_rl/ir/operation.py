"""The features of one linalg op."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from mlir_rl.ir.compute import Compute, Loop
from mlir_rl.ir.expr import Access, Tensor

ARITHMETIC = ("+", "-", "*", "/", "exp", "other")
FAMILIES = ("matmul", "batch_matmul", "conv", "depthwise_conv", "pooling", "reduction", "elementwise")


@dataclass(frozen=True, eq=False)
class Operation:
    tag: str
    operation_name: str
    loops: tuple[Loop, ...]
    loads: tuple[Access, ...]
    stores: tuple[Access, ...]
    op_count: Mapping[str, int]
    """Arithmetic in one iteration, by the keys in `ARITHMETIC`."""
    producers: tuple[str, ...]
    consumers: tuple[str, ...]
    operands: tuple[Tensor, ...]
    """The op's operands, then the outer values that its body uses."""
    inits: tuple[Tensor, ...]
    """The operands that its outputs start from."""
    block: int
    """Ops with the same number stand in the same MLIR block."""
    on_tensors: bool
    compute: Compute | None
    """None when the op cannot be scheduled; `obstacle` then says why."""
    obstacle: str | None
    fused: bool
    """Whether it is part of the next op from the start, as in a block that was cut from a scheduled network."""

    @property
    def iterations(self) -> int:
        return math.prod(loop.extent for loop in self.loops)

    @property
    def flops(self) -> int:
        return self.iterations * sum(self.op_count.values())

    @property
    def family(self) -> str:
        """One of `FAMILIES`, told from the accesses, so that a generic matmul is a matmul too."""
        reductions = {loop for loop, (_, reduction) in enumerate(self.loops) if reduction}
        if not reductions:
            return "elementwise"
        inputs = [load for load in self.loads if load.loops & reductions]
        windowed = any(len(index.strides) > 1 for load in inputs for index in load.indices)
        if len(inputs) < 2 or not self.op_count["*"]:
            return "pooling" if windowed else "reduction"
        batched = bool(frozenset.intersection(*(load.loops for load in inputs)) - reductions)
        if windowed:
            return "depthwise_conv" if batched else "conv"
        return "batch_matmul" if batched else "matmul"

    @property
    def operation_type(self) -> str:
        """MLIR RL's coarser kinds: matmul, conv, pooling, add or generic."""
        if self.operation_name == "linalg.add":
            return "add"
        kind = self.family.removeprefix("batch_").removeprefix("depthwise_")
        named = self.operation_name != "linalg.generic"
        return kind if named and kind in ("matmul", "conv", "pooling") else "generic"
