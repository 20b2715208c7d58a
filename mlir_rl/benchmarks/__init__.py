"""Benchmark sets: the built-in suites, and folders of users' programs."""

from mlir_rl.benchmarks.features import (
    BenchmarkFeatures,
    Benchmarks,
    extract_bench_features_from_code,
    extract_bench_features_from_file,
)
from mlir_rl.benchmarks.img2col import transform_img2col

__all__ = [
    "BenchmarkFeatures",
    "Benchmarks",
    "extract_bench_features_from_code",
    "extract_bench_features_from_file",
    "transform_img2col",
]
