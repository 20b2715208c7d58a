"""A compiled program as a Python function."""

import sys
import threading
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from mlir_rl.compiler.buffers import Array, Recipe, aligned_empty, seeded
from mlir_rl.compiler.direct_call import Call, direct_call, is_tensor
from mlir_rl.compiler.executable import Binding, Executable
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
        self._signature = self.program.signature
        self._weights = _weights_of(self.program)
        self._executable = Executable(plan.state, threads)
        self._per_thread = _PerThread(self._converting)

    # A method that passed the call on would add a sixth to a small kernel's time.
    __call__: Call = property(attrgetter("_per_thread.latest"))  # type: ignore[assignment]

    def _converting(self, *arguments: Any, out: Any = None) -> Any:
        signature, mine = self._signature, self._per_thread
        if len(arguments) != len(signature.arguments):
            expected = ", ".join(map(str, signature.arguments))
            raise self._error(f"it takes {len(signature.arguments)} arguments ({expected}), not {len(arguments)}")
        if mine.binding is None:
            open_arguments, open_results = ([None] * len(each) for each in (signature.arguments, signature.results))
            workspace = aligned_empty([self._executable.workspace_bytes])
            workspace.fill(0)
            mine.binding = self._executable.bind([*open_arguments, *self._weights, *open_results, workspace])
        on_tensors = any(map(is_tensor, arguments))
        if on_tensors not in mine.direct:
            mine.direct[on_tensors] = direct_call(signature, mine.binding, on_tensors, self._converting)
        mine.latest = mine.direct[on_tensors]

        inputs = [self._input(number, value) for number, value in enumerate(arguments)]
        if out is None:
            outputs = results = [aligned_empty(buffer.shape, buffer.dtype) for buffer in signature.results]
            if on_tensors:
                results = [*map(sys.modules["torch"].from_numpy, outputs)]
        else:
            results = list(out) if isinstance(out, tuple | list) else [out]
            outputs = self._outputs(results, inputs)
        for output, buffer in zip(outputs, signature.results, strict=True):
            if buffer.seed is not None:
                output[...] = inputs[buffer.seed]
        for place, array in zip(mine.binding.places, inputs + outputs, strict=True):
            mine.binding.cells[place] = array.ctypes.data
        mine.binding.run()
        return results[0] if len(results) == 1 else tuple(results)

    def _input(self, number: int, value: Any) -> Array:
        buffer = self._signature.arguments[number]
        if isinstance(value, int | float) and np.can_cast(type(value), buffer.dtype, "same_kind"):
            value = buffer.dtype.type(value)
        array = np.asarray(_as_numpy(value), order="C")
        self._check(f"argument {number}", array, buffer)
        return array if array.flags.aligned else array.copy()

    def _outputs(self, given: Sequence[Any], inputs: Sequence[Array]) -> list[Array]:
        buffers = self._signature.results
        if len(given) != len(buffers):
            raise self._error(f"out= needs {len(buffers)} buffers, not {len(given)}")
        outputs: list[Array] = []
        for number, array in enumerate(map(_as_numpy, given)):
            if not isinstance(array, np.ndarray) or not array.flags.carray:
                raise self._error(f"out[{number}] must be a writable, contiguous array")
            self._check(f"out[{number}]", array, buffers[number])
            if any(np.may_share_memory(array, other) for other in (*inputs, *outputs)):
                raise self._error(f"out[{number}] shares memory with an argument or another result")
            outputs.append(array)
        return outputs

    def _check(self, what: str, array: Array, buffer: Buffer) -> None:
        if array.shape != buffer.shape or array.dtype != buffer.dtype:
            raise self._error(f"{what} must be {buffer.dtype} {buffer.shape}, not {array.dtype} {array.shape}")

    def _error(self, cause: str) -> MlirRLError:
        return MlirRLError(f"{self.program.origin}: {cause}")


class _PerThread(threading.local):
    """Each calling thread has a workspace of its own."""

    def __init__(self, first: Call) -> None:
        self.binding: Binding | None = None
        self.direct: dict[bool, Call] = {}
        self.latest = first


def _weights_of(program: Program) -> list[Array]:
    """Aligned copies of those that travel with the program, and seeded values for the rest."""
    signature, values, arrays = program.signature, program.load_weights(), []
    for seed, buffer in enumerate(signature.weights, len(signature.arguments)):
        if buffer.name is None:
            arrays.append(seeded(buffer, seed, Recipe(signed=True, like_weights=True)))
        else:
            arrays.append(aligned_empty(buffer.shape, buffer.dtype))
            arrays[-1][...] = values[buffer.name]
    return arrays


def _as_numpy(value: Any) -> Any:
    return value.detach().resolve_neg().numpy() if is_tensor(value) else value
