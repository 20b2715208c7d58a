from collections import Counter

import pytest

import mlir_rl
from mlir_rl.benchmarks.kernel_list import AGAINST_TVM, kernel_list
from mlir_rl.benchmarks.mixed_suite import shape_of
from mlir_rl.benchmarks.sources import SPLITS, SUITES, select
from tests.support import arguments_for, assert_close, random_plan

FAMILIES = {"matmul", "batch_matmul", "conv", "depthwise_conv", "pooling", "elementwise"}
FIXED = [suite for suite in SUITES if suite not in ("mixed", "leaderboard")]  # those two draw on the others


def programs_of(suite):
    return [benchmark.program for split in SPLITS for benchmark in select(suite, split)]


def test_no_program_is_listed_twice_in_any_suite_or_split():
    programs = [program for suite in FIXED for program in programs_of(suite)]
    hashes = Counter(program.hash for program in programs)
    assert not [program.name for program in programs if hashes[program.hash] > 1]


def test_the_mixed_suite_trains_on_no_shape_that_is_held_out():
    fixed = {benchmark.name for suite in FIXED for benchmark in select(suite, "train")}
    drawn = [benchmark for benchmark in select("mixed", "train") if benchmark.name not in fixed]
    from_suites = [benchmark for benchmark in select("mixed", "train") if benchmark.name in fixed]
    held_out = [*kernel_list(), *select("mixed", "eval"), *select("mixed", "validation")]
    shapes = set(map(shape_of, held_out))
    assert len({benchmark.name for benchmark in drawn}) == len(drawn) >= 4000
    assert len(from_suites) > 300
    assert not [benchmark.name for benchmark in (*from_suites, *drawn[::4]) if shape_of(benchmark) in shapes]


def test_each_split_of_the_operators_has_every_family():
    splits = [[benchmark.program for benchmark in select(split=split)] for split in SPLITS]
    assert sum(map(len, splits)) >= 300
    assert all({program.family for program in programs} == FAMILIES for programs in splits)


def test_nothing_is_trained_or_tuned_on_the_kernel_list():
    listed = {benchmark.program.hash: benchmark.name for benchmark in kernel_list()}
    seen = [benchmark for suite in FIXED for split in ("train", "validation") for benchmark in select(suite, split)]
    assert len(listed) >= 32
    assert set(AGAINST_TVM) < set(listed.values())
    assert not [benchmark.name for benchmark in seen if benchmark.program.hash in listed]


def test_blocks_are_short_chains_or_deep_contractions_on_memrefs():
    for program in programs_of("blocks"):
        operations = list(program.operations.values())
        assert 2 <= len(operations) <= 8, program.name
        assert all(operation.compute for operation in operations), program.name
        if program.name.endswith("_f64"):
            assert 8 <= max(len(operation.loops) for operation in operations) <= 12, program.name
            assert not any(operation.on_tensors for operation in operations)


@pytest.mark.parametrize("kind", ["linear", "feed", "conv", "depthwise", "attention", "baryon", "propagator"])
def test_a_block_keeps_its_result_under_random_schedules(kind):
    program = min((p for p in programs_of("blocks") if p.name.startswith(kind)), key=lambda program: program.flops)
    arguments = arguments_for(program)
    want = mlir_rl.compile(program)(*arguments)
    for seed in range(2):
        schedule = random_plan(program, seed).schedule
        got = mlir_rl.compile(program, schedule)(*arguments)
        assert_close(*((each[-1] if isinstance(each, tuple) else each) for each in (got, want)), schedule)


def test_the_models_have_the_sizes_that_they_are_known_by():
    weights = {b.name: sum(w.bytes for w in b.program.signature.weights) / 4e6 for b in select("models", "eval")}
    known = {"resnet18_224": 11.69, "mobilenet_v2_224": 3.50, "vgg16_224": 138.36, "encoder_layer_128": 3.15}
    assert weights == pytest.approx(known, abs=0.02)
