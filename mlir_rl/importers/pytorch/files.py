"""Reading a file that `torch.export.save` wrote. This process need not import torch for it."""

import zipfile
from pathlib import Path

from mlir_rl.errors import ProgramError
from mlir_rl.importers.isolation import call_isolated
from mlir_rl.importers.lowered import Lowered
from mlir_rl.importers.tidying import tidied
from mlir_rl.ir.program import Program


def from_export_file(path: Path, name: str, origin: str) -> Program:
    if not zipfile.is_zipfile(path):
        raise ProgramError(
            f"{origin}: {'it is no file of torch.export.save' if path.is_file() else 'there is no such file'}"
        )
    return program_of(
        call_isolated("mlir_rl.importers.pytorch.lowering:lower_file", origin, path.absolute()), name, origin
    )


def program_of(lowered: Lowered, name: str, origin: str) -> Program:
    """Each op is written without regard to the others, so many of them repeat a fill or a transpose."""
    return tidied(lowered, name, origin, "canonicalize,cse")
