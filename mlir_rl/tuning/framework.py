"""Checking a kernel against the framework that its program was imported from."""

import numpy as np

from mlir_rl.compiler.kernel import Kernel
from mlir_rl.errors import MismatchError
from mlir_rl.ir.program import Program
from mlir_rl.ir.weights import Example
from mlir_rl.measure.checking import loosened, mismatch, roughly
from mlir_rl.reference.floats import epsilon
from mlir_rl.reference.frame import UndecidedError
from mlir_rl.reference.interpreter import Interpreter
from mlir_rl.reference.interval import Array, Interval, is_float
from mlir_rl.reference.nodes import NoRuleError

_CLOSE_ULPS, _MOST_CLOSE = 256, 2e-3
"""Results within that many units in the last place, and that part of their size, need no error analysis. The
units grow with the square root of the number of sums, whose errors are independent."""
_INPUT_ULPS = 2
"""A framework may round elsewhere than the program does, which has the effect of moving the inputs a little."""


def check_against_framework(kernel: Kernel, example: Example, slack: float) -> None:
    """On the real weights and the example inputs. `slack` is that of Winograd's convolution."""
    program, returned = kernel.program, kernel(*example.arguments)
    results = list(returned) if isinstance(returned, tuple) else [returned]
    sums = sum(op.family != "elementwise" for op in program.operations.values())
    ulps = _CLOSE_ULPS * max(1, slack, sums**0.5)
    right = [roughly(each, lambda unit: min(ulps, _MOST_CLOSE / unit)) for each in example.results]
    if mismatch(results, right) is None:
        return
    radii = zip(right, _radii(program, example), strict=True)
    wider = [Interval(each.value, np.asarray(each.spread + radius)) for each, radius in radii]
    if difference := mismatch(results, loosened(wider, slack), "PyTorch"):
        difference += "; try winograd=False" * bool(slack)
        raise MismatchError(f"{program.origin}: the kernel does not match PyTorch on the example inputs: {difference}")


def _radii(program: Program, example: Example) -> list[Array]:
    """How far rounding can move each result on these inputs."""
    weights = program.load_weights()
    inputs: list[Array | Interval] = [_blurred(argument) for argument in example.arguments]
    for buffer in program.signature.weights:
        inputs.append(weights[buffer.name] if buffer.name else np.zeros(buffer.shape, buffer.dtype))
    try:
        return [result.spread for result in Interpreter(program).run(inputs).results]
    except (NoRuleError, UndecidedError):
        return [roughly(result).spread for result in example.results]


def _blurred(argument: Array) -> Interval:
    """Whole numbers stay exact, since a mask is made of them."""
    if not is_float(argument.dtype):
        return Interval(argument)
    wide = argument.astype(np.float64)
    fractional = np.isfinite(wide) & (wide != np.rint(wide))
    return Interval(argument, np.where(fractional, _INPUT_ULPS * epsilon(argument.dtype) * np.abs(wide), 0))
