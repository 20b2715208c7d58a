# The programs and moves of MlirRL-v1, with a string in and a string out.
entry_point: mlir_rl.env.text.environment:TextEnv
suite: operators
reward: terminal
actions: [fuse, fold, layout, winograd, img2col, flatten, split, vectorize, unroll, tile, interchange, pack, prefetch, fuse_tile, parallelize, stop]
sizes: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 112, 128, 192, 224, 256, 384, 512, 768, 1024, 2048]
max_loops: 12
max_operands: 6
feature_version: 2
