"""Optimize a linalg program that is written by hand."""

import numpy as np

import mlir_rl

program = mlir_rl.Program.from_text("""
func.func @main(%a: tensor<96x200xf32>, %b: tensor<200x160xf32>, %c: tensor<96x160xf32>) -> tensor<96x160xf32> {
  %sum = linalg.matmul ins(%a, %b : tensor<96x200xf32>, tensor<200x160xf32>)
                       outs(%c : tensor<96x160xf32>) -> tensor<96x160xf32>
  return %sum : tensor<96x160xf32>
}""")
result = mlir_rl.optimize(program, budget=2)

a, b, c = (np.random.rand(*shape).astype(np.float32) for shape in ((96, 200), (200, 160), (96, 160)))
np.testing.assert_allclose(result.kernel(a, b, c), a @ b + c, rtol=1e-4)
print(f"{result.speedup:.1f} times as fast as the root, with {result.schedule}")
