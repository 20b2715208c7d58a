"""Finding the evaluations that a report is about."""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mlir_rl.agent import checkpoint
from mlir_rl.benchmarks.sources import select
from mlir_rl.errors import MlirRLError
from mlir_rl.evaluation import record, subjects
from mlir_rl.evaluation.evaluate import Protocol, evaluate_subject
from mlir_rl.evaluation.overrides import setting_and_seed
from mlir_rl.evaluation.record import Evaluation


class Run(NamedTuple):
    name: str
    setting: str
    """Runs with the same one are seeds of one agent."""
    seed: int
    curve: Sequence[tuple[int, float]]
    """Of its training, if it had any."""
    evaluation: Evaluation


def files_in(path: Path) -> list[Path]:
    """The checkpoints in or below a folder, or else its evaluations."""
    if not path.exists():
        raise MlirRLError(f"{path}: No such file or directory")
    if not path.is_dir():
        return [path]
    found = list(path.rglob(checkpoint.FILE_NAME)) or list(path.rglob("*.json"))
    if not found:
        raise MlirRLError(f"{path}: it holds no run, since there is no {checkpoint.FILE_NAME} or .json in or below it")
    return sorted(found, key=lambda each: (len(str(each)), each))


def runs_in(paths: Sequence[Path]) -> list[Run]:
    """A run without an evaluation of its present checkpoint is evaluated, once the evaluation files have been read."""
    files = {file.resolve(): (file, path) for path in paths for file in files_in(path)}.values()
    places = {file: file.parent if file.name == checkpoint.FILE_NAME else file.with_suffix("") for file, _ in files}
    names = {file: _name(places[file], path) for file, path in files}
    counts = Counter(names.values())
    names = {file: str(places[file]) if counts[name] > 1 else name for file, name in names.items()}
    stored = {file: record.read_evaluation(file) for file in names if file.name != checkpoint.FILE_NAME}
    return [
        Run(name, each.agent or each.subject, each.seed, [], each)
        if (each := stored.get(file))
        else _trained(file, name)
        for file, name in names.items()
    ]


def _name(place: Path, path: Path) -> str:
    return str(place.relative_to(path)) if path in place.parents else place.resolve().name


def _trained(file: Path, name: str) -> Run:
    folder, stored = file.parent, file.with_name(record.FILE_NAME)
    evaluation = record.read_evaluation(stored) if stored.exists() else None
    if not evaluation or evaluation.checkpoint_sha256 != subjects.digest(file):
        print(f"{folder} has no {record.FILE_NAME} of its checkpoint: evaluating it", file=sys.stderr)
        subject = subjects.of_checkpoint(folder)
        evaluation = evaluate_subject(subject, select(split="eval", **subject.selection), Protocol())
        if stored.exists():
            stored.replace(stored.with_name(f"evaluation-{subjects.digest(stored)[:8]}.json"))
        evaluation.write(stored)
    return Run(name, *setting_and_seed(folder), checkpoint.load(file).get("curve", []), evaluation)
