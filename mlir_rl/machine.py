"""What code generation and observations need to know about the CPU."""

import os
import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mlir_rl.errors import MlirRLError

ISA_VARIABLE = "MLIR_RL_ISA"
_TYPICAL_CACHES = {1: 32 << 10, 2: 1 << 20, 3: 16 << 20}
_MODEL_FIELDS = ("model name", "model", "stepping", "CPU implementer", "CPU part")


@dataclass(frozen=True)
class Machine:
    name: str
    vector_bytes: int
    vector_registers: int
    caches: tuple[int, int, int]
    """Bytes of L1 data, L2 and L3."""

    @property
    def key(self) -> str:
        """Equal for machines whose timings may be compared."""
        return f"{self.name} / {self.vector_bytes * 8}-bit / {'+'.join(str(size >> 10) for size in self.caches)} KiB"


@cache
def host() -> Machine:
    info = _cpuinfo()
    flags = info.get("flags", "").split()
    if avx2_only() and "avx2" not in flags:
        raise MlirRLError("MLIR_RL_ISA is avx2, and this CPU does not have it")
    if "avx512f" in flags and not avx2_only():
        vector_bytes, registers = 64, 32
    elif "avx2" in flags:
        vector_bytes, registers = 32, 16
    else:
        vector_bytes, registers = 16, 32 if platform.machine() in ("aarch64", "arm64") else 16
    name = " ".join(info[field] for field in _MODEL_FIELDS if field in info) or platform.machine()
    caches = _TYPICAL_CACHES | _cache_sizes()
    return Machine(name, vector_bytes, registers, (caches[1], caches[2], caches[3]))


@cache
def avx2_only() -> bool:
    """Whether the user asks for code that runs on x86-64 CPUs without AVX-512."""
    isa = os.environ.get(ISA_VARIABLE, "").strip().lower() or "native"
    if isa not in ("native", "avx2"):
        raise MlirRLError(f"MLIR_RL_ISA must be native or avx2, not {isa!r}")
    return isa == "avx2"


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _cpuinfo() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    first_core = path.read_text().split("\n\n")[0] if path.exists() else ""
    pairs = (line.partition(":") for line in first_core.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _cache_sizes() -> dict[int, int]:
    return {
        int((size.parent / "level").read_text()): int(size.read_text().strip().removesuffix("K")) << 10
        for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        if (size.parent / "type").read_text().strip() != "Instruction"
    }
