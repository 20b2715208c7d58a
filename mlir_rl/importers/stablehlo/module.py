"""One block of a split program."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mlir_rl.files import AnyPath, make_folder, write_text

FORMAT_VERSION = 1
NAME_PREFIX = "mini_module_"
COMPUTE, COMMUNICATION = "compute", "communication"


@dataclass(frozen=True)
class MLIRModule:
    """A standalone StableHLO module, with the private functions that it calls."""

    id: int
    mlir_string: str = field(repr=False)
    block_type: str
    op_count: int
    op_count_expanded: int
    input_dims: list[str]
    output_dims: list[str]
    input_values: list[str]
    """Where each argument comes from: `argN` of the whole module, or an earlier block's `output_values`."""
    output_values: list[str]
    returns: dict[str, list[int]]
    """For each output that the whole module returns, its places among that module's results."""
    parent_module: str
    collective: str | None = None
    replica_groups: list[list[int]] | None = None
    comm_bytes: int | None = None

    @property
    def module_file(self) -> str:
        return f"{NAME_PREFIX}{self.id}.mlir"

    @property
    def hash(self) -> str:
        return hashlib.sha256(self.mlir_string.encode()).hexdigest()

    @property
    def metadata(self) -> dict[str, Any]:
        known = {key: value for key, value in asdict(self).items() if value is not None and key != "mlir_string"}
        return {"format": FORMAT_VERSION, **known, "module_file": self.module_file, "hash": self.hash}

    def save_to_files(self, output_dir: AnyPath) -> tuple[str, str]:
        """Write the `.mlir` and the `.json`, and give their paths."""
        make_folder(Path(output_dir))
        path = Path(output_dir) / self.module_file
        write_text(path, self.mlir_string)
        write_text(path.with_suffix(".json"), json.dumps(self.metadata, indent=2) + "\n")
        return str(path), str(path.with_suffix(".json"))
