"""A program as the one call that a library would make for it."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from mlir_rl.ir.expr import Access, Apply, Constant
from mlir_rl.runtime.dtypes import dtype_of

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
_MATMUL_LOOPS = ([[0, 2], [2, 1], [0, 1]], [[0, 1, 3], [0, 3, 2], [0, 1, 2]])
_OTHER_WORK = re.compile(
    r"\b(scf|affine|cf)\.\w+ |\btensor\.(pad|concat|generate|insert\w*|extract\w*) |\bmemref\.(subview|store) "
)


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
    if not 1 <= len(program.operations) <= 2:
        return None
    *fills, op = program.operations.values()
    if not op.compute or len(op.stores) != 1 or any(fill.operation_name != "linalg.fill" for fill in fills):
        return None
    (store,), reduces = op.stores, bool(op.compute.updates)
    inputs = op.loads[:-1] if reduces else op.loads
    shapes = tuple(access.tensor.shape for access in inputs)
    problem = Problem("", store.type, shapes, store.tensor.shape, accumulates=reduces and not fills)
    if any(access.type != store.type for access in inputs) or not _is_whole_program(problem, program, op):
        return None
    if reduces and fills and _fill_value(fills[0]) != _start_of(op):
        return None
    if op.operation_name in _WINDOWED:
        return _windowed(replace(problem, kind=_WINDOWED[op.operation_name]), op)
    loops = [[index.loop for index in access.indices] for access in (*inputs, store)]
    if op.operation_name.endswith("matmul") and loops in _MATMUL_LOOPS:
        return replace(problem, kind="matmul")
    if reduces or any((access.indices, access.tensor.shape) != (store.indices, problem.output) for access in inputs):
        return None
    match op.compute.results[0]:
        case Apply("arith.addf", (Access() as left, Access() as right)) if len(inputs) == 2 and left != right:
            return replace(problem, kind="add")
        case Apply("arith.maximumf" | "arith.maxnumf", (Access(), Constant() as floor)) if len(inputs) == 1:
            return replace(problem, kind="relu") if _value(floor) == 0 else None
    return None


def _is_whole_program(problem: Problem, program: Program, op: Operation) -> bool:
    """Whether the op takes the program's own buffers and gives its result, with no pad, slice or cast around it."""
    signature = program.signature
    results = [(buffer.shape, buffer.element) for buffer in signature.results]
    given = Counter((buffer.shape, buffer.element) for buffer in signature.inputs)
    taken = Counter((shape, problem.element) for shape in (*problem.inputs, *[problem.output] * problem.accumulates))
    fed_by_fill = any(
        store.tensor == load.tensor
        for fill in program.operations.values()
        for store in fill.stores
        for load in op.loads[: len(problem.inputs)]
        if fill is not op
    )
    computes_outside = _OTHER_WORK.search(program.kernel_code)
    return results == [(problem.output, problem.element)] and taken <= given and not (fed_by_fill or computes_outside)


def _fill_value(fill: Operation) -> float | None:
    value = fill.compute.results[0] if fill.compute else None
    return _value(value) if isinstance(value, Constant) else None


def _start_of(op: Operation) -> float:
    """What a library starts the op's result from."""
    return -math.inf if _WINDOWED.get(op.operation_name) == "max_pool" else 0


def _value(constant: Constant) -> float | None:
    text = constant.attribute.partition(" ")[0]
    if text.startswith("0x"):  # MLIR writes the bits of what has no short decimal form
        dtype = dtype_of(constant.type)
        return float(np.array(int(text, 16), f"u{dtype.itemsize}").view(dtype))
    return None if text in ("true", "false") else float(text)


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
