"""Reading a file that `torch.export.save` wrote. This process need not import torch for it."""

import zipfile
from pathlib import Path

from mlir_rl.errors import ProgramError
from mlir_rl.importers.isolation import call_isolated, require_extra
from mlir_rl.importers.tidying import tidied
from mlir_rl.ir.program import Program


def from_export_file(path: Path, name: str, origin: str) -> Program:
    require_extra("torch-import")
    if not zipfile.is_zipfile(path):
        raise ProgramError(
            f"{origin}: {'it is no file of torch.export.save' if path.is_file() else 'there is no such file'}"
        )
    return tidied(call_isolated("mlir_rl.importers.pytorch.lowering:lower", origin, path.absolute()), name, origin)
