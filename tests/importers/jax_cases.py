"""Writes StableHLO, its arguments and JAX's answers to a folder. JAX starts threads, so tests keep it out."""

import sys
from pathlib import Path

import jax
import numpy as np
from jax import numpy as jnp
from jax.sharding import PartitionSpec

jax.config.update("jax_num_cpu_devices", 4)


def mlp(x, first, second):
    hidden = jax.nn.relu(x @ first)
    return jax.nn.softmax(hidden @ second) * hidden.sum(), hidden


def cnn(image, weights):
    features = jax.lax.conv_general_dilated(image, weights, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    pooled = jax.lax.reduce_window(features, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return (jax.nn.gelu(pooled) + np.arange(3 * 3 * 4, dtype=np.float32).reshape(3, 3, 4),)


@jax.shard_map(
    mesh=jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,)),
    in_specs=(PartitionSpec(None, "d"), PartitionSpec("d", None)),
    out_specs=(PartitionSpec(),),
)
def sharded(x, weights):
    return (jax.nn.relu(jax.lax.psum(x @ weights, "d")),)


CASES = {mlp: [(5, 12), (12, 20), (20, 7)], cnn: [(2, 12, 12, 3), (3, 3, 3, 4)], sharded: [(8, 64), (64, 16)]}

for function, shapes in CASES.items():
    random = np.random.default_rng(0)
    arguments = [random.standard_normal(shape, np.float32) for shape in shapes]
    path = Path(sys.argv[1]) / function.__name__
    path.with_suffix(".mlir").write_text(jax.jit(function).lower(*arguments).as_text())
    np.savez(path.with_suffix(".in.npz"), *arguments)
    np.savez(path.with_suffix(".out.npz"), *jax.jit(function)(*arguments))
