"""Turn a torch.export file, or StableHLO text, into a linalg program with its weights beside it."""

import argparse
import zipfile
from pathlib import Path

from mlir_rl.cli.output import print_json
from mlir_rl.errors import MlirRLError
from mlir_rl.files import make_folder, read_text
from mlir_rl.importers.pytorch.files import from_export_file
from mlir_rl.importers.stablehlo.programs import read_stablehlo
from mlir_rl.ir.weights import file_beside


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="from torch.export.save, or StableHLO as text")
    parser.add_argument("-o", "--out", type=Path, metavar="FILE", help="by default, NAME.linalg.mlir beside the input")


def execute(options: argparse.Namespace) -> None:
    file: Path = options.file
    out: Path = options.out or file.parent / f"{file.stem}.linalg.mlir"
    if out.is_dir():
        out /= f"{file.stem}.linalg.mlir"
    if out.resolve() == file.resolve():
        raise MlirRLError(f"{out}: that is the input itself; choose another place with --out")
    if file.suffix.lower() in (".pt2", ".pt") or zipfile.is_zipfile(file):
        program = from_export_file(file, file.stem, str(file))
    else:
        program = read_stablehlo(read_text(file), file.stem, str(file))
    make_folder(out.parent)
    program.save(out)
    weights = str(file_beside(out)) if program.load_weights() or program.load_example() else None
    if options.json:
        print_json({"program": str(out), "weights": weights, "operations": len(program.operations)})
    else:
        print(f"Wrote {out}, with {len(program.operations)} linalg ops" + (f", and {weights}" if weights else ""))
