"""What is asked of a measurer, and what it answers."""

from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from mlir_rl.errors import MlirRLError
from mlir_rl.ir.program import Program
from mlir_rl.limits import Limits, how_to_raise
from mlir_rl.machine import Machine
from mlir_rl.store import Store

Status = Literal["ok", "wrong_result", "compile_error", "crash", "timeout", "out_of_memory"]
FINAL: tuple[Status, ...] = ("ok", "wrong_result", "compile_error")
"""The other statuses can come from load, a kill or a limit, so they are not kept."""


class WorkerError(MlirRLError):
    """A worker died or did not start, which need not be the program's fault."""


class MachineGoneError(MlirRLError):
    """No worker is left on the kind of CPU that a job is for."""


def memory_refusal(limits: Limits, program: Program, workspace_bytes: int = 0) -> str | None:
    signature = program.signature
    needed = (signature.bytes + sum(buffer.bytes for buffer in signature.results) + workspace_bytes) / (1 << 30)
    if needed <= limits.memory_gib:
        return None
    limit = f"the memory limit is {limits.memory_gib:g} GiB; {how_to_raise('memory_gib')}"
    return f"{program.origin}: its buffers need {needed:,.3f} GiB, and {limit}"


@dataclass(frozen=True)
class Job:
    code: str
    origin: str
    program_hash: str
    machine: Machine
    """The kind of CPU to run on."""
    schedule: str | None = None
    """None asks for the root."""
    threads: int = 1
    careful: bool = False
    """Time for longer, as a figure that is reported deserves."""
    cutoff_ns: float | None = None
    """A first run slower than this is not repeated."""
    give_up_seconds: float | None = None
    """A run time limit below the usual one."""
    root_ns: int | None = None
    """The root's time, if it is known, from which the schedule's run time limit follows."""
    paired_seconds: float | None = None
    """Time the root too, in turns with the schedule. Each side's runs get about this long."""
    with_root: bool = True
    """Whether the root is timed first, unless the cache has its time."""
    rivals: tuple[tuple[str, int], ...] = ()
    """Other schedules, each with its threads, to check and then race against this one for `race_seconds`."""
    race_seconds: float = 0
    store: Store | None = None
    """Where the schedule's code is kept, for a caller on the same machine who will load it."""
    prepare_only: bool = False
    """Draw the inputs and find the right answer, for a job that is still to come."""

    @property
    def entrants(self) -> list["Job"]:
        """A job for this schedule alone, and one for each rival."""
        alone = replace(self, rivals=())
        return [alone, *(replace(alone, schedule=text, threads=threads) for text, threads in self.rivals)]


@dataclass(frozen=True)
class Measurement:
    status: Status
    time_ns: int | None = None
    """Set only when the status is `ok`."""
    detail: str = ""
    """The cause of a failure, or else what limits the worth of the check or the time."""
    cached: bool = False
    machine: Machine | None = None
    root_ns: int | None = None
    """The root's time on that kind of CPU. The meter adds both, but a paired job brings its own root's time."""
    spread: tuple[float, float] | None = None
    """The lowest and the highest speedup among a paired job's turns."""
    cut_off: bool = False
    """Whether timing stopped early, at the job's cutoff. Such a time only shows that the schedule is slow."""
    too_few_cores: bool = False
    """Whether its threads had to share cores. Such a time is never kept."""
    simulated: bool = False
    """Whether the cost model gave the times. Nothing ran, and nothing is kept."""
    race_ns: tuple[int, ...] = ()
    """The time of each entrant of a race."""


class Measurer(Protocol):
    @property
    def workers(self) -> int:
        """How many jobs run at once."""

    def machines(self) -> list[Machine]:
        """The kinds of CPU that it measures on, each in proportion to its workers. Waits until there is one."""

    def warm_up(self, jobs: int) -> None:
        """Get ready for this many jobs at once, without waiting."""

    def submit(self, job: Job) -> Future[Measurement]: ...

    def close(self) -> None:
        """Drop waiting jobs and stop running ones."""
