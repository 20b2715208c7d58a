"""A compiled program as a Python function."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlir_rl.compiler.arrays import NumpyArrays, Slot, as_numpy, library_of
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
        signature = self._signature = self.program.signature
        weights = enumerate(signature.weights, len(signature.arguments))
        self._weights = [seeded(buffer, seed, Recipe(signed=True, like_weights=True)) for seed, buffer in weights]
        self._seeds = [
            (len(signature.arguments) + number, result.seed, result.bytes)
            for number, result in enumerate(signature.results)
            if result.seed is not None
        ]
        self._slots: dict[NumpyArrays, tuple[list[Slot], list[Slot]]] = {}
        self._per_thread = threading.local()

    def __call__(self, *arguments: Any, out: Any = None) -> Any:
        library = library_of(arguments)
        inputs, outputs = self._slots.get(library) or self._first_slots(library)
        if len(arguments) != len(inputs):
            expected = ", ".join(map(str, self._signature.arguments))
            raise self._error(f"it takes {len(inputs)} arguments ({expected}), not {len(arguments)}")
        addresses = [*map(library.address, arguments, inputs)]
        if 0 in addresses:
            converted = {n: self._input(n, arguments[n]) for n, address in enumerate(addresses) if not address}
            addresses = [address or converted[n].ctypes.data for n, address in enumerate(addresses)]
        if out is None:
            results = []
            for slot in outputs:
                result, address = library.empty(slot)
                results.append(result)
                addresses.append(address)
        else:
            results = list(out) if isinstance(out, tuple | list) else [out]
            self._add_outputs(results, addresses, library)
        for result_number, argument_number, size in self._seeds:
            ctypes.memmove(addresses[result_number], addresses[argument_number], size)
        try:
            call = self._per_thread.call
        except AttributeError:
            call = self._per_thread.call = self._new_call()
        call(addresses)
        return results[0] if len(results) == 1 else tuple(results)

    def _first_slots(self, library: NumpyArrays) -> tuple[list[Slot], list[Slot]]:
        signature = self._signature
        self._slots[library] = ([*map(library.slot, signature.arguments)], [*map(library.slot, signature.results)])
        return self._slots[library]

    def _new_call(self) -> Any:
        arguments, results = ([None] * len(each) for each in (self._signature.arguments, self._signature.results))
        workspace = aligned_empty([self._executable.workspace_bytes])
        return self._executable.bind([*arguments, *self._weights, *results, workspace])

    def _input(self, number: int, value: Any) -> Array:
        buffer = self._signature.arguments[number]
        if isinstance(value, int | float) and np.can_cast(type(value), buffer.dtype, "same_kind"):
            value = buffer.dtype.type(value)
        array = np.asarray(as_numpy(value), order="C")
        self._check(f"argument {number}", array, buffer)
        return array if array.flags.aligned else array.copy()

    def _add_outputs(self, given: Sequence[Any], addresses: list[int], library: NumpyArrays) -> None:
        inputs, outputs = self._slots[library]
        if len(given) != len(outputs):
            raise self._error(f"out= needs {len(outputs)} buffers, not {len(given)}")
        for number, slot in enumerate(outputs):
            start = library.address(given[number], slot) or self._output(number, given[number]).ctypes.data
            for address, other in zip(addresses, inputs + outputs, strict=False):
                if start < address + other.bytes and address < start + slot.bytes:
                    raise self._error(f"out[{number}] shares memory with an argument or another result")
            addresses.append(start)

    def _output(self, number: int, value: Any) -> Array:
        array = as_numpy(value)
        if not isinstance(array, np.ndarray) or not array.flags.carray:
            raise self._error(f"out[{number}] must be a writable, contiguous array")
        self._check(f"out[{number}]", array, self._signature.results[number])
        return array

    def _check(self, what: str, array: Array, buffer: Buffer) -> None:
        if array.shape != buffer.shape or array.dtype != buffer.dtype:
            raise self._error(f"{what} must be {buffer.dtype} {buffer.shape}, not {array.dtype} {array.shape}")

    def _error(self, cause: str) -> MlirRLError:
        return MlirRLError(f"{self.program.origin}: {cause}")
