# MlirRL-v0 with one whole transformation a step. All but `suite` and `reward` shapes the spaces: a change takes a new id.
entry_point: mlir_rl.env.v0.multi_discrete:MultiDiscreteEnv
suite: operators
reward: terminal
actions: [tile, interchange, parallelize, img2col, flatten, fuse, fuse_tile, split, pack, unroll, vectorize, stop]
sizes: [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 24, 28, 32, 48, 56, 64, 80, 96, 112, 128, 192, 224, 256, 384, 512, 768, 1024, 2048]
max_loops: 12
max_operands: 6
feature_version: 1
