"""A program's object code, linked into this process and bound to its buffers."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from mlir_rl.runtime import openmp
from mlir_rl.runtime.buffers import ALIGNMENT, Array
from mlir_rl.runtime.builtin import builtin
from mlir_rl.runtime.faults import Faults
from mlir_rl.runtime.llvm import Library

CALLER = "mlir_rl_call"
"""It takes an array of the kernel's arguments."""


class Memory(NamedTuple):
    """The bytes of the kernel's last arguments, in order. The word for faults follows them."""

    workspace: list[int]
    """Intermediates, then scratch memory."""
    kept: list[int]
    """Packed weights. This memory must start as zeros."""


class Code(NamedTuple):
    objects: list[bytes]
    aliases: dict[str, str]
    """The symbol of each function that the kernel calls."""
    faults: Faults
    memory: Memory
    instructions: list[str]
    """What a CPU must have to run it."""
    parallel: bool
    always_ends: bool
    """Whether it ends on any arguments. A loop with a condition may not."""


BoundCall = Callable[..., None]
"""Takes the address of each open buffer. Raises a `KernelError` for a bad index or a division by zero."""


class LinkedCode:
    def __init__(self, code: Code, origin: str) -> None:
        self.code, self.origin = code, origin
        self._library = Library(code.objects, openmp.entry_points() if code.parallel else {}, code.aliases)
        self._function = self._library.address(CALLER)
        self.workspace_bytes, self.kept_bytes = sum(code.memory.workspace) + ALIGNMENT, sum(code.memory.kept)

    @cached_property
    def kept(self) -> Array:
        memory = np.zeros(self.kept_bytes + ALIGNMENT, np.uint8)
        return memory[-memory.ctypes.data % ALIGNMENT :][: self.kept_bytes]

    def bind(self, buffers: Sequence[Array | None], workspace: Array) -> BoundCall:
        """To the signature's buffers, all dense. Buffers given as None are left open.

        All bindings share the packed weights, so they must have the same weights.
        """
        addresses = [None if buffer is None else buffer.ctypes.data for buffer in buffers]
        *slots, fault_word = accumulate(self.code.memory.workspace, initial=workspace.ctypes.data)
        *kept, _ = accumulate(self.code.memory.kept, initial=self.kept.ctypes.data)
        run = builtin(self._function, [*addresses, *slots, *kept, fault_word], (self, buffers, workspace))
        if self.code.faults.causes:
            return partial(self._run_checked, run, ctypes.c_int32.from_address(fault_word))
        return run

    def _run_checked(self, run: BoundCall, fault: ctypes.c_int32, *addresses: int) -> None:
        run(*addresses)
        if fault.value:
            raise self.code.faults.error(fault.value, self.origin)
