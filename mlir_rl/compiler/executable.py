"""Native code for one program and schedule, loaded into this process."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
from mlir import ir
from mlir.execution_engine import ExecutionEngine

from mlir_rl.compiler import openmp
from mlir_rl.compiler.buffers import Array
from mlir_rl.compiler.pipeline import ENTRY, apply_schedule, lower
from mlir_rl.errors import CompileError
from mlir_rl.ir.bindings import describe, fresh_context
from mlir_rl.machine import Machine, Target
from mlir_rl.schedule.state import State

_FEATURES = {"x86-64-v2": ["-f16c"], "x86-64-v3": ["+avx2", "+fma"], "x86-64-v4": ["+avx512f"]}


class Binding(NamedTuple):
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
            scheduled = apply_schedule(state, target)
            self._faults = lower(scheduled)
            self._engine = load(scheduled.module, target.machine, self.parallel)
        address = self._engine.raw_lookup(ENTRY)
        if not address:
            raise CompileError(f"{origin}: compiling it failed: it needs a function that this process does not have")
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
        self.workspace_bytes, self.keeps_weights = scheduled.workspace_bytes, scheduled.keeps_weights
        self._fault_offset = scheduled.fault_offset

    def bind(self, buffers: Sequence[Array | None]) -> Binding:
        """To the signature's buffers and the workspace, all dense. Buffers given as None are left open."""
        count = len(buffers)
        table = np.array([0] * count + [0 if buffer is None else buffer.ctypes.data for buffer in buffers], np.uintp)
        # The JIT's wrapper takes an array of pointers to the arguments.
        table[:count] = table.ctypes.data + table.itemsize * np.arange(count, 2 * count)
        places = [count + number for number, buffer in enumerate(buffers) if buffer is None]
        run: Callable[[], None] = partial(self._function, ctypes.c_void_p(table.ctypes.data))
        vars(run)["kept_alive"] = (self, table, buffers)  # `run` may outlive the binding
        if self._faults.causes:
            run = partial(self._run_checked, run, ctypes.c_int32.from_address(int(table[-1]) + self._fault_offset))
        return Binding(run, table.data, places)

    def _run_checked(self, run: Callable[[], None], fault: ctypes.c_int32) -> None:
        run()
        if fault.value:
            raise self._faults.error(fault.value, self._origin)


@contextmanager
def compiling(origin: str) -> Iterator[None]:
    """A fresh context, in which MLIR's errors become ours."""
    with fresh_context():
        try:
            yield
        except ir.MLIRError as error:
            raise CompileError(f"{origin}: {describe(error, 'compiling it failed')}") from None
        except RuntimeError as error:
            raise CompileError(f"{origin}: compiling it failed: {error}") from None


def load(module: ir.Module, machine: Machine, parallel: bool) -> ExecutionEngine:
    if machine.isa != "native":
        _compile_for(module, machine.isa, _FEATURES[machine.isa])
    engine = ExecutionEngine(module, opt_level=3, enable_pic=True)
    for name, address in openmp.entry_points().items() if parallel else ():
        engine.raw_register_runtime(name, ctypes.c_void_p(address))
    return engine


def _compile_for(module: ir.Module, cpu: str, features: Sequence[str]) -> None:
    """Name another CPU than this one."""
    listed = ", ".join(f'"{feature}"' for feature in features)
    for function in (op.operation for op in module.body.operations):
        if function.name == "llvm.func" and len(function.regions[0].blocks):
            function.attributes["target_cpu"] = ir.StringAttr.get(cpu)
            function.attributes["target_features"] = ir.Attribute.parse(f"#llvm.target_features<[{listed}]>")
            # The JIT adds a wrapper for each function, and compiles those for this CPU.
            function.attributes["no_inline"] = ir.UnitAttr.get()
