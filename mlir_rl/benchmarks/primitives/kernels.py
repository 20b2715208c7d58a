"""The primitives, in f32 on row-major tensors."""

import numbers
from collections.abc import Sequence

from mlir_rl.benchmarks.primitives.unary import BODIES
from mlir_rl.errors import ProgramError
from mlir_rl.importers.einsum import from_einsum
from mlir_rl.ir.builder import Builder, TensorValue
from mlir_rl.ir.program import Program

EINSUM_TREES = (
    ("[2,0],[1,2]->[1,0]", (1600, 1600, 1600)),
    (
        "[[8,4],[7,3,8]->[7,3,4]],[[[2,6,7],[1,5,6]->[1,2,5,7]],[0,5]->[0,1,2,7]]->[0,1,2,3,4]",
        (100, 72, 128, 128, 3, 71, 305, 32, 3),
    ),
    (
        "[[[[3,6,8,9]->[8,6,9,3]],[[2,5,7,9]->[7,5,2,9]]->[7,8,5,6,2,3]],[0,4,5,6]->[0,4,7,8,2,3]],[1,4,7,8]->[0,1,2,3]",
        (60, 60, 20, 20, 8, 8, 8, 8, 8, 8),
    ),
)


def gemm(m: int, n: int, k: int) -> Program:
    """Takes `m x k` and `k x n`."""
    build = _builder("gemm", m=m, n=n, k=k)
    product = build.product("mk,kn->mn", [build.argument(m, k), build.argument(k, n)], build.filled((m, n)))
    return _program(build, product, "gemm", m, n, k)


def brgemm(m: int, n: int, k: int, br: int) -> Program:
    """Takes `br x m x k` and `br x k x n`, and sums the `br` products."""
    build = _builder("brgemm", m=m, n=n, k=k, br=br)
    total = build.product("bmk,bkn->mn", [build.argument(br, m, k), build.argument(br, k, n)], build.filled((m, n)))
    return _program(build, total, "brgemm", m, n, k, br)


def zero(m: int, n: int) -> Program:
    """Takes no argument."""
    build = _builder("zero", m=m, n=n)
    return _program(build, build.filled((m, n)), "zero", m, n)


def identity(m: int, n: int, transposed: bool = False) -> Program:
    return _unary("identity", m, n, transposed)


def relu(m: int, n: int, transposed: bool = False) -> Program:
    return _unary("relu", m, n, transposed)


def square(m: int, n: int, transposed: bool = False) -> Program:
    return _unary("square", m, n, transposed)


def reciprocal(m: int, n: int) -> Program:
    return _unary("reciprocal", m, n)


def fast_sigmoid(m: int, n: int) -> Program:
    """`0.5 * (x / (1 + |x|) + 1)`"""
    return _unary("fast_sigmoid", m, n)


def taylor_sigmoid(m: int, n: int) -> Program:
    """`1/2 + x/4 - x^3/48 + x^5/480`"""
    return _unary("taylor_sigmoid", m, n)


def interpolated_sigmoid(m: int, n: int) -> Program:
    """Linear between the sigmoid's values at -8, -7.5, ... 7.5, and level outside them."""
    return _unary("interpolated_sigmoid", m, n)


def einsum_tree(expression: str, sizes: Sequence[int]) -> Program:
    return from_einsum(expression, sizes)


def check_whole(origin: str, least: int, **sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, numbers.Integral) or isinstance(size, bool) or int(size) < least:
            raise ProgramError(f"{origin}: {name} must be a whole number of at least {least}, not {size!r}")


def _unary(name: str, m: int, n: int, transposed: bool = False) -> Program:
    build = _builder(name, m=m, n=n)
    subscripts, output = ("mn->nm", build.empty((n, m))) if transposed else ("mn->mn", build.empty((m, n)))
    result = build.generic(subscripts, [build.argument(m, n)], output, BODIES[name](build))
    return _program(build, result, name + "_transposed" * transposed, m, n)


def _builder(name: str, **sizes: int) -> Builder:
    check_whole(name, 1, **sizes)
    return Builder()


def _program(build: Builder, result: TensorValue, *name: object) -> Program:
    return Program.from_text(build.text(result), name="_".join(map(str, name)))
