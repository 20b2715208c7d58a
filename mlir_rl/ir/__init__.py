"""Programs as data: ops, loops and accesses, read through the MLIR bindings."""

from mlir_rl import libllvm

libllvm.preload()
