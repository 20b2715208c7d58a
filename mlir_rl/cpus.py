"""What Linux says of the CPUs: which this process may use, their cores and kinds, and the cgroup's quota."""

import ctypes
import os
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

SYSTEM = Path("/")
"""Where `sys` and `proc` are."""
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_OPENMP_LIBRARY = re.compile(r" (/.*/lib(?:gomp|omp|iomp5)[-\w]*\.so[.\d]*)$", re.MULTILINE)
_MODEL_FIELDS = ("model name", "model", "stepping", "CPU implementer", "CPU part")
_TYPICAL_CACHES = {1: 32 << 10, 2: 1 << 20, 3: 16 << 20}
_FULL_CAPACITY = 1024
"""What Linux gives a machine's fastest core."""
_EFFICIENCY_BELOW = 0.85
"""Of the full capacity. Performance cores differ by a few percent among themselves."""


class Kind(NamedTuple):
    """Equal for cores whose timings may be compared. The greater is the faster."""

    performance: bool
    caches: tuple[int, int, int]
    model: str


class Quota(NamedTuple):
    cores: int
    cgroup: int
    """The inode of the cgroup that sets it, which is the same from inside and outside a container."""


@cache
def core_of(cpu: int) -> int:
    """The lowest number among the hyperthreads of its core."""
    return min(_cpu_list(_read(_folder(cpu) / "topology/thread_siblings_list")), default=cpu)


@cache
def kind_of(cpu: int) -> Kind:
    info, caches = cpuinfo(cpu), _TYPICAL_CACHES | _cache_sizes(cpu)
    is_atom = cpu in _cpu_list(_read(SYSTEM / "sys/devices/cpu_atom/cpus"))
    capacity = int(_read(_folder(cpu) / "cpu_capacity") or _FULL_CAPACITY)
    model = " ".join(info[field] for field in _MODEL_FIELDS if field in info)
    performance = not is_atom and capacity >= _EFFICIENCY_BELOW * _FULL_CAPACITY
    return Kind(performance, (caches[1], caches[2], caches[3]), model)


def cpuinfo(cpu: int) -> dict[str, str]:
    """The first CPU's where a container numbers them anew."""
    infos = _cpuinfos()
    return next((info for info in infos if info.get("processor") == str(cpu)), infos[0])


def allowed_cpus() -> set[int]:
    """An OpenMP runtime that is told to bind narrows the mask to its first place, but remembers the others."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    mask = os.sched_getaffinity(0)
    if any(variable in os.environ for variable in _BINDING_VARIABLES):
        for path in set(_OPENMP_LIBRARY.findall(_read(SYSTEM / "proc/self/maps"))):
            places = _openmp_places(ctypes.CDLL(path))
            os.sched_setaffinity(0, mask)  # the question wakes an idle runtime, which then binds
            if places[:1] == [mask]:
                return mask.union(*places)
    return mask


def quota() -> Quota | None:
    """The tightest limit on CPU time among this process's cgroups and their ancestors, in whole cores."""
    limits = []
    for folder in _cgroup_folders(SYSTEM, _read(SYSTEM / "proc/self/cgroup")):
        version_1 = [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        allowed, period = _read(folder / "cpu.max").split() or version_1
        if allowed.isdigit():  # else it is "max", -1 or absent
            limits.append(Quota(max(1, int(allowed) // int(period)), folder.stat().st_ino))
    return min(limits, default=None)


@cache
def _cgroup_folders(system: Path, cgroups: str) -> list[Path]:
    """Each lease asks, and the list of mounts is slow to read."""
    paths, folders = dict[str, Path](), list[Path]()
    for line in cgroups.splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), Path(path))
    for line in _read(system / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.split()[0], filesystem.split()[-1].split(",")
        controller = {"cgroup2": "", "cgroup": "cpu" if "cpu" in options else None}.get(kind)
        if controller is not None and (own := paths.get(controller)):
            root, point = (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), f) for f in mount.split()[3:5])
            # A container may see only its own part of the tree, and yet the whole path.
            inside = own.relative_to(root) if own.is_relative_to(root) and ".." not in own.parts else Path()
            folders += (system / point.lstrip("/") / each for each in (inside, *inside.parents))
    return folders


def _openmp_places(runtime: ctypes.CDLL) -> list[set[int]]:
    places = []
    for place in range(runtime.omp_get_num_places()):
        cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places


@cache
def _cpuinfos() -> list[dict[str, str]]:
    blocks = (block.splitlines() for block in _read(SYSTEM / "proc/cpuinfo").split("\n\n"))
    return [
        {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)} for lines in blocks
    ]


def _cache_sizes(cpu: int) -> dict[int, int]:
    return {
        int(_read(size.parent / "level")): int(_read(size).removesuffix("K")) << 10
        for size in (_folder(cpu) / "cache").glob("index*/size")
        if _read(size.parent / "type") != "Instruction"
    }


def _cpu_list(text: str) -> set[int]:
    """From text such as `0-3,8`."""
    ranges = (part.split("-") for part in text.split(",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _folder(cpu: int) -> Path:
    return SYSTEM / f"sys/devices/system/cpu/cpu{cpu}"


def _read(path: Path) -> str:
    """Empty where this system has no such file."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
