"""Measured schedules, from a cache or from archives."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mlir_rl.errors import MlirRLError
from mlir_rl.machine import Machine, host
from mlir_rl.measure.archive import SUFFIX, read_archive
from mlir_rl.measure.cache import FILE_NAME, Key
from mlir_rl.measure.session import ROOT
from mlir_rl.measure.upkeep import read_only

_MACHINE_KEY = re.compile(r"(.*) / ([0-9]+)-bit / ([0-9]+)\+([0-9]+)\+([0-9]+) KiB", re.DOTALL)
_ROWS = """
SELECT code, machine, toolchain, schedule, time_ns FROM measurements JOIN programs ON hash = program
WHERE threads IN (1, ?) ORDER BY program, machine, toolchain, schedule
"""


class Series(NamedTuple):
    """One program's schedules on one machine."""

    code: str
    machine: Machine
    split: str
    times_ns: dict[str, int | None]
    """By the text of each schedule, the root among them if it was timed. None is a failure."""


def series_in(path: Path, threads: int) -> Iterator[Series]:
    if path.name.lower().endswith(SUFFIX):
        yield from _of_archive(path, threads)
    elif not path.is_dir():
        yield from _of_cache(path, threads)
    elif (path / FILE_NAME).exists():
        yield from _of_cache(path / FILE_NAME, threads)
    elif archives := sorted(path.glob(f"*{SUFFIX}")):
        for each in archives:
            yield from _of_archive(each, threads)
    else:
        raise MlirRLError(f"{path}: it holds neither a cache nor archives of measurements")


def _of_archive(path: Path, threads: int) -> Iterator[Series]:
    archive = read_archive(path)
    for each in (each for each in archive.records if each.threads == threads):
        yield Series(each.code, archive.machine, each.split, dict(each.times_ns))


def _of_cache(path: Path, threads: int) -> Iterator[Series]:
    """A time that was cut off is what the environment paid for, so it counts unless there is a full one."""
    groups = defaultdict[tuple[str, str, str], dict[str, int | None]](dict)
    cut_off = Key("", "", "", 1, ROOT).cut_off().toolchain
    with read_only(path) as database:
        for code, machine, toolchain, schedule, time_ns in database.execute(_ROWS, (threads,)):
            groups[code, machine, toolchain.removesuffix(cut_off)].setdefault(schedule, time_ns)
    for (code, key, _), times in groups.items():
        yield Series(code, _machine(key, path), "", times)


def _machine(key: str, path: Path) -> Machine:
    if key == host().key:
        return host()
    if not (match := _MACHINE_KEY.fullmatch(key)):
        raise MlirRLError(f"{path}: it is damaged: {key[:80]!r} names no machine")
    bits, l1, l2, l3 = map(int, match.groups()[1:])
    return Machine(match[1], bits // 8, 16 if bits == 256 else 32, (l1 << 10, l2 << 10, l3 << 10))
