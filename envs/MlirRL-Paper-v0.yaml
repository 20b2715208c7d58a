# The transformations and tile sizes of MLIR RL. All but `suite` and `reward` shapes the spaces: a change takes a new id.
suite: operators
reward: terminal
actions: [tile, interchange, parallelize, img2col, fuse, fuse_tile, vectorize, stop]
sizes: [1, 2, 4, 8, 16, 32, 64]
max_loops: 12
max_operands: 6
feature_version: 1
