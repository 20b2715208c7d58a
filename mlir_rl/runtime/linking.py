"""A program's object code, linked into this process and bound to its buffers."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from mlir_rl.runtime import openmp
from mlir_rl.runtime.buffers import ALIGNMENT, Array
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


class BoundCall(NamedTuple):
    run: Callable[[], None]
    """Raises a `KernelError` for a bad index or a division by zero."""
    cells: memoryview
    places: list[int]
    """Where in `cells` the address of each open buffer goes, before `run`."""


class LinkedCode:
    def __init__(self, code: Code, origin: str) -> None:
        self.code, self.origin = code, origin
        self._library = Library(code.objects, openmp.entry_points() if code.parallel else {}, code.aliases)
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._library.address(CALLER))
        self.workspace_bytes, self.kept_bytes = sum(code.memory.workspace) + ALIGNMENT, sum(code.memory.kept)

    @cached_property
    def kept(self) -> Array:
        memory = np.zeros(self.kept_bytes + ALIGNMENT, np.uint8)
        return memory[-memory.ctypes.data % ALIGNMENT :][: self.kept_bytes]

    def bind(self, buffers: Sequence[Array | None]) -> BoundCall:
        """To the signature's buffers and the workspace, all dense. Buffers given as None are left open.

        All bindings share the packed weights, so they must have the same weights.
        """
        *addresses, workspace = (0 if buffer is None else buffer.ctypes.data for buffer in buffers)
        *slots, fault_word = accumulate(self.code.memory.workspace, initial=workspace)
        *kept, _ = accumulate(self.code.memory.kept, initial=self.kept.ctypes.data)
        table = np.array([*addresses, *slots, *kept, fault_word], np.uintp)
        places = [number for number, buffer in enumerate(buffers) if buffer is None]
        run: Callable[[], None] = partial(self._function, ctypes.c_void_p(table.ctypes.data))
        vars(run)["kept_alive"] = (self, table, buffers)  # `run` may outlive the binding
        if self.code.faults.causes:
            run = partial(self._run_checked, run, ctypes.c_int32.from_address(int(table[-1])))
        return BoundCall(run, table.data, places)

    def _run_checked(self, run: Callable[[], None], fault: ctypes.c_int32) -> None:
        run()
        if fault.value:
            raise self.code.faults.error(fault.value, self.origin)
