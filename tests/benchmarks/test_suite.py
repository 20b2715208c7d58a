from collections import Counter

from mlir_rl.benchmarks.kernel_list import AGAINST_TVM, kernel_list
from mlir_rl.benchmarks.sources import SPLITS, SUITES, select

FAMILIES = {"matmul", "batch_matmul", "conv", "depthwise_conv", "pooling", "elementwise"}


def test_splits_share_no_program_and_each_has_every_family():
    splits = [[benchmark.program for benchmark in select(split=split)] for split in SPLITS]
    hashes = Counter(program.hash for programs in splits for program in programs)
    assert len(hashes) >= 300
    assert max(hashes.values()) == 1
    assert all({program.family for program in programs} == FAMILIES for programs in splits)


def test_nothing_is_trained_or_tuned_on_the_kernel_list():
    listed = {benchmark.program.hash: benchmark.name for benchmark in kernel_list()}
    seen = [benchmark for suite in SUITES for split in ("train", "validation") for benchmark in select(suite, split)]
    assert len(listed) >= 32
    assert set(AGAINST_TVM) < set(listed.values())
    assert not [benchmark.name for benchmark in seen if benchmark.program.hash in listed]
