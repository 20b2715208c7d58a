"""A bounded store of roots' outputs, so that no episode runs a root again. Anything in it can be made anew."""

import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlir_rl.compiler.buffers import Array, Recipe
from mlir_rl.compiler.pipeline import PIPELINE_VERSION
from mlir_rl.errors import MlirRLError
from mlir_rl.files import replacing

FORMAT_VERSION = 1
"""Raise it when the layout, or the way inputs are drawn, changes."""
FOLDER_NAME = "references"
MAX_BYTES = 4 << 30


@dataclass(frozen=True)
class Reference:
    recipe: Recipe
    outputs: list[Array]
    root_ns: int


@dataclass(frozen=True)
class ReferenceStore:
    folder: Path
    max_bytes: int = MAX_BYTES

    def load(self, program_hash: str) -> Reference | None:
        path = self._path(program_hash)
        try:
            with np.load(path) as stored:
                signed, like_weights, scale, largest_integer, root_ns = stored["header"].tolist()
                outputs = [stored[f"arr_{number}"] for number in range(len(stored.files) - 1)]
            path.touch()
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
            return None
        return Reference(Recipe(bool(signed), bool(like_weights), scale, int(largest_integer)), outputs, int(root_ns))

    def save(self, program_hash: str, reference: Reference) -> None:
        """On a full disk nothing is stored, and the root simply runs again when it is needed."""
        with suppress(OSError, MlirRLError):
            self.folder.mkdir(parents=True, exist_ok=True)
            self._make_room(sum(output.nbytes for output in reference.outputs))
            with replacing(self._path(program_hash)) as draft, draft.open("wb") as file:
                np.savez(file, *reference.outputs, header=np.array([*reference.recipe, reference.root_ns], float))

    def _path(self, program_hash: str) -> Path:
        # NumPy does not promise the same random numbers from one release to the next.
        return self.folder / f"{program_hash}-v{FORMAT_VERSION}-p{PIPELINE_VERSION}-numpy{np.__version__}.npz"

    def _make_room(self, needed: int) -> None:
        files = []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                files.append((path.stat(), path))
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            needed += status.st_size
            if needed > self.max_bytes:
                path.unlink(missing_ok=True)
