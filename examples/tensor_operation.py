"""Describe a batched product with a ReLU by its loops, and compile it with the schedule that they imply."""

import numpy as np

import mlir_rl
from mlir_rl.benchmarks.primitives import Dimension, TensorOperation

operation = TensorOperation(
    [
        Dimension("c", "shared", 8, stride_in0=32 * 48, stride_in1=48 * 64, stride_out=32 * 64),
        Dimension("m", "prim", 32, stride_in0=48, stride_in1=0, stride_out=64),
        Dimension("n", "prim", 64, stride_in0=0, stride_in1=1, stride_out=1),
        Dimension("k", "prim", 48, stride_in0=1, stride_in1=64, stride_out=0),
    ],
    main="gemm",
    first_touch="zero",
    last_touch="relu",
)
kernel = mlir_rl.compile(operation.program, operation.schedule, threads=2)

a, b = np.random.randn(8, 32, 48).astype(np.float32), np.random.randn(8, 48, 64).astype(np.float32)
np.testing.assert_allclose(kernel(a, b), np.maximum(a @ b, 0), atol=1e-3)
print(operation.schedule)
