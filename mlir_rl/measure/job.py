"""What is asked of a measurer, and what it answers."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, Protocol

Status = Literal["ok", "wrong_result", "compile_error", "crash", "timeout", "out_of_memory"]


@dataclass
class Limits:
    memory_gib: float = 12.0
    """For one run's buffers: inputs, results, their reference and the workspace."""
    compile_seconds: float = 60.0
    """Plus one second for each op."""
    run_seconds: float = 10.0
    """A schedule gets 30 times its root's time more; a root gets 50 ns for each operation more."""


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

    def submit(self, job: Job) -> Future[Measurement]: ...

    def close(self) -> None:
        """Drop waiting jobs and stop running ones."""
