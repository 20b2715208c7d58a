"""A program as the one call that a library would make for it."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from mlir_rl.ir.expr import Access, Apply, Constant

if TYPE_CHECKING:
    from mlir_rl.ir.operation import Operation
    from mlir_rl.ir.program import Program

_WINDOWED = {
    "linalg.conv_2d_nchw_fchw": "conv",
    "linalg.conv_2d_nhwc_hwcf": "conv",
    "linalg.depthwise_conv_2d_nchw_chw": "depthwise_conv",
    "linalg.depthwise_conv_2d_nhwc_hwc": "depthwise_conv",
    "linalg.pooling_nchw_max": "max_pool",
    "linalg.pooling_nhwc_max": "max_pool",
}


@dataclass(frozen=True)
class Problem:
    kind: str
    element: str = "f32"
    inputs: tuple[tuple[int, ...], ...] = ()
    output: tuple[int, ...] = ()
    accumulates: bool = False
    """Whether the result is added to a last argument."""
    layout: str = ""
    window: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()

    def nchw(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape if self.layout == "nchw" else (shape[0], shape[3], shape[1], shape[2])


def recognize(program: Program) -> Problem | None:
    """None unless the program is one matmul, convolution, max pooling, add or ReLU, with at most a fill before it."""
    *fills, op = program.operations.values()
    if len(fills) > 1 or any(fill.operation_name != "linalg.fill" for fill in fills) or not op.compute:
        return None
    (store, *others), reduces = op.stores, bool(op.compute.updates)
    inputs = op.loads[:-1] if reduces else op.loads
    shapes = tuple(access.tensor.shape for access in inputs)
    problem = Problem("", store.type, shapes, store.tensor.shape, accumulates=reduces and not fills)
    if others or any(access.type != store.type for access in inputs):
        return None
    if op.operation_name in _WINDOWED:
        return _windowed(replace(problem, kind=_WINDOWED[op.operation_name]), op)
    loops = [[index.loop for index in access.indices] for access in inputs]
    if op.operation_name.endswith("matmul") and loops in ([[0, 2], [2, 1]], [[0, 1, 3], [0, 3, 2]]):
        return replace(problem, kind="matmul")
    if reduces or any(access.indices != store.indices for access in inputs):
        return None
    match op.compute.results[0]:
        case Apply("arith.addf", (Access(), Access())) if len(inputs) == 2:
            return replace(problem, kind="add")
        case Apply("arith.maximumf" | "arith.maxnumf", (Access(), Constant(zero))) if re.match(r"0\.0+e\+00 ", zero):
            return replace(problem, kind="relu")
    return None


def _windowed(problem: Problem, op: Operation) -> Problem:
    layout = "nchw" if "nchw" in op.operation_name else "nhwc"
    spatial = op.loads[0].indices[2:] if layout == "nchw" else op.loads[0].indices[1:3]
    terms = [sorted(index.strides.items()) for index in spatial]  # the output's loop, then the window's
    return replace(
        problem,
        layout=layout,
        window=tuple(op.loops[inner].extent for _, (inner, _) in terms),
        strides=tuple(stride for (_, stride), _ in terms),
        dilations=tuple(dilation for _, (_, dilation) in terms),
    )
