"""Programs as data: ops, loops and accesses, read through the MLIR bindings."""
