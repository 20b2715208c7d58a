"""MLIR RL's JSON of root times: `{name: nanoseconds}`, for the files `<name>.mlir` of a folder."""

import json
import math
import shlex
from pathlib import Path
from typing import Any

from mlir_rl.errors import MlirRLError
from mlir_rl.files import read_json

DEFAULT_NAME = "execution_times.json"
LEAST_NANOSECONDS = 100
"""Calling a kernel takes longer than this, so a smaller time is in another unit."""


def record_command(folder: Path, json_file: Path) -> str:
    return shlex.join(["mlir-rl", "record", str(folder), "--update", str(json_file)])


def read_entries(json_file: Path) -> dict[str, Any]:
    """The names, checked, with whatever stands beside them."""
    entries = read_json(json_file, parse_int=float)
    if not isinstance(entries, dict) or not entries:
        raise MlirRLError(f'{json_file}: expected an object such as {{"name": 1500000}}, with at least one benchmark')
    for name in entries:
        if not name.isprintable() or Path(name).is_absolute() or ".." in Path(name).parts:
            raise MlirRLError(f"{json_file}: the name {name!r} is not that of a file inside the benchmarks folder")
    return entries


def read_times(json_file: Path, folder: Path) -> dict[str, float]:
    entries = read_entries(json_file)
    for name, time in entries.items():
        if not isinstance(time, float) or not 0 < time < math.inf:
            shown = f"{time:g}" if isinstance(time, float) else json.dumps(time)[:40]
            raise MlirRLError(
                f"{json_file}: the time of {name!r} must be a positive number of nanoseconds, not {shown}"
            )
        if time < LEAST_NANOSECONDS:
            raise MlirRLError(
                f"{json_file}: the time of {name!r}, {time:g}, is too small to be nanoseconds; if the file holds "
                f"seconds, convert them, or measure anew with: {record_command(folder, json_file)}"
            )
    return {name: int(time) if time.is_integer() else time for name, time in entries.items()}
