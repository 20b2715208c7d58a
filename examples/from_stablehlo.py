"""Optimize a JAX function, by way of StableHLO. Needs the extra `stablehlo`."""

import jax
import numpy as np

import mlir_rl


@jax.jit
def layer(x, weights):
    return jax.nn.relu(x @ weights)


x, weights = np.random.randn(64, 200).astype(np.float32), np.random.randn(200, 96).astype(np.float32)
result = mlir_rl.optimize(mlir_rl.from_stablehlo(layer.lower(x, weights).as_text()), budget=2)

np.testing.assert_allclose(result.kernel(x, weights), layer(x, weights), rtol=1e-4, atol=1e-3)
print(f"{result.speedup:.1f} times as fast as the root, with {result.schedule}")
