"""mini_jit's benchmarks, at their usual sizes."""

from collections.abc import Callable
from functools import partial
from itertools import product

from mlir_rl.benchmarks import primitives
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.benchmarks.splits import Splits, dealt
from mlir_rl.ir.program import Program

_SIZES = (50, 64, 512, 2048)
_GEMMS = (*product((16, 50, 64), (6, 48, 64), (32, 64, 129)), (512, 512, 512))
TRANSPOSABLE = (primitives.identity, primitives.relu, primitives.square)
_SIGMOIDS = (primitives.fast_sigmoid, primitives.taylor_sigmoid, primitives.interpolated_sigmoid)
UNARIES = (*TRANSPOSABLE, primitives.reciprocal, *_SIGMOIDS)


def small_primitives() -> Splits:
    return dealt(
        (named(primitives.gemm, *sizes) for sizes in _GEMMS),
        (named(primitives.brgemm, *sizes, 16) for sizes in _GEMMS[:-1:2]),
        (named(unary, size, size) for size, unary in product(_SIZES, UNARIES)),
        (named(primitives.zero, size, size) for size in _SIZES),
        (named(unary, size, size, transposed=True) for unary, size in product(TRANSPOSABLE, _SIZES)),
    )


def primitive_suite() -> Splits:
    splits = small_primitives()
    # Their roots take many seconds, and we are compared with PyTorch on them.
    for number, (expression, sizes) in enumerate(primitives.EINSUM_TREES):
        splits["eval"].append(Benchmark(f"einsum_tree_{number}", partial(primitives.einsum_tree, expression, sizes)))
    return splits


def named(function: Callable[..., Program], *sizes: int, **flags: bool) -> Benchmark:
    return Benchmark("_".join([function.__name__, *flags, *map(str, sizes)]), partial(function, *sizes, **flags))
