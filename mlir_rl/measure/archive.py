"""A compact file of one CPU's measured schedules, which outlives any cache."""

import lzma
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveInt, ValidationError

from mlir_rl.errors import MlirRLError
from mlir_rl.files import replacing
from mlir_rl.machine import Machine

SUFFIX = ".json.xz"
MAX_BYTES = 1 << 30
"""Once it is decompressed."""


class Record(BaseModel):
    """The schedules of one program, on one number of threads, under one toolchain."""

    name: str
    split: str
    code: str
    threads: PositiveInt
    toolchain: str
    times_ns: dict[str, PositiveInt]
    """By the text of each schedule that gave the right answer."""
    second_times_ns: dict[str, PositiveInt] = {}
    """From measuring them again, which shows how well anything could predict the first."""
    in_turns: bool = False
    """Whether the faster schedules were timed in turns, and not one after another."""


class Archive(BaseModel):
    format: Literal[1] = 1
    machine: Machine
    records: list[Record] = []


def read_archive(path: Path) -> Archive:
    try:
        with lzma.open(path) as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise MlirRLError(f"{path}: it holds more than the limit of {MAX_BYTES >> 30} GiB")
        return Archive.model_validate_json(text)
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise MlirRLError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise MlirRLError(f"{path}: it is no archive of measurements in format 1 ({cause})") from None


def write_archive(path: Path, archive: Archive) -> None:
    with replacing(path) as draft:
        draft.write_bytes(lzma.compress(archive.model_dump_json().encode()))
