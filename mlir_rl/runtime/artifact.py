"""A kernel as one file: a zip archive of its description, its objects and its weights."""

import json
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlir_rl.errors import MlirRLError, refuse_newer
from mlir_rl.files import replacing
from mlir_rl.runtime.buffers import Array
from mlir_rl.runtime.faults import Faults
from mlir_rl.runtime.isa import lacking
from mlir_rl.runtime.linking import Code, Memory
from mlir_rl.runtime.paging import stored
from mlir_rl.runtime.signature import Buffer, Signature

FORMAT_VERSION = 1
_DESCRIPTION = "kernel.json"
_PART_BYTES = 1 << 20
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, TypeError, ValueError, RuntimeError)


class Artifact(NamedTuple):
    code: Code
    signature: Signature
    weights: Sequence[Array]
    schedule: str
    threads: int


def write_artifact(path: Path, artifact: Artifact) -> None:
    code = artifact.code
    description = {"format": FORMAT_VERSION, "schedule": artifact.schedule, "threads": artifact.threads}
    description |= {"signature": asdict(artifact.signature), **code._asdict(), "objects": len(code.objects)}
    description |= {"faults": list(code.faults.causes.items()), "memory": code.memory._asdict()}
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr(_DESCRIPTION, json.dumps(description))
        for number, data in enumerate(code.objects):
            archive.writestr(f"objects/{number}.o", data)
        for number, weight in enumerate(artifact.weights):
            archive.writestr(f"weights/{number}", weight.reshape(-1).view(np.uint8).data)


def read_artifact(path: Path) -> Artifact:
    """The archive's checksums show damage before any of its code is linked."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise MlirRLError(f"{path}: {error.strerror}") from None
    try:
        with file, zipfile.ZipFile(file) as archive:
            if any(each.compress_type != zipfile.ZIP_STORED for each in archive.infolist()):  # it could hold any size
                raise MlirRLError(f"{path}: it is compressed, and so no kernel as kernel.save wrote it")
            description = json.loads(archive.read(_DESCRIPTION))
            _check_runs_here(path, description)
            return _artifact(archive, description)
    except (*_DAMAGE, OSError):
        raise MlirRLError(f"{path}: it is damaged, or no kernel that kernel.save wrote") from None


def _check_runs_here(path: Path, description: dict[str, Any]) -> None:
    refuse_newer(path, description["format"], FORMAT_VERSION)
    if missing := lacking(description["instructions"]):
        cause = f"it was compiled for instructions that this CPU lacks ({', '.join(missing)})"
        raise MlirRLError(f"{path}: {cause}; optimize the program on this machine")


def _artifact(archive: zipfile.ZipFile, description: dict[str, Any]) -> Artifact:
    groups = {
        group: tuple(Buffer(**each | {"shape": tuple(each["shape"])}) for each in buffers)
        for group, buffers in description["signature"].items()
    }

    def parts(number: int) -> Iterator[bytes]:
        with archive.open(f"weights/{number}") as member:
            yield from iter(partial(member.read, _PART_BYTES), b"")

    code = Code(**{name: description[name] for name in Code._fields})._replace(
        objects=[archive.read(f"objects/{number}.o") for number in range(description["objects"])],
        faults=Faults(dict(description["faults"])),
        memory=Memory(**description["memory"]),
    )
    weights = stored(groups["weights"], parts)
    return Artifact(code, Signature(**groups), weights, description["schedule"], description["threads"])
