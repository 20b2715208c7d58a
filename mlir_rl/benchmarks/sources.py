"""Where benchmarks come from: a built-in suite, a list of files, or a folder with its JSON."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

from mlir_rl.benchmarks.benchmark import Benchmark, SuppliedTime
from mlir_rl.benchmarks.block_suite import block_suite
from mlir_rl.benchmarks.mixed_suite import mixed_suite
from mlir_rl.benchmarks.model_suite import model_suite
from mlir_rl.benchmarks.operator_suite import operator_suite
from mlir_rl.benchmarks.primitive_suite import primitive_suite
from mlir_rl.benchmarks.splits import SPLITS, Splits
from mlir_rl.benchmarks.times_file import read_times
from mlir_rl.errors import MlirRLError
from mlir_rl.files import AnyPath
from mlir_rl.ir.program import Program

SUITES: dict[str, Callable[[], Splits]] = {
    "operators": cache(operator_suite),
    "blocks": cache(block_suite),
    "models": cache(model_suite),
    "primitives": cache(primitive_suite),
    "mixed": cache(mixed_suite),
    # Few enough that a row with 256 measurements takes minutes, and still with every family.
    "leaderboard": lambda: {**SUITES["operators"](), "eval": SUITES["operators"]()["eval"][::3]},
}


def select(
    suite: str = "operators",
    split: str = "train",
    files: Sequence[AnyPath | Program] | AnyPath | Program | None = None,
    benchmarks_folder_path: AnyPath | None = None,
    json_file: AnyPath | None = None,
    eval_json_file: AnyPath | None = None,
) -> list[Benchmark]:
    """Users' own programs are in every split, unless `eval_json_file` names others for the eval split."""
    if split not in SPLITS:
        raise MlirRLError(f"split must be one of {', '.join(SPLITS)}, not {split!r}")
    if files is not None:
        if benchmarks_folder_path or json_file or eval_json_file:
            raise MlirRLError("give either files, or benchmarks_folder_path and its JSON files, not both")
        return from_files([files] if isinstance(files, str | bytes) or not isinstance(files, Iterable) else files)
    listing = eval_json_file if split == "eval" and eval_json_file else json_file
    if listing:
        return from_json(Path(benchmarks_folder_path or Path(listing).parent), Path(listing))
    if benchmarks_folder_path:
        return from_folder(Path(benchmarks_folder_path))
    if suite not in SUITES:
        raise MlirRLError(f"suite must be one of {', '.join(SUITES)}, not {suite!r}")
    return list(SUITES[suite]()[split])


def from_files(files: Iterable[AnyPath | Program]) -> list[Benchmark]:
    """Programs that share a name, as those from one importer do, are numbered from the second on."""
    sources = list(dict.fromkeys(map(_source, files)))
    if not sources:
        raise MlirRLError("files is empty: name at least one .mlir file")
    paths = [source for source in sources if isinstance(source, Path)]
    counts = Counter(path.stem for path in paths)
    for name, times in counts.most_common(1):
        if times > 1:
            clashing = " and ".join(str(path) for path in paths if path.stem == name)
            raise MlirRLError(f"{clashing} would both be the benchmark {name!r}: rename one")
    benchmarks = []
    for source in sources:
        if isinstance(source, Path):
            benchmarks.append(Benchmark(source.stem, _existing(source)))
            continue
        name = source.name
        while name in counts:
            counts[source.name] += 1
            name = f"{source.name}_{counts[source.name]}"
        counts[name] = 1
        benchmarks.append(Benchmark(name, source))
    return benchmarks


def _source(file: object) -> Path | Program:
    if isinstance(file, Program):
        return file
    if not isinstance(file, str | os.PathLike):
        raise MlirRLError(f"files takes paths and Programs, not {type(file).__name__}")
    return Path(file)


def from_folder(folder: Path) -> list[Benchmark]:
    files = sorted(folder.glob("[!.]*.mlir"))
    if not files:
        raise MlirRLError(f"{folder}: {'it holds no .mlir file' if folder.is_dir() else 'there is no such folder'}")
    return from_files(files)


def from_json(folder: Path, json_file: Path) -> list[Benchmark]:
    return [
        Benchmark(name, listed_file(folder, name, json_file), SuppliedTime(time, json_file))
        for name, time in read_times(json_file, folder).items()
    ]


def listed_file(folder: Path, name: str, json_file: Path) -> Path:
    return _existing(folder / f"{name}.mlir", f", and {json_file} lists it")


def _existing(path: Path, note: str = "") -> Path:
    if not os.path.isfile(path):
        raise MlirRLError(f"{path}: there is no such file{note}")
    return path
