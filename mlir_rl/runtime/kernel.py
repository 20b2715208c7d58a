"""Linked code as a Python function."""

import sys
import warnings
import weakref
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from mlir_rl.errors import KernelError, MlirRLError
from mlir_rl.files import AnyPath
from mlir_rl.runtime.artifact import Artifact, read_artifact, write_artifact
from mlir_rl.runtime.buffers import ALIGNMENT, Array, aligned_empty
from mlir_rl.runtime.direct_call import Call, as_numpy, as_tensor, direct_call, is_tensor
from mlir_rl.runtime.linking import BoundCall, LinkedCode
from mlir_rl.runtime.llvm import LLVMError
from mlir_rl.runtime.paging import page_out
from mlir_rl.runtime.signature import Buffer, Signature

_Schedule = TypeVar("_Schedule")


def load(path: AnyPath) -> "NativeKernel[str]":
    """A kernel that `save` wrote. The file is native code: load it only if you would trust it as a library."""
    artifact = read_artifact(Path(path))
    try:
        linked = LinkedCode(artifact.code, str(path))
    except LLVMError as error:
        raise MlirRLError(f"{path}: it cannot be linked on this machine: {error}") from None
    return NativeKernel(linked, artifact.signature, artifact.weights, artifact.schedule, artifact.threads)


class NativeKernel(Generic[_Schedule]):
    """Takes the entry's arguments, as NumPy arrays or torch tensors, and changes none of them.

    Returns the entry's results, less a timer, then a copy of each memref argument that the program writes. Several
    come as a tuple, and torch in gives torch out. `out=` takes buffers to fill instead of new ones.
    """

    def __init__(
        self, linked: LinkedCode, signature: Signature, weights: Sequence[Array], schedule: _Schedule, threads: int
    ) -> None:
        self.signature, self.schedule, self.threads = signature, schedule, threads
        self._code, self._weights = linked.code, list(map(_aligned, weights))
        self._direct_calls: dict[tuple[bool, bool], Call] = {}
        self._call: Call = _Caller(self, linked).converting

    # A method that passed the call on would add a sixth to a small kernel's time.
    __call__: Call = property(attrgetter("_call"))  # type: ignore[assignment]

    def save(self, path: AnyPath) -> None:
        """Write one file with its native code, weights, signature and schedule, for `mlir_rl.load`."""
        write_artifact(
            Path(path), Artifact(self._code, self.signature, self._weights, str(self.schedule), self.threads)
        )
        page_out(self._weights)


class _Caller:
    """Converts and checks any arguments, and gives the kernel a direct call for the next ones of their library.

    It refers to the kernel weakly, so that a kernel's memory is freed as soon as the kernel is dropped.
    """

    def __init__(self, kernel: NativeKernel[Any], executable: LinkedCode) -> None:
        self._kernel, self._executable = weakref.ref(kernel), executable
        self._origin, self._signature = executable.origin, kernel.signature
        self._weights = kernel._weights
        self._idle: list[BoundCall] = []
        """A call takes one for as long as it runs, so that neither threads nor signal handlers share a workspace."""
        self._warned = False
        if executable.kept_bytes and executable.code.always_ends:
            self._pack_weights()
            page_out(self._weights)

    def _pack_weights(self) -> None:
        """A first call does that, so one is made now, on zeros and in a workspace of its own."""
        signature = self._signature
        arguments, results = (
            [np.zeros(b.shape, b.dtype) for b in each] for each in (signature.arguments, signature.results)
        )
        with suppress(KernelError):
            self._bind(arguments, results)()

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
            self._prepare_direct_call(bool(tensors))
            binding(*(array.ctypes.data for array in inputs + outputs))
        finally:
            self._idle.append(binding)
        return results[0] if len(results) == 1 else tuple(results)

    def _borrow(self) -> BoundCall:
        with suppress(IndexError):
            return self._idle.pop()
        return self._bind([None] * len(self._signature.arguments), [None] * len(self._signature.results))

    def _bind(self, arguments: Sequence[Array | None], results: Sequence[Array | None]) -> BoundCall:
        workspace = aligned_empty([self._executable.workspace_bytes])
        return self._executable.bind([*arguments, *self._weights, *results], workspace)

    def _prepare_direct_call(self, on_tensors: bool) -> None:
        if kernel := self._kernel():
            key = (on_tensors, self._warned)
            if key not in kernel._direct_calls:
                kernel._direct_calls[key] = direct_call(self._signature, self._idle, *key, self.converting)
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


def _aligned(weight: Array) -> Array:
    """Alignment is worth a copy only where that can take the place of the original. A model keeps its tensors."""
    if weight.flags.carray and _is_borrowed(weight):
        return weight
    if weight.flags.c_contiguous and weight.ctypes.data % ALIGNMENT == 0:
        return weight
    copy = aligned_empty(weight.shape, weight.dtype)
    copy[...] = weight
    return copy


def _is_borrowed(memory: Any) -> bool:
    return _is_borrowed(memory.base) if isinstance(memory, np.ndarray) else is_tensor(memory)
