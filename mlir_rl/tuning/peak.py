"""This machine's peak rates, measured with two small programs of our own."""

from typing import NamedTuple

from mlir_rl.benchmarks import operators
from mlir_rl.errors import MlirRLError
from mlir_rl.ir.builder import Builder
from mlir_rl.ir.expr import element_bytes
from mlir_rl.ir.program import Program
from mlir_rl.measure.meter import Meter
from mlir_rl.schedule.schedule import Plan, Schedule

_CHAINS = 12
"""Independent FMAs: enough to hide their latency, and few enough for 16 registers."""
_STREAMED_BYTES = (1 << 16, 1 << 28)


class Peak(NamedTuple):
    gflops: float
    gibps: float
    """Of a streaming add over about as many bytes as the program has, since that decides which cache serves it."""


def measure_peak(program: Program, threads: int, meter: Meter) -> Peak:
    element = "f64" if any(buffer.element == "f64" for buffer in program.signature.inputs) else "f32"
    arithmetic, width = _arithmetic(element, threads, meter.machine_for(program).vector_bytes)
    flops_ns = time_of(
        arithmetic, f"operation_1: fuse(operation_0) parallelize(d0={width}) vectorize(d0={width})", threads, meter
    )
    size = min(max(1 << program.signature.bytes.bit_length(), _STREAMED_BYTES[0]), _STREAMED_BYTES[1])
    share = size // 16 // threads // 64 * 64 + 64
    stream = operators.add(share * threads).program
    stream_ns = time_of(stream, f"operation_0: parallelize(d0={share}) vectorize(d0=64)", threads, meter)
    return Peak(arithmetic.flops / flops_ns, gibps(stream, stream_ns))


def gibps(program: Program, time_ns: float) -> float:
    """Bytes read plus bytes written."""
    return program.signature.bytes / 2**30 / (time_ns / 1e9)


def _arithmetic(element: str, threads: int, vector_bytes: int) -> tuple[Program, int]:
    """Sums of products that never leave the registers, and how many of them each thread has."""
    width = _CHAINS * vector_bytes // element_bytes(element)
    build = Builder(element)
    factors, terms = build.argument(width * threads), build.argument(1 << 15)
    body = ["arith.mulf %a, %b", "arith.addf %t0, %out"]
    return Program.from_text(
        build.text(build.generic("a,b->a", [factors, terms], build.filled(factors.shape), body))
    ), width


def time_of(program: Program, schedule: str, threads: int, meter: Meter) -> int:
    measurement = meter.submit(Plan.of(program, Schedule.parse(schedule)), threads).result()
    if measurement.time_ns is None:
        raise MlirRLError(f"measuring this machine failed: {measurement.detail}")
    return measurement.time_ns
