"""Running kernels on PyTorch's own threads.

Generated code calls LLVM's OpenMP runtime, and PyTorch has GNU's. The idle threads of each would spin on the cores that
the other needs, which made a model with a few ops in PyTorch three times slower. So these few routines of LLVM's
interface are written on top of GNU's, which Intel's and LLVM's runtimes offer too.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from mlir_rl.compiler.objects import ALL_PASSES
from mlir_rl.runtime import openmp
from mlir_rl.runtime.codegen import Source, compile_object
from mlir_rl.runtime.isa import NATIVE
from mlir_rl.runtime.llvm import Library

_GNU_ROUTINES = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")
# The team always has one size, since GNU's runtime ends the threads that a smaller one leaves over.
_ADAPTER = """
declare void @GOMP_parallel(ptr, ptr, i32, i32)
declare void @GOMP_barrier()
declare i32 @omp_get_thread_num()
declare i32 @omp_get_num_threads()

define i32 @__kmpc_global_thread_num(ptr) { ret i32 0 }
define void @__kmpc_push_num_threads(ptr, i32, i32) { ret void }
define void @__kmpc_for_static_fini(ptr, i32) { ret void }
define void @__kmpc_barrier(ptr, i32) {
  call void @GOMP_barrier()
  ret void
}

define void @member(ptr %job) {
  %id = alloca i32
  store i32 0, ptr %id
  %pair = load {ptr, ptr}, ptr %job
  %region = extractvalue {ptr, ptr} %pair, 0
  %shared = extractvalue {ptr, ptr} %pair, 1
  call void %region(ptr %id, ptr %id, ptr %shared)
  ret void
}

define void @__kmpc_fork_call(ptr %place, i32 %count, ptr %region, ptr %shared) {
  %job = alloca {ptr, ptr}
  %half = insertvalue {ptr, ptr} poison, ptr %region, 0
  %pair = insertvalue {ptr, ptr} %half, ptr %shared, 1
  store {ptr, ptr} %pair, ptr %job
  call void @GOMP_parallel(ptr @member, ptr %job, i32 THREADS, i32 0)
  ret void
}

define void @__kmpc_for_static_init_8u(ptr %place, i32 %id, i32 %kind, ptr %is_last, ptr %lower, ptr %upper) {
  %own32 = call i32 @omp_get_thread_num()
  %team32 = call i32 @omp_get_num_threads()
  %own = zext i32 %own32 to i64
  %team = zext i32 %team32 to i64
  %last = load i64, ptr %upper
  %trips = add i64 %last, 1
  %before = mul i64 %own, %trips
  %through = add i64 %before, %trips
  %first = udiv i64 %before, %team
  %end = udiv i64 %through, %team
  %own_last = sub i64 %end, 1
  store i64 %first, ptr %lower
  store i64 %own_last, ptr %upper
  ret void
}
"""


@contextmanager
def on_pytorchs_threads(threads: int) -> Iterator[None]:
    """For the kernels that are linked in the block."""
    if threads == 1 or not torch.backends.openmp.is_available():  # type: ignore[no-untyped-call]
        yield
        return
    token = openmp.STAND_INS.set({name: _adapter(threads).address(name) for name in openmp.ROUTINES})
    try:
        yield
    finally:
        openmp.STAND_INS.reset(token)


@cache
def _adapter(threads: int) -> Library:
    code = compile_object([Source(_ADAPTER.replace("THREADS", str(threads)), ALL_PASSES, openmp.ROUTINES)], NATIVE)
    return Library([code], openmp.addresses(ctypes.CDLL(torch._C.__file__), _GNU_ROUTINES), {})
