"""Choosing a suite's programs, and dealing them out to its splits."""

import hashlib
from collections.abc import Iterable
from itertools import chain, cycle

from mlir_rl.benchmarks.benchmark import Benchmark

SPLITS = ("train", "validation", "eval")
_CYCLE = ("eval", "train", "train", "train", "validation", "train", "train", "train")

Splits = dict[str, list[Benchmark]]
Sized = tuple[int, Benchmark]
"""A benchmark, after its number of iterations."""


def sample(candidates: Iterable[Sized], count: int, least: float, most: float) -> list[Benchmark]:
    """The same `count` every time, of those that have from `least` to `most` iterations."""
    fitting = {benchmark.name: benchmark for iterations, benchmark in candidates if least <= iterations <= most}
    return [fitting[name] for name in sorted(fitting, key=lambda name: hashlib.sha256(name.encode()).digest())[:count]]


def dealt(*families: Iterable[Benchmark]) -> Splits:
    """Each split gets its share of each family."""
    splits: Splits = {split: [] for split in SPLITS}
    for split, benchmark in zip(cycle(_CYCLE), chain(*families)):
        splits[split].append(benchmark)
    return splits
