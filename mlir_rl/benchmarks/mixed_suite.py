"""What a general policy learns from: the operators, blocks and primitives, and many more at random sizes."""

from itertools import islice

from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.benchmarks.block_suite import block_suite
from mlir_rl.benchmarks.kernel_list import kernel_list
from mlir_rl.benchmarks.operator_suite import operator_suite
from mlir_rl.benchmarks.primitive_suite import small_primitives
from mlir_rl.benchmarks.random_shapes import Extents, random_benchmarks
from mlir_rl.benchmarks.splits import Splits

_RANDOM = {"eval": 40, "validation": 60, "train": 4000}


def mixed_suite() -> Splits:
    """No program to train on has the loops of one in another split, or of one on the kernel list."""
    suites = (operator_suite(), block_suite(), small_primitives())
    splits = {split: [benchmark for suite in suites for benchmark in suite[split]] for split in _RANDOM}
    taken = {shape_of(each) for benchmarks in (kernel_list(), *splits.values()) for each in benchmarks}
    # The suites are split one by one, so a block may be built around another split's operator.
    held_out = {shape_of(each) for each in (*kernel_list(), *splits["eval"], *splits["validation"])}
    splits["train"] = [each for each in splits["train"] if shape_of(each) not in held_out]
    for seed, (split, count) in enumerate(_RANDOM.items()):
        fresh = (each for each in random_benchmarks(seed) if _unordered(each[0]) not in taken)
        for extents, benchmark in islice(fresh, count):
            taken.add(_unordered(extents))
            splits[split].append(benchmark)
    return splits


def shape_of(benchmark: Benchmark) -> Extents:
    longest = max(benchmark.program.operations.values(), key=lambda operation: operation.iterations)
    return _unordered(tuple(loop.extent for loop in longest.loops))


def _unordered(extents: Extents) -> Extents:
    return tuple(sorted(extent for extent in extents if extent > 1))
