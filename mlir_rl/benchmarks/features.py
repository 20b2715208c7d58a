"""MLIR RL's view of a benchmark set."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from tqdm import tqdm

from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.benchmarks.img2col import is_conv_2d, transform_img2col
from mlir_rl.benchmarks.roots import record
from mlir_rl.benchmarks.sources import select
from mlir_rl.errors import MlirRLError
from mlir_rl.files import AnyPath
from mlir_rl.ir.bindings import fresh_context, parse
from mlir_rl.ir.operation import Operation
from mlir_rl.ir.program import Program
from mlir_rl.measure.meter import Meter


@dataclass
class BenchmarkFeatures:
    bench_name: str
    code: str
    """MLIR with a `tag` on each linalg op."""
    operation_tags: list[str]
    operations: dict[str, Operation]
    root_exec_time: float
    """In nanoseconds."""


def extract_bench_features_from_code(name: str, code: str, root_time: float) -> BenchmarkFeatures:
    return _features(name, Program.from_text(code, name=name), root_time)


def extract_bench_features_from_file(name: str, path: AnyPath, root_time: float) -> BenchmarkFeatures:
    return _features(name, Program.from_file(path), root_time)


class Benchmarks:
    """The benchmarks that a JSON file lists, in its order. With no path, the built-in suite, timed on first use."""

    def __init__(
        self,
        is_training: bool = True,
        *,
        benchmarks_folder_path: AnyPath | None = None,
        json_file: AnyPath | None = None,
        eval_json_file: AnyPath | None = None,
    ) -> None:
        benchmarks = select(
            split="train" if is_training else "eval",
            benchmarks_folder_path=benchmarks_folder_path,
            json_file=json_file,
            eval_json_file=eval_json_file,
        )
        with Meter() as meter:
            measured = record([benchmark for benchmark in benchmarks if not benchmark.supplied], meter)
        self.data = [
            _loaded(benchmark, benchmark.supplied.time_ns if benchmark.supplied else measured[benchmark.name])
            for benchmark in tqdm(benchmarks, "Extracting features", unit="benchmark")
        ]

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> BenchmarkFeatures:
        return self.data[index]

    def __iter__(self) -> Iterator[BenchmarkFeatures]:
        return iter(self.data)


def _features(name: str, program: Program, root_time: float) -> BenchmarkFeatures:
    return BenchmarkFeatures(name, program.code, list(program.operations), dict(program.operations), root_time)


def _loaded(benchmark: Benchmark, root_time: float) -> BenchmarkFeatures:
    name, program = benchmark.name, benchmark.program
    if name.startswith("conv_2d_") and os.environ.get("DISABLE_IMG2COL", "").strip() != "1":
        with fresh_context():
            module = parse(program.code, program.origin)
            for tag, operation in program.operations.items():
                try:
                    if is_conv_2d(operation.operation_name):
                        transform_img2col(module, tag)
                except MlirRLError as error:
                    warnings.warn(f"{name}: {tag} stays a convolution: {error}", stacklevel=2)
            program = Program.from_text(str(module), name=name)
    return _features(name, program, root_time)
