"""Write one HTML page, and its figures as CSV, for a run, a multirun folder or an evaluation."""

import argparse
import sys
from pathlib import Path

import yaml

from mlir_rl.benchmarks.sources import select
from mlir_rl.cli.output import print_json
from mlir_rl.errors import MlirRLError
from mlir_rl.files import make_folder, read_text
from mlir_rl.process import uninterrupted

_OVERRIDES = Path(".hydra/overrides.yaml")
_NO_SETTING = ("seed=", "resume=")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a run's folder, a folder of runs, or the JSON of `evaluate`")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: report, in or beside PATH")


def execute(options: argparse.Namespace) -> None:
    # These import torch, which the other commands should not wait for.
    with uninterrupted():
        from mlir_rl.agent import checkpoint
        from mlir_rl.evaluation import record, subjects
        from mlir_rl.evaluation.evaluate import Protocol, evaluate
        from mlir_rl.evaluation.report import write_report
        from mlir_rl.evaluation.tables import TrainingRun

    path: Path = options.path
    runs = [] if path.is_dir() else [TrainingRun(path.stem, path.stem, [], record.read_evaluation(path))]
    checkpoints = sorted(path.rglob(checkpoint.FILE_NAME), key=lambda each: (len(str(each)), each))
    if not runs and not checkpoints:
        raise MlirRLError(f"{path}: it holds no run, since there is no {checkpoint.FILE_NAME} in or below it")
    out = options.out or (path if path.is_dir() else path.parent) / "report"
    make_folder(out)
    for file in checkpoints:
        folder, stored = file.parent, file.with_name(record.FILE_NAME)
        evaluation = record.read_evaluation(stored) if stored.exists() else None
        if not evaluation or evaluation.checkpoint_sha256 != subjects.digest(file):
            print(f"{folder} has no {record.FILE_NAME} of its checkpoint: evaluating it", file=sys.stderr)
            subject = subjects.of_checkpoint(folder)
            evaluation = evaluate(subject, select(split="eval", **subject.selection), Protocol())
            if stored.exists():
                stored.replace(stored.with_name(f"evaluation-{subjects.digest(stored)[:8]}.json"))
            evaluation.write(stored)
        name = folder.resolve().name if folder == path else str(folder.relative_to(path))
        runs.append(TrainingRun(name, _setting(folder), checkpoint.load(file).get("curve", []), evaluation))
    files = write_report(runs, out)
    if options.json:
        print_json([str(file) for file in files])
    else:
        print(*(f"Wrote {file}" for file in files), sep="\n")


def _setting(folder: Path) -> str:
    """Equal for runs that differ in their seed alone."""
    file = folder / _OVERRIDES
    try:
        overrides = yaml.safe_load(read_text(file)) if file.exists() else []
        return " ".join(sorted(each for each in overrides if not each.startswith(_NO_SETTING))) or "default"
    except (yaml.YAMLError, TypeError, AttributeError):
        raise MlirRLError(f"{file}: it is no list of overrides") from None
