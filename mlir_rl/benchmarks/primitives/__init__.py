"""Tensor primitives, einsum trees and the tensor operation, after mini_jit. Each function gives a `Program`."""

from mlir_rl.benchmarks.primitives.kernels import (
    EINSUM_TREES,
    brgemm,
    einsum_tree,
    fast_sigmoid,
    gemm,
    identity,
    interpolated_sigmoid,
    reciprocal,
    relu,
    square,
    taylor_sigmoid,
    zero,
)
from mlir_rl.benchmarks.primitives.tensor_operation import Dimension, TensorOperation
from mlir_rl.benchmarks.primitives.throughput import Throughput, run_for

__all__ = [
    "EINSUM_TREES",
    "Dimension",
    "TensorOperation",
    "Throughput",
    "brgemm",
    "einsum_tree",
    "fast_sigmoid",
    "gemm",
    "identity",
    "interpolated_sigmoid",
    "reciprocal",
    "relu",
    "run_for",
    "square",
    "taylor_sigmoid",
    "zero",
]
