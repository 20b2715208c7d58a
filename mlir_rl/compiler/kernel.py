"""A compiled program as a Python function."""

import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlir_rl.compiler.buffers import Array, Recipe, aligned_empty, seeded
from mlir_rl.compiler.executable import Executable
from mlir_rl.errors import MlirRLError
from mlir_rl.ir.program import Program
from mlir_rl.ir.signature import Buffer
from mlir_rl.schedule.schedule import Plan, Schedule


def compile(program: Program, schedule: Schedule | str | None = None, threads: int = 1) -> "Kernel":
    """Compile `program` in this process. Without a schedule, this is the root."""
    if not isinstance(threads, int) or threads < 1:
        raise MlirRLError(f"threads must be a whole number of at least 1, not {threads!r}")
    plan = Plan.of(program, Schedule.parse(schedule) if isinstance(schedule, str) else schedule)
    return Kernel(plan, threads)


class Kernel:
    """Takes the entry's arguments, as NumPy arrays or torch tensors, and changes none of them.

    Returns the entry's results, less a timer, then a copy of each memref argument that the program writes. Several
    come as a tuple, and torch in gives torch out. `out=` takes buffers to fill instead of new ones.
    """

    def __init__(self, plan: Plan, threads: int) -> None:
        self.program = plan.state.program
        self.schedule = plan.schedule
        self.threads = threads
        self._executable = Executable(plan.state, threads)
        weights = enumerate(self.program.signature.weights, len(self.program.signature.arguments))
        self._weights = [seeded(buffer, seed, Recipe(signed=True, like_weights=True)) for seed, buffer in weights]
        self._per_thread = threading.local()

    def __call__(self, *arguments: Any, out: Any = None) -> Any:
        signature = self.program.signature
        if len(arguments) != len(signature.arguments):
            expected = ", ".join(map(str, signature.arguments))
            raise self._error(f"it takes {len(signature.arguments)} arguments ({expected}), not {len(arguments)}")
        inputs = [self._input(number, value) for number, value in enumerate(arguments)]
        if out is None:
            results = [aligned_empty(buffer.shape, buffer.dtype) for buffer in signature.results]
        else:
            given = list(out) if isinstance(out, tuple | list) else [out]
            results = self._outputs(given, inputs)
        for result, buffer in zip(results, signature.results, strict=True):
            if buffer.seed is not None:
                result[...] = inputs[buffer.seed]
        if not hasattr(self._per_thread, "workspace"):
            self._per_thread.workspace = aligned_empty([self._executable.workspace_bytes])
        self._executable.bind([*inputs, *self._weights, *results, self._per_thread.workspace])()
        if out is not None:
            returned = given
        elif any(map(_is_torch, arguments)):
            returned = [sys.modules["torch"].from_numpy(result) for result in results]
        else:
            returned = results
        return returned[0] if len(returned) == 1 else tuple(returned)

    def _input(self, number: int, value: Any) -> Array:
        buffer = self.program.signature.arguments[number]
        if isinstance(value, int | float) and np.can_cast(type(value), buffer.dtype, "same_kind"):
            value = buffer.dtype.type(value)
        array = np.asarray(_as_numpy(value), order="C")
        self._check(f"argument {number}", array, buffer)
        return array if array.flags.aligned else array.copy()

    def _outputs(self, given: Sequence[Any], inputs: Sequence[Array]) -> list[Array]:
        buffers = self.program.signature.results
        if len(given) != len(buffers):
            raise self._error(f"out= needs {len(buffers)} buffers, not {len(given)}")
        results: list[Array] = []
        for number, (value, buffer) in enumerate(zip(given, buffers, strict=True)):
            array = _as_numpy(value)
            if not isinstance(array, np.ndarray) or not array.flags.carray:
                raise self._error(f"out[{number}] must be a writable, contiguous array")
            self._check(f"out[{number}]", array, buffer)
            if any(np.may_share_memory(array, other) for other in (*inputs, *results)):
                raise self._error(f"out[{number}] shares memory with an argument or another result")
            results.append(array)
        return results

    def _check(self, what: str, array: Array, buffer: Buffer) -> None:
        if array.shape != buffer.shape or array.dtype != buffer.dtype:
            raise self._error(f"{what} must be {buffer.dtype} {buffer.shape}, not {array.dtype} {array.shape}")

    def _error(self, cause: str) -> MlirRLError:
        return MlirRLError(f"{self.program.origin}: {cause}")


def _is_torch(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _as_numpy(value: Any) -> Any:
    return value.detach().numpy() if _is_torch(value) else value
