"""Two schedules written by hand: a small matmul beside `torch.mm`, and a large one on one and two threads."""

import timeit
from collections.abc import Callable
from functools import partial

import torch

import mlir_rl
from mlir_rl.benchmarks import operators
from mlir_rl.machine import host

# Six rows of this many floats fill three quarters of the vector registers.
WIDTH = host().vector_registers // 8 * host().vector_bytes // 4
TILES = f"pack(1) tile(d1={WIDTH}) vectorize(d1={WIDTH}, d0=6)"
SMALL = f"operation_1: fuse(operation_0) {TILES}"
LARGE = f"operation_1: fuse(operation_0) parallelize(d1=512) {TILES}"


def interleaved(*calls: Callable[[], object], number: int) -> list[float]:
    rounds = [[timeit.timeit(call, number=number) / number for call in calls] for _ in range(20)]
    return [min(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    torch.set_num_threads(1)
    a, b, out = torch.randn(256, 256), torch.randn(256, 128), torch.empty(256, 128)
    kernel = mlir_rl.compile(operators.matmul(256, 256, 128).program, SMALL)
    torch.testing.assert_close(kernel(a, b), a @ b, rtol=1e-4, atol=1e-3)
    ours, theirs = interleaved(partial(kernel, a, b, out=out), partial(torch.mm, a, b, out=out), number=50)
    print(f"256x256x128: {ours * 1e6:.0f} us, torch.mm {theirs * 1e6:.0f} us, ratio {theirs / ours:.2f}")

    a, b, out = (torch.randn(1024, 1024) for _ in range(3))
    kernels = [mlir_rl.compile(operators.matmul(1024, 1024, 1024).program, LARGE, threads) for threads in (1, 2)]
    one, two = interleaved(*(partial(each, a, b, out=out) for each in kernels), number=3)
    torch.testing.assert_close(out, a @ b, rtol=1e-4, atol=1e-2)
    print(f"1024x1024x1024: {one * 1e3:.1f} ms on one thread, {two * 1e3:.1f} ms on two, ratio {one / two:.2f}")


if __name__ == "__main__":
    main()
