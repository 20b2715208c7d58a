from mlir_rl import libllvm

libllvm.preload()
