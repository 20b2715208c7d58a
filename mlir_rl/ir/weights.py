"""Weights that travel beside a program: its text names them, and a mapping or an `.npz` file holds their values."""

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mlir import ir
from numpy.typing import NDArray

from mlir_rl.errors import ProgramError, refuse_newer
from mlir_rl.files import replacing
from mlir_rl.ir.bindings import place, walk
from mlir_rl.runtime.dtypes import dtype_of, is_bfloat16
from mlir_rl.runtime.signature import Buffer, Signature

FORMAT_VERSION = 1
_VERSION_KEY = "/format"
_STORED_BF16 = np.dtype("V2")
"""NumPy's format has no name for bfloat16, and stores it as two raw bytes."""
_STORED_RESOURCE = re.compile(r'^ +("?[^\n]*?"?): "0x', re.MULTILINE)

Weights = Mapping[str, NDArray[Any]]


class Example(NamedTuple):
    """The inputs that a program was imported with, and what its framework gave for them."""

    arguments: tuple[NDArray[Any], ...]
    results: tuple[NDArray[Any], ...]


def file_beside(program_file: Path) -> Path:
    return program_file.with_suffix(".weights.npz")


def write_weights(path: Path, weights: Weights) -> None:
    arrays: dict[str, Any] = {_VERSION_KEY: np.array(FORMAT_VERSION), **weights}
    # `np.savez` takes names as keywords, and a weight may be called `file`.
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.view(_STORED_BF16) if is_bfloat16(array.dtype) else array, allow_pickle=False)


def load_weights(source: Weights | Path, signature: Signature, origin: str) -> Weights:
    """The value of each named weight, checked against its type."""
    named = {buffer.name: buffer for buffer in signature.weights if buffer.name is not None}
    if not named:
        return {}
    where = str(source) if isinstance(source, Path) else "its text; load it with Program.from_file"
    weights = _read(source, origin) if isinstance(source, Path) else source
    for name, buffer in named.items():
        if name not in weights:
            raise ProgramError(f"{origin}: the weight {name!r} is not in {where}")
        if not _fits(weights[name], buffer):
            found = f"{weights[name].dtype} {weights[name].shape}"
            raise ProgramError(f"{origin}: the weight {name!r} must be {buffer}, and is {found} in {where}")
    return weights


def example_arrays(example: Example | None) -> Weights:
    """An example travels with the weights, under names that no weight has."""
    groups = example._asdict().items() if example else ()
    return {f"/{group}/{number}": array for group, arrays in groups for number, array in enumerate(arrays)}


def load_example(source: Weights | Path, signature: Signature, origin: str) -> Example | None:
    """None if there is none, or if the text has been edited to take or give other buffers."""
    if isinstance(source, Path):
        source = _read(source, origin, prefix="/") if source.is_file() else {}
    groups = []
    for group in Example._fields:
        named = {f"/{group}/{number}": buffer for number, buffer in enumerate(getattr(signature, group))}
        if any(name not in source or not _fits(source[name], buffer) for name, buffer in named.items()):
            return None
        groups.append(tuple(source[name] for name in named))
    return Example(*groups)


def _fits(array: NDArray[Any], buffer: Buffer) -> bool:
    return (array.shape, array.dtype) == (buffer.shape, buffer.dtype)


def check_resources(module: ir.Module, printed: str, origin: str) -> None:
    """MLIR parses a resource whose data was elided, and fails only in LLVM. The bindings cannot ask for the data."""
    if "dense_resource<" not in printed:
        return
    stored = set(_STORED_RESOURCE.findall(printed.rpartition("{-#")[2]))
    for op in walk(module):
        if op.name == "arith.constant" and (value := str(op.attributes["value"])).startswith("dense_resource<"):
            name = value.removeprefix("dense_resource<").rpartition("> : ")[0]
            if name not in stored:
                raise ProgramError(
                    f"{place(op.location, origin)}: the weights of {name} were removed (elided) from this text; "
                    "print it with its resources, or import the model itself with mlir-rl import"
                )


def _read(path: Path, origin: str, prefix: str = "") -> Weights:
    try:
        with path.open("rb") as file:
            archive = np.lib.npyio.NpzFile(file)
            weights = {name: archive[name] for name in archive if name.startswith(prefix)}
    except OSError as error:
        raise ProgramError(f"{origin}: its weights are missing: {path}: {error.strerror}") from None
    except (EOFError, ValueError, zipfile.BadZipFile):
        raise ProgramError(f"{path}: it is damaged, or no file of weights") from None
    refuse_newer(path, int(weights.pop(_VERSION_KEY, FORMAT_VERSION)), FORMAT_VERSION, ProgramError)
    return {name: each.view(dtype_of("bf16")) if each.dtype == _STORED_BF16 else each for name, each in weights.items()}
