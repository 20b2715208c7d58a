"""Optimize a contraction, and run it for a while."""

import numpy as np

import mlir_rl
from mlir_rl.benchmarks.primitives import run_for

program = mlir_rl.from_einsum("bij,bjk->bik", {"b": 4, "i": 50, "j": 64, "k": 96})
# The same as a tree: mlir_rl.from_einsum("[0,1,2],[0,2,3]->[0,1,3]", [4, 50, 64, 96])
kernel = mlir_rl.optimize(program, budget=2).kernel

a, b = np.random.rand(4, 50, 64).astype(np.float32), np.random.rand(4, 64, 96).astype(np.float32)
np.testing.assert_allclose(kernel(a, b), a @ b, rtol=1e-4)
print(f"{run_for(kernel, seconds=0.2).gflops:.1f} GFLOP/s")
