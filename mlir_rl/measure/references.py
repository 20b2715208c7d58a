"""A bounded store of programs' right answers, so that each is worked out once. Anything in it can be made anew."""

import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np

from mlir_rl.errors import MlirRLError
from mlir_rl.files import replacing
from mlir_rl.ir.program import Program
from mlir_rl.measure.inputs import Draw, Reference
from mlir_rl.reference.interval import Interval
from mlir_rl.runtime.buffers import Recipe
from mlir_rl.store import remove_oldest

FORMAT_VERSION = 3
"""Raise it when the layout, the reference or the way inputs are drawn changes."""
FOLDER_NAME = "references"
MAX_BYTES = 4 << 30
_HEADER = "header.json"


@dataclass(frozen=True)
class ReferenceStore:
    folder: Path
    max_bytes: int = MAX_BYTES

    def load(self, program: Program) -> Reference | None:
        path, buffers = self._path(program), program.signature.results
        try:
            with zipfile.ZipFile(path) as archive:  # it checks each member's checksum
                header, results = json.loads(archive.read(_HEADER)), []
                for number, (buffer, type_) in enumerate(zip(cycle(buffers), header["radii"])):
                    value = np.frombuffer(archive.read(f"value{number}"), buffer.dtype).reshape(buffer.shape)
                    radius = type_ and np.frombuffer(archive.read(f"radius{number}"), type_).reshape(buffer.shape)
                    results.append(Interval(value, radius))
        except Exception:  # a damaged archive raises errors of many kinds, and each only means a miss
            return None
        with suppress(OSError):
            path.touch()
        draw = Draw(Recipe(*header["recipe"]), header["index_limit"])
        return Reference(draw, results[: len(buffers)], header["caveat"], results[len(buffers) :])

    def save(self, program: Program, reference: Reference) -> None:
        """On a full disk nothing is stored, and the answer is simply worked out again when it is needed."""
        results = reference.results + reference.larger_results
        arrays = {
            f"{part}{number}": array
            for number, result in enumerate(results)
            for part, array in (("value", result.value), ("radius", result.radius))
            if array is not None
        }
        radii = [None if result.radius is None else result.radius.dtype.name for result in results]
        header = {**reference.draw._asdict(), "caveat": reference.caveat, "radii": radii}
        with suppress(OSError, MlirRLError):
            self.folder.mkdir(parents=True, exist_ok=True)
            remove_oldest(self.folder, self.max_bytes - sum(array.nbytes for array in arrays.values()))
            with replacing(self._path(program)) as draft, zipfile.ZipFile(draft, "w") as archive:
                archive.writestr(_HEADER, json.dumps(header))
                for name, array in arrays.items():
                    archive.writestr(name, array.reshape(-1).view(np.uint8).data)

    def _path(self, program: Program) -> Path:
        # NumPy does not promise the same random numbers from one release to the next.
        return self.folder / f"{program.hash}-v{FORMAT_VERSION}-numpy{np.__version__}.zip"
