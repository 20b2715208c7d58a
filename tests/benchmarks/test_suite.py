from collections import Counter

from mlir_rl.benchmarks.sources import SPLITS, select

FAMILIES = {"matmul", "batch_matmul", "conv", "depthwise_conv", "pooling", "elementwise"}


def test_splits_share_no_program_and_each_has_every_family():
    splits = [[benchmark.program for benchmark in select(split=split)] for split in SPLITS]
    hashes = Counter(program.hash for programs in splits for program in programs)
    assert len(hashes) >= 300
    assert max(hashes.values()) == 1
    assert all({program.family for program in programs} == FAMILIES for programs in splits)
