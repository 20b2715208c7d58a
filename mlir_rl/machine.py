"""What code generation and observations need to know about the CPU."""

import os
import platform
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from mlir_rl import cpus
from mlir_rl.errors import MlirRLError

ISA_VARIABLE = "MLIR_RL_ISA"


@dataclass(frozen=True)
class Machine:
    name: str
    vector_bytes: int
    vector_registers: int
    caches: tuple[int, int, int]
    """Bytes of L1 data, L2 and L3."""
    isa: str = field(default="native", compare=False)
    """LLVM's name for the instructions to use, or `native` for all that the compiling machine has."""

    @property
    def key(self) -> str:
        """Equal for machines whose timings may be compared."""
        return f"{self.name} / {self.vector_bytes * 8}-bit / {'+'.join(str(size >> 10) for size in self.caches)} KiB"


class Target(NamedTuple):
    """What a schedule is made, compiled or simulated for."""

    machine: Machine
    threads: int = 1


TARGETS = {
    isa: Machine(isa, vector_bytes, registers, (l1 << 10, l2 << 10, 32 << 20), isa)
    for isa, vector_bytes, registers, l1, l2 in (
        ("x86-64-v3", 32, 16, 32, 512),
        ("x86-64-v4", 64, 32, 32, 1024),
        ("aarch64", 16, 32, 64, 1024),
    )
}
"""What a kernel can be exported for, each with caches that are typical of it."""


@cache
def host() -> Machine:
    """The kind of core that this process times on."""
    return machine_of(usable_cores()[0])


def machine_of(cpu: int) -> Machine:
    kind, flags = cpus.kind_of(cpu), cpus.cpuinfo(cpu).get("flags", "").split()
    if _avx2_only() and "avx2" not in flags:
        raise MlirRLError("MLIR_RL_ISA is avx2, and this CPU does not have it")
    if "avx512f" in flags and not _avx2_only():
        vector_bytes, registers = 64, 32
    elif "avx2" in flags:
        vector_bytes, registers = 32, 16
    else:
        vector_bytes, registers = 16, 32 if platform.machine() in ("aarch64", "arm64") else 16
    name = (kind.model or platform.machine()) + ("" if kind.performance else ", efficiency core")
    return Machine(name, vector_bytes, registers, kind.caches, "x86-64-v3" if _avx2_only() else "native")


@cache
def _avx2_only() -> bool:
    """Whether the user asks for code that runs on x86-64 CPUs without AVX-512."""
    isa = os.environ.get(ISA_VARIABLE, "").strip().lower() or "native"
    if isa not in ("native", "avx2"):
        raise MlirRLError(f"MLIR_RL_ISA must be native or avx2, not {isa!r}")
    return isa == "avx2"


def usable_cores() -> list[int]:
    """One CPU for each physical core that this process may run on, and only of the fastest kind among those."""
    allowed = sorted(cpus.allowed_cpus(), reverse=True)
    fastest = max(map(cpus.kind_of, allowed))
    return sorted({cpus.core_of(cpu): cpu for cpu in allowed if cpus.kind_of(cpu) == fastest}.values())


def core_count() -> int:
    """How many of the usable cores can be busy at once, within the cgroup's quota."""
    cores, quota = len(usable_cores()), cpus.quota()
    return min(cores, quota.cores) if quota else cores
