"""Native code for one program and schedule, loaded into this process."""

import ctypes
import importlib.metadata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from mlir import ir
from mlir.execution_engine import ExecutionEngine

from mlir_rl.compiler.buffers import Array
from mlir_rl.compiler.nests import Target
from mlir_rl.compiler.pipeline import ENTRY, apply_schedule, lower
from mlir_rl.errors import CompileError
from mlir_rl.ir.bindings import describe, fresh_context
from mlir_rl.machine import avx2_only, host
from mlir_rl.schedule.state import State


class Binding(NamedTuple):
    run: Callable[[], None]
    cells: memoryview
    places: list[int]
    """Where in `cells` the address of each open buffer goes, before `run`."""
    kept_alive: object


class Executable:
    def __init__(self, state: State, threads: int) -> None:
        origin = state.program.origin
        self.parallel = threads > 1 and state.parallel
        with compiling(origin):
            scheduled = apply_schedule(state, Target(host().vector_bytes, threads))
            self._engine = load(lower(scheduled), self.parallel)
        address = self._engine.raw_lookup(ENTRY)
        if not address:
            raise CompileError(f"{origin}: compiling it failed: it needs a function that this process does not have")
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
        self.workspace_bytes, self.keeps_weights = scheduled.workspace_bytes, scheduled.keeps_weights

    def bind(self, buffers: Sequence[Array | None]) -> Binding:
        """To the signature's buffers and the workspace, all dense. Those given as None are left open."""
        count = len(buffers)
        table = np.array([0] * count + [0 if buffer is None else buffer.ctypes.data for buffer in buffers], np.uintp)
        # The JIT's wrapper takes an array of pointers to the arguments.
        table[:count] = table.ctypes.data + table.itemsize * np.arange(count, 2 * count)
        places = [count + number for number, buffer in enumerate(buffers) if buffer is None]
        return Binding(partial(self._function, ctypes.c_void_p(table.ctypes.data)), table.data, places, (self, buffers))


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


def load(module: ir.Module, parallel: bool) -> ExecutionEngine:
    if avx2_only():
        _limit_to_avx2(module)
    return ExecutionEngine(module, opt_level=3, shared_libs=[openmp_library()] if parallel else [], enable_pic=True)


def _limit_to_avx2(module: ir.Module) -> None:
    for function in (op.operation for op in module.body.operations):
        if function.name == "llvm.func" and len(function.regions[0].blocks):
            function.attributes["target_cpu"] = ir.StringAttr.get("x86-64-v3")
            function.attributes["target_features"] = ir.Attribute.parse('#llvm.target_features<["+avx2", "+fma"]>')
            # The JIT adds a wrapper for each function, and compiles those for this CPU.
            function.attributes["no_inline"] = ir.UnitAttr.get()


@cache
def openmp_library() -> str:
    """The JIT aborts the process on a library that does not load, so this one is tried first."""
    try:
        files = importlib.metadata.files("cmeel-libomp") or []
        path = str(next(file for file in files if file.name in ("libomp.so", "libomp.dylib")).locate())
        ctypes.CDLL(path)
    except (importlib.metadata.PackageNotFoundError, StopIteration, OSError):
        raise CompileError("running on several threads needs OpenMP: pip install cmeel-libomp") from None
    return path
