"""What is asked of a measurer, and what it answers."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, Protocol

from mlir_rl.ir.program import Program

Status = Literal["ok", "wrong_result", "compile_error", "crash", "timeout", "out_of_memory"]


@dataclass
class Limits:
    memory_gib: float = 12.0
    """For one run's buffers: inputs, results, their reference and the workspace."""
    compile_seconds: float = 60.0
    """Plus one second for each op."""
    run_seconds: float = 10.0
    """A schedule gets 30 times its root's time more; a root gets 50 ns for each operation more."""

    def memory_refusal(self, program: Program, workspace_bytes: int = 0) -> str | None:
        signature = program.signature
        needed = (signature.bytes + sum(buffer.bytes for buffer in signature.results) + workspace_bytes) / (1 << 30)
        if needed <= self.memory_gib:
            return None
        return f"{program.origin}: its buffers need {needed:,.3f} GiB, and the memory limit is {self.memory_gib:g} GiB"


@dataclass(frozen=True)
class Job:
    code: str
    origin: str
    program_hash: str
    schedule: str | None
    """None asks for the root."""
    threads: int = 1
    careful: bool = False
    """Time for longer, as a figure that is reported deserves."""
    cutoff_ns: float | None = None
    """A first run slower than this is not repeated."""
    give_up_seconds: float | None = None
    """A run time limit below the usual one."""


@dataclass(frozen=True)
class Measurement:
    status: Status
    time_ns: int | None = None
    """Set only when the status is `ok`."""
    detail: str = ""
    """The cause of a failure."""
    cached: bool = False


class Measurer(Protocol):
    @property
    def workers(self) -> int:
        """How many jobs run at once."""

    def warm_up(self, jobs: int) -> None:
        """Get ready for this many jobs at once, without waiting."""

    def submit(self, job: Job) -> Future[Measurement]: ...

    def close(self) -> None:
        """Drop waiting jobs and stop running ones."""
