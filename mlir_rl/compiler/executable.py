"""Native code for one program and schedule, loaded into this process."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from mlir_rl.compiler import openmp
from mlir_rl.compiler.buffers import Array
from mlir_rl.compiler.llvm import Library
from mlir_rl.compiler.objects import CALLER, compiling, function_object, kernel_object
from mlir_rl.compiler.pipeline import apply_schedule
from mlir_rl.machine import Target
from mlir_rl.schedule.state import State


class BoundCall(NamedTuple):
    run: Callable[[], None]
    """Raises a `KernelError` for a bad index or a division by zero."""
    cells: memoryview
    places: list[int]
    """Where in `cells` the address of each open buffer goes, before `run`."""


class Executable:
    def __init__(self, state: State, target: Target) -> None:
        origin = self._origin = state.program.origin
        self.parallel = target.threads > 1 and state.parallel
        with compiling(origin):
            scheduled, cpu = apply_schedule(state, target), target.machine.isa
            kernel, self._faults = kernel_object(scheduled, cpu)
            objects = [kernel, *(function_object(function, cpu) for function in scheduled.functions)]
            self._library = Library(objects, openmp.entry_points() if self.parallel else {})
            self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._library.address(CALLER))
        self.workspace_bytes, self.keeps_weights = scheduled.workspace_bytes, scheduled.keeps_weights
        self._offsets = list(accumulate(scheduled.slots[:-1], initial=0))

    def bind(self, buffers: Sequence[Array | None]) -> BoundCall:
        """To the signature's buffers and the workspace, all dense. Buffers given as None are left open."""
        *addresses, workspace = (0 if buffer is None else buffer.ctypes.data for buffer in buffers)
        table = np.array(addresses + [workspace + offset for offset in self._offsets], np.uintp)
        places = [number for number, buffer in enumerate(buffers) if buffer is None]
        run: Callable[[], None] = partial(self._function, ctypes.c_void_p(table.ctypes.data))
        vars(run)["kept_alive"] = (self, table, buffers)  # `run` may outlive the binding
        if self._faults.causes:
            run = partial(self._run_checked, run, ctypes.c_int32.from_address(int(table[-1])))
        return BoundCall(run, table.data, places)

    def _run_checked(self, run: Callable[[], None], fault: ctypes.c_int32) -> None:
        run()
        if fault.value:
            raise self._faults.error(fault.value, self._origin)
