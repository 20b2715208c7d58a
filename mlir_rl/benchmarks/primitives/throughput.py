"""Running a kernel for a given time."""

import math
import time
from dataclasses import dataclass

from mlir_rl.compiler.kernel import Kernel, compile
from mlir_rl.errors import MlirRLError
from mlir_rl.ir.program import Program
from mlir_rl.runtime.buffers import Recipe, seeded


@dataclass(frozen=True)
class Throughput:
    calls: int
    seconds: float
    gflops: float
    """GFLOP/s. A contraction counts twice the product of its sizes."""
    gibps: float
    """GiB/s of inputs read and results written."""


def run_for(kernel: Kernel | Program, seconds: float = 1.5) -> Throughput:
    """Call a kernel, or a program's root, on seeded inputs until `seconds` have passed. It runs in this process."""
    if not 0 <= seconds < math.inf:
        raise MlirRLError(f"seconds must be a finite number of at least 0, not {seconds!r}")
    kernel = compile(kernel) if isinstance(kernel, Program) else kernel
    signature = kernel.program.signature
    recipe = Recipe(signed=True, largest_integer=1)
    arguments = [seeded(buffer, seed, recipe) for seed, buffer in enumerate(signature.arguments)]
    out = kernel(*arguments)
    calls, elapsed, start = 0, 0.0, time.perf_counter()
    while not calls or elapsed < seconds:
        kernel(*arguments, out=out)
        calls, elapsed = calls + 1, time.perf_counter() - start
    rate = calls / elapsed
    return Throughput(calls, elapsed, kernel.program.flops * rate / 1e9, signature.bytes * rate / (1 << 30))
