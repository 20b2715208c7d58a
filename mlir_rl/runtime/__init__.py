"""Running compiled code. Nothing here imports torch or MLIR, so that a saved kernel needs neither."""
