"""A scheduled program as object files: one for each generated function, and one for the kernel that calls them.

Each is kept by its text, so the next schedule of a program compiles only the functions that it changes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256

from mlir import ir
from mlir.dialects.llvm import translate_module_to_llvmir

from mlir_rl.compiler.faults import Faults
from mlir_rl.compiler.llvm import Source, compile_object
from mlir_rl.compiler.nests import Function
from mlir_rl.compiler.pipeline import Scheduled, lower, lower_function
from mlir_rl.errors import CompileError
from mlir_rl.ir.bindings import body_of, describe, fresh_context
from mlir_rl.ir.convention import KERNEL

CALLER = "mlir_rl_call"
"""It takes an array of the kernel's arguments."""
ALL_PASSES = "default<O3>"
_FEW_PASSES = "function(early-cse,instcombine<no-verify-fixpoint>,loop-mssa(loop-rotate,licm),simplifycfg)"
"""Code with a register tile is already as it should run, and the other passes only cost time."""


@dataclass(frozen=True)
class _Kernel:
    """Equal to any other with the same text. The module is dropped once it is compiled, since its context will be."""

    digest: bytes
    pending: list[Scheduled] = field(compare=False)


@contextmanager
def compiling(origin: str) -> Iterator[None]:
    """A fresh context, in which MLIR's and LLVM's errors become ours."""
    with fresh_context():
        try:
            yield
        except ir.MLIRError as error:
            raise CompileError(f"{origin}: {describe(error, 'compiling it failed')}") from None
        except RuntimeError as error:
            raise CompileError(f"{origin}: compiling it failed: {error}") from None


def kernel_object(scheduled: Scheduled, cpu: str) -> tuple[bytes, Faults]:
    text = scheduled.module.operation.get_asm(binary=True, assume_verified=True)
    return _kernel_object(_Kernel(sha256(text).digest(), [scheduled]), cpu)


@lru_cache(maxsize=64)
def _kernel_object(kernel: _Kernel, cpu: str) -> tuple[bytes, Faults]:
    scheduled = kernel.pending.pop()
    count, faults = len(body_of(scheduled.kernel).arguments), lower(scheduled)
    return compile_object([Source(llvm_ir(scheduled.module) + _caller(count), ALL_PASSES, [CALLER])], cpu), faults


@lru_cache(maxsize=512)
def function_object(function: Function, cpu: str) -> bytes:
    return compile_object([function_source(function)], cpu)


def function_source(function: Function) -> Source:
    return Source(
        llvm_ir(lower_function(function)), _FEW_PASSES if function.vectorized else ALL_PASSES, [function.name]
    )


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
