"""Choosing inputs that make a check mean something, and comparing outputs with the root's."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from mlir_rl.compiler.buffers import Array, Recipe, seeded
from mlir_rl.ir.compute import Loop
from mlir_rl.ir.program import Program

_PLAIN = Recipe(signed=True)
_POSITIVE = Recipe(signed=False)
_LIKE_WEIGHTS = Recipe(signed=True, like_weights=True)
_UNFADING = Recipe(signed=True, like_weights=True, scale=2.3)
"""Keeps a signal's size through a matrix and a ReLU."""
_LAST_RESORTS = (
    Recipe(signed=False, like_weights=True, largest_integer=2),
    Recipe(signed=False, like_weights=True, scale=0.05, largest_integer=1),
    Recipe(signed=False, scale=16.0, largest_integer=100),
)
MOST_USEFUL = 3
_FEW_ELEMENTS = 16
_CHUNK = 1 << 15
_EPSILON = {"f16": 2.0**-10, "bf16": 2.0**-7, "f32": 2.0**-23, "f64": 2.0**-52}
_LOOSEST = 0.05


def recipes(program: Program) -> list[Recipe]:
    """The ways to draw inputs, the most telling first."""
    reductions = sum(_reduction_length(op.loops) > 1 for op in program.operations.values())
    order = [_LIKE_WEIGHTS, _PLAIN] if reductions > 1 else [_PLAIN, _LIKE_WEIGHTS]
    # Signed terms can cancel, and a few outputs are too few to tell how large those terms were.
    few = reductions and all(math.prod(buffer.shape) < _FEW_ELEMENTS for buffer in program.signature.results)
    return [*([_POSITIVE, *order] if few else [*order, _POSITIVE]), *_LAST_RESORTS]


def draw_inputs(program: Program, recipe: Recipe) -> list[Array]:
    signature = program.signature
    chosen = [recipe] * len(signature.inputs)
    if recipe == _LIKE_WEIGHTS and signature.weights:
        # A signal that fades from layer to layer would hide a fault in the first ones.
        is_matrix = (sum(size > 1 for size in buffer.shape) > 1 for buffer in signature.weights)
        chosen = [_PLAIN] * len(signature.arguments) + [_UNFADING if each else recipe for each in is_matrix]
    inputs = [seeded(buffer, seed, chosen[seed]) for seed, buffer in enumerate(signature.inputs)]
    for array in inputs:
        if program.looks_up and array.dtype.kind in "iu":
            array &= 1  # within any table of two rows or more
    return inputs


def usefulness(outputs: Sequence[Array]) -> int:
    """How much a check against `outputs` proves: from nothing at 0 to `MOST_USEFUL`."""
    if any(np.isnan(output).any() or not np.isfinite(output).any() for output in outputs if output.size):
        return 0
    if not all(np.isfinite(output).all() for output in outputs):
        return 1
    varied = (output.min() != output.max() if output.size > 1 else output.any() for output in outputs if output.size)
    return MOST_USEFUL if all(varied) else 2


def poison(array: Array) -> None:
    """Fill with NaN, or with a large integer, so that an element left unwritten shows."""
    array.reshape(-1).view(np.uint8).fill(0xFF if array.dtype.kind == "f" or array.dtype == np.uint8 else 0xA5)


def tolerance(program: Program) -> float:
    """The relative error allowed. Rounding errors of a reordered sum grow like the square root of its length."""
    operations = program.operations.values()
    longest = max(_reduction_length(op.loops) for op in operations)
    elements = {access.type for op in operations for access in (*op.loads, *op.stores)}
    epsilon = max((_EPSILON[element] for element in elements & _EPSILON.keys()), default=_EPSILON["f32"])
    return min(_LOOSEST, epsilon * (64 + 8 * math.sqrt(longest)) * math.sqrt(len(operations)))


def typical_size(array: Array) -> float:
    """The root mean square of the finite elements."""
    squares = sum(np.square(chunk[np.isfinite(chunk)], dtype=np.float64).sum() for chunk in _chunks(array))
    return math.sqrt(squares / max(1, array.size))


def mismatch(got: Array, want: Array, relative: float, typical: float) -> str | None:
    """Where `got` first differs from `want` by more than `relative * (|want| + typical)`. Integers must be equal."""
    for number, (ours, right) in enumerate(zip(_chunks(got), _chunks(want), strict=True)):
        if want.dtype.kind == "f":
            with np.errstate(invalid="ignore", over="ignore"):
                good = np.abs(ours - right) - relative * np.abs(right) <= relative * typical
            good |= ours == right
        else:
            good = ours.view(f"u{want.itemsize}") == right.view(f"u{want.itemsize}")
        if not good.all():
            first = int(np.argmin(good))
            where = [int(index) for index in np.unravel_index(number * _CHUNK + first, want.shape)]
            return f"element {where} is {ours[first]}, and the root gives {right[first]}"
    return None


def _chunks(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def _reduction_length(loops: Sequence[Loop]) -> int:
    return math.prod(loop.extent for loop in loops if loop.reduction)
