"""Optimize a linalg program that is written by hand."""

from pathlib import Path

import numpy as np

import mlir_rl

program = mlir_rl.Program.from_file(Path(__file__).with_name("matmul.mlir"))
result = mlir_rl.optimize(program, budget=2)

a, b, c = (np.random.rand(*shape).astype(np.float32) for shape in ((96, 200), (200, 160), (96, 160)))
np.testing.assert_allclose(result.kernel(a, b, c), a @ b + c, rtol=1e-4)
print(f"{result.speedup:.1f} times as fast as the root, with {result.schedule}")
