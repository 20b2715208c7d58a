"""A bounded folder of things that can be made again, such as object files."""

from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from mlir_rl.errors import MlirRLError
from mlir_rl.files import replacing

FOLDER_NAME = "objects"
FORMAT_VERSION = 2
MAX_BYTES = 256 << 20
_DIGEST_BYTES = sha256().digest_size


class Store(NamedTuple):
    """A file holds a checksum and then its data. One that is damaged, or cannot be written, only costs time."""

    folder: Path
    scope: str
    """What else every entry depends on, such as the toolchain."""

    def get(self, key: str, make: Callable[[], bytes]) -> bytes:
        path = self.folder / sha256(f"{FORMAT_VERSION}\n{self.scope}\n{key}".encode()).hexdigest()
        with suppress(OSError):
            stored = path.read_bytes()
            if sha256(data := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
                path.touch()
                return data
        data = make()
        with suppress(OSError, MlirRLError):
            self.folder.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                draft.write_bytes(sha256(data).digest() + data)
        return data

    def trim(self) -> None:
        with suppress(OSError):
            remove_oldest(self.folder, MAX_BYTES)


def remove_oldest(folder: Path, most_bytes: int) -> None:
    files = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            files.append((path.stat(), path))
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        most_bytes -= status.st_size
        if most_bytes < 0:
            path.unlink(missing_ok=True)
