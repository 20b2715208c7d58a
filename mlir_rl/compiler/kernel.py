"""A compiled program as a Python function."""

import sys
import warnings
import weakref
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np

from mlir_rl.compiler.buffers import Array, Recipe, aligned_empty, seeded
from mlir_rl.compiler.direct_call import Call, as_numpy, as_tensor, direct_call, is_tensor
from mlir_rl.compiler.executable import BoundCall, Executable
from mlir_rl.compiler.workspace import ALIGNMENT
from mlir_rl.errors import KernelError, MlirRLError
from mlir_rl.ir.paging import page_out
from mlir_rl.ir.program import Program
from mlir_rl.ir.signature import Buffer
from mlir_rl.machine import Target, host
from mlir_rl.schedule.schedule import Plan, Schedule
from mlir_rl.store import Store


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

    def __init__(self, plan: Plan, threads: int, store: Store | None = None) -> None:
        self.program = plan.state.program
        self.schedule = plan.schedule
        self.threads = threads
        self._direct_calls: dict[tuple[bool, bool], Call] = {}
        self._call: Call = _Caller(self, Executable(plan, Target(host(), threads), store)).converting

    # A method that passed the call on would add a sixth to a small kernel's time.
    __call__: Call = property(attrgetter("_call"))  # type: ignore[assignment]


class _Caller:
    """Converts and checks any arguments, and gives the kernel a direct call for the next ones of their library.

    It refers to the kernel weakly, so that a kernel's memory is freed as soon as the kernel is dropped.
    """

    def __init__(self, kernel: Kernel, executable: Executable) -> None:
        self._kernel, self._executable = weakref.ref(kernel), executable
        self._origin, self._signature = kernel.program.origin, kernel.program.signature
        self._weights = _weights_of(kernel.program)
        self._idle: list[BoundCall] = []
        """A call takes one for as long as it runs, so that neither threads nor signal handlers share a workspace."""
        self._warned = False
        if executable.kept_bytes and "scf.while" not in kernel.program.kernel_code:  # on zeros, that might never end
            self._pack_weights()
            page_out(self._weights)

    def _pack_weights(self) -> None:
        """A first call does that, so one is made now, on zeros and in a workspace of its own."""
        signature = self._signature
        arguments, results = (
            [np.zeros(b.shape, b.dtype) for b in each] for each in (signature.arguments, signature.results)
        )
        with suppress(KernelError):
            self._executable.bind(
                [*arguments, *self._weights, *results, aligned_empty([self._executable.workspace_bytes])]
            ).run()

    def converting(self, *arguments: Any, out: Any = None) -> Any:
        signature = self._signature
        if len(arguments) != len(signature.arguments):
            expected = ", ".join(map(str, signature.arguments))
            raise self._error(f"it takes {len(signature.arguments)} arguments ({expected}), not {len(arguments)}")
        tensors = list(filter(is_tensor, arguments))
        if not self._warned and any(each.requires_grad for each in tensors) and sys.modules["torch"].is_grad_enabled():
            self._warned = True
            cause = "an argument requires gradients, but a kernel's results are cut off from autograd"
            warnings.warn(f"{self._origin}: {cause}; call it under torch.no_grad()", stacklevel=2)

        inputs = [self._input(number, value) for number, value in enumerate(arguments)]
        if out is None:
            outputs = results = [aligned_empty(buffer.shape, buffer.dtype) for buffer in signature.results]
            if tensors:
                results = [*map(as_tensor, outputs)]
        else:
            results = list(out) if isinstance(out, tuple | list) else [out]
            outputs = self._outputs(results, inputs)
        for output, buffer in zip(outputs, signature.results, strict=True):
            if buffer.seed is not None:
                output[...] = inputs[buffer.seed]
        binding = self._borrow()
        try:
            self._prepare_direct_call(binding, bool(tensors))
            for place, array in zip(binding.places, inputs + outputs, strict=True):
                binding.cells[place] = array.ctypes.data
            binding.run()
        finally:
            self._idle.append(binding)
        return results[0] if len(results) == 1 else tuple(results)

    def _borrow(self) -> BoundCall:
        with suppress(IndexError):
            return self._idle.pop()
        arguments, results = ([None] * len(each) for each in (self._signature.arguments, self._signature.results))
        workspace = aligned_empty([self._executable.workspace_bytes])
        return self._executable.bind([*arguments, *self._weights, *results, workspace])

    def _prepare_direct_call(self, binding: BoundCall, on_tensors: bool) -> None:
        if kernel := self._kernel():
            key = (on_tensors, self._warned)
            if key not in kernel._direct_calls:
                kernel._direct_calls[key] = direct_call(
                    self._signature, self._idle, binding.places, *key, self.converting
                )
            kernel._call = kernel._direct_calls[key]

    def _input(self, number: int, value: Any) -> Array:
        buffer = self._signature.arguments[number]
        takes_number = buffer.is_float or isinstance(value, bool) or (isinstance(value, int) and buffer.element != "i1")
        if isinstance(value, int | float) and takes_number:
            try:
                value = buffer.dtype.type(value)
            except OverflowError:
                raise self._error(f"argument {number} must be {buffer.dtype}, which cannot hold {value}") from None
        array = np.asarray(as_numpy(value), order="C")
        self._check(f"argument {number}", array, buffer)
        return array if array.flags.aligned else array.copy()

    def _outputs(self, given: Sequence[Any], inputs: Sequence[Array]) -> list[Array]:
        buffers = self._signature.results
        if len(given) != len(buffers):
            raise self._error(f"out= needs {len(buffers)} buffers, not {len(given)}")
        outputs: list[Array] = []
        for number, array in enumerate(map(as_numpy, given)):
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
        return MlirRLError(f"{self._origin}: {cause}")


def _weights_of(program: Program) -> list[Array]:
    """Those that travel with the program, copied unless they are aligned, and seeded values for the rest."""
    signature, values, arrays = program.signature, program.load_weights(), []
    for seed, buffer in enumerate(signature.weights, len(signature.arguments)):
        if buffer.name is None:
            arrays.append(seeded(buffer, seed, Recipe(signed=True, like_weights=True)))
        elif (value := values[buffer.name]).flags.c_contiguous and value.ctypes.data % ALIGNMENT == 0:
            arrays.append(value)
        else:
            arrays.append(aligned_empty(buffer.shape, buffer.dtype))
            arrays[-1][...] = values[buffer.name]
    return arrays
