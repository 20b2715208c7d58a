"""A system that is timed in a process of its own, since some cannot share one and their thread pools would compete.

A system is a module with `prepare(case)`, which gives a `Runner` for each way in which it can run the case.
"""

import math
import signal
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from mlir_rl.child import Child, ChildDiedError, connect_to_parent
from mlir_rl.machine import usable_cores
from mlir_rl.measure.leases import child_environment, current_cores, own_core, pin
from mlir_rl.measure.timing import least_ns

if TYPE_CHECKING:  # It loads MLIR, which would count towards a peer's memory.
    from mlir_rl.baselines.problem import Problem

TURN_SECONDS = 0.03
_TOLERANCES = {"f16": (4e-3, 1e-3), "bf16": (3e-2, 1e-2)}
ENVIRONMENT = {
    # A system that allocates its result on each call should not pay for fresh pages each time.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


@dataclass(frozen=True)
class Case:
    code: str
    problem: "Problem"
    inputs: list[NDArray[Any]]
    expected: NDArray[Any]
    threads: int
    schedule: str = ""
    tuning_seconds: float = 0
    compiled: bool = True
    """Whether PyTorch also tries `torch.compile`, which takes seconds and a C++ compiler."""

    @property
    def element(self) -> str:
        return self.problem.element


class Checkable(Protocol):
    """What any case has, whatever its system needs besides."""

    @property
    def expected(self) -> NDArray[Any]: ...

    @property
    def element(self) -> str: ...


class Runner(NamedTuple):
    call: Callable[[], Any]
    fetch: Callable[[Any], Any] = np.asarray
    """From what `call` returns to an array."""
    first_output_seconds: float = 0


class ContenderError(Exception):
    pass


class Contender:
    """Stopped between its turns, so that no idle thread of it spins while another is timed."""

    def __init__(self, module: str, threads: int) -> None:
        counts = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TVM_NUM_THREADS"), str(threads))
        command = [sys.executable, "-c", f"from {__name__} import serve; serve()", module]
        self._process = Child(command, child_environment() | ENVIRONMENT | counts)

    def prepare(self, case: Checkable) -> dict[str, float]:
        """Compile or tune, and check the answer. Gives each runner's `first_output_seconds`."""
        pin(usable_cores(), self._process.pid)
        return self._ask(case)

    def peak_bytes(self) -> int:
        """The most memory that the process holds during one more turn."""
        Path(f"/proc/{self._process.pid}/clear_refs").write_text("5")  # Linux then starts its record of the peak anew
        self.time(TURN_SECONDS)
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    def time(self, seconds: float) -> dict[str, float]:
        """The least nanoseconds a call, for each of the system's runners, on the cores of the calling thread."""
        pin(current_cores(), self._process.pid)
        return self._ask(seconds)

    def close(self) -> None:
        self._process.close()

    def _ask(self, request: Checkable | float) -> Any:
        self._process.signal(signal.SIGCONT)
        try:
            answer = self._process.ask(request)
        except ChildDiedError as death:
            raise ContenderError(f"its process died {death}") from None
        self._process.signal(signal.SIGSTOP)
        if isinstance(answer, ContenderError):
            raise answer
        return answer


Turn = Callable[[], dict[str, float]]


def least_in_turns(turns: Mapping[str, Turn], rounds: int, threads: int) -> dict[str, dict[str, float]]:
    """Many short turns on the same cores, so that a noisy second hurts every contender alike."""
    times: dict[str, dict[str, float]] = {name: {} for name in turns}
    for _ in range(rounds):
        with own_core(threads):
            for name, turn in turns.items():
                for label, time_ns in turn().items():
                    times[name][label] = min(time_ns, times[name].get(label, math.inf))
    return times


def serve() -> None:
    system, connection = import_module(sys.argv[1]), connect_to_parent()
    runners: dict[str, Runner] = {}
    while True:
        request = connection.recv()
        try:
            if not isinstance(request, int | float):
                runners = _checked(system.prepare(request), request)
                connection.send({name: runner.first_output_seconds for name, runner in runners.items()})
            else:
                connection.send({name: least_ns(runner.call, request) for name, runner in runners.items()})
        except Exception as error:
            connection.send(ContenderError(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"))


def _checked(runners: dict[str, Runner], case: Checkable) -> dict[str, Runner]:
    relative, absolute = _TOLERANCES.get(case.element, (1e-3, 1e-4))
    for runner in runners.values():
        got = runner.fetch(runner.call())
        np.testing.assert_allclose(got, case.expected, relative, absolute * np.abs(case.expected).max())
    return runners
