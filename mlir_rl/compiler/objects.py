"""A scheduled program as object files: one for each distinct generated function, and one for the kernel around them.

Each is kept, so the next schedule of a program compiles only the functions that it changes.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import NamedTuple

from mlir import ir
from mlir.dialects.llvm import translate_module_to_llvmir

from mlir_rl.compiler.groups import Group
from mlir_rl.compiler.nests import Function
from mlir_rl.compiler.pipeline import Call, apply_schedule, lower, lower_builtins, lower_function
from mlir_rl.errors import CompileError
from mlir_rl.ir.bindings import body_of, describe, fresh_context, reused_context
from mlir_rl.ir.convention import KERNEL
from mlir_rl.machine import Target, core_count
from mlir_rl.runtime.codegen import Source, compile_object
from mlir_rl.runtime.faults import Faults
from mlir_rl.runtime.linking import CALLER
from mlir_rl.schedule.state import State
from mlir_rl.store import Store

ALL_PASSES = "default<O3>"
_FEW_PASSES = "function(early-cse,instcombine<no-verify-fixpoint>,loop-mssa(loop-rotate,licm),simplifycfg)"
"""Code with a register tile is already as it should run, and the other passes only cost time."""


class KernelObject(NamedTuple):
    data: bytes
    faults: Faults
    calls: list[Call]
    slots: list[int]


@dataclass(frozen=True)
class _Kernel:
    """Equal to any other that calls its functions in the same way. The state, which holds weights, is used once."""

    code: str
    interfaces: tuple[object, ...]
    target: Target
    cpu: str
    pending: list[tuple[State, Mapping[str, Group]]] = field(compare=False)


@contextmanager
def compiling(origin: str) -> Iterator[None]:
    """MLIR's and LLVM's errors become ours."""
    try:
        yield
    except ir.MLIRError as error:
        raise CompileError(f"{origin}: {describe(error, 'compiling it failed')}") from None
    except RuntimeError as error:
        raise CompileError(f"{origin}: compiling it failed: {error}") from None


def kernel_object(state: State, groups: Mapping[str, Group], target: Target) -> KernelObject:
    # A function that can fault is compiled with the kernel.
    interfaces = tuple((tag, each.interface, each.can_fault and each.tree) for tag, each in groups.items())
    code, cpu = state.program.kernel_code, target.machine.isa
    return _kernel_object(_Kernel(code, interfaces, target, cpu, [(state, groups)]))


@lru_cache(maxsize=64)
def _kernel_object(kernel: _Kernel) -> KernelObject:
    with fresh_context():
        scheduled = apply_schedule(*kernel.pending.pop(), kernel.target)
        count, faults = len(body_of(scheduled.kernel).arguments), lower(scheduled)
        source = Source(llvm_ir(scheduled.module) + _caller(count), ALL_PASSES, [CALLER])
    return KernelObject(compile_object([source], kernel.cpu), faults, scheduled.calls, scheduled.slots)


@cache
def builtins_object(types: tuple[str, ...], cpu: str) -> bytes:
    """Apart from the kernel, which is linked only after the functions that may call these."""
    with fresh_context():
        return compile_object([Source(llvm_ir(lower_builtins(types)), ALL_PASSES, [])], cpu)


def function_objects(functions: Sequence[Function], cpu: str, store: Store | None) -> list[bytes]:
    """Each defines its function's `symbol`."""
    if store is None or len(functions) < 2:
        return [_function_object(each, cpu, store) for each in functions]
    with ThreadPoolExecutor(core_count()) as threads:  # LLVM, which takes most of the time, releases the GIL
        return list(threads.map(lambda each: _function_object(each, cpu, store), functions))


@lru_cache(maxsize=512)
def _function_object(function: Function, cpu: str, store: Store | None) -> bytes:
    def make() -> bytes:
        with reused_context():
            source = function_source(function, function.symbol)
        return compile_object([source], cpu)

    return store.get(f"{function.symbol} {function.vectorized}", make) if store else make()


def function_source(function: Function, name: str) -> Source:
    return Source(llvm_ir(lower_function(function, name)), _FEW_PASSES if function.vectorized else ALL_PASSES, [name])


def llvm_ir(module: ir.Module) -> str:
    return translate_module_to_llvmir(module.operation)


def _caller(count: int) -> str:
    lines = [f"define void @{CALLER}(ptr %table) {{"]
    for number in range(count):
        lines += [
            f"%at{number} = getelementptr ptr, ptr %table, i64 {number}",
            f"%a{number} = load ptr, ptr %at{number}",
        ]
    lines.append(f"store i32 0, ptr %a{count - 1}")  # no fault yet
    return "\n".join([*lines, f"call void @{KERNEL}({', '.join(f'ptr %a{n}' for n in range(count))})", "ret void\n}\n"])
