"""Someone's `play(env)` as a subject. It runs in a process of its own, which can be ended if it hangs."""

import math
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle

from mlir_rl.child import Child, ChildDiedError
from mlir_rl.errors import MlirRLError
from mlir_rl.evaluation import player
from mlir_rl.evaluation.trial import Proposal, Trial, best_of
from mlir_rl.measure.job import Status
from mlir_rl.schedule.schedule import Plan, Schedule
from mlir_rl.search.driver import Tried

TIMEOUT_SECONDS = 120
_GRACE_SECONDS = 10
"""For an agent that catches the end of its budget and goes on."""


class _FailureError(Exception):
    def __init__(self, status: Status, detail: str) -> None:
        self.status, self.detail = status, detail


class OwnAgent:
    def __init__(self, agent: str | Callable[..., object], name: str, timeout: float) -> None:
        if not 0 < timeout < math.inf:
            raise MlirRLError(f"the timeout must be a number of seconds above 0, not {timeout!r}")
        self._name, self._timeout = name, timeout
        self._child: Child | None = None
        if isinstance(agent, str):
            source = agent.rpartition(":")[0]
            if source.lower().endswith(".py") and not Path(source).is_file():
                raise MlirRLError(f"{source}: there is no such file")
        try:
            self._agent = agent if isinstance(agent, str) else cloudpickle.dumps(agent)
        except Exception as error:
            raise MlirRLError(
                f"{name}: it cannot be copied to its process ({error}); name it as file.py:play"
            ) from None

    def propose(self, trial: Trial) -> Proposal:
        program, tried = trial.benchmark.program, list[Tried]()
        child = self._child or self._start()
        child.send(
            player.Game(
                program, trial.benchmark.name, trial.machine, trial.menu.threads, trial.measurements, trial.seed
            )
        )
        try:
            self._referee(child, trial, tried)
            if not tried:
                raise _FailureError("crash", "it returned before it had finished an episode")
        except _FailureError as failure:
            return Proposal(Plan.of(program), len(tried), failure=(failure.status, f"{self._name}: {failure.detail}"))
        return best_of(tried)

    def close(self) -> None:
        if self._child:
            with suppress(OSError):  # the processes that it started go with it
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.close()
            self._child = None

    def _start(self) -> Child:
        command = [sys.executable, "-P", "-c", f"from {player.__name__} import serve; serve()"]
        child = self._child = Child(command, os.environ, shows_output=True)
        child.send(self._agent)
        try:
            error = self._received(child, max(self._timeout, TIMEOUT_SECONDS)).error
        except _FailureError as failure:
            error = failure.detail
        if error:
            self.close()
            raise MlirRLError(f"{self._name}: it cannot be loaded: {error}")
        return child

    def _referee(self, child: Child, trial: Trial, tried: list[Tried]) -> None:
        while isinstance(message := self._received(child, self._timeout), player.Measure):
            if len(tried) == trial.measurements:
                self.close()
                raise _FailureError("crash", "it went past its budget")
            plan = Plan.of(trial.benchmark.program, Schedule.parse(message.schedule))
            tried.append(
                Tried(plan, trial.meter.submit(plan, trial.menu.threads, cutoff_ns=message.cutoff_ns).result())
            )
            child.send(tried[-1].measurement)
        if isinstance(message, player.Spent):
            self._let_finish(child)
        elif message.error:
            raise _FailureError("crash", message.error)

    def _let_finish(self, child: Child) -> None:
        """So that it keeps what it has learned for the next program."""
        deadline = time.monotonic() + min(self._timeout, _GRACE_SECONDS)
        with suppress(_FailureError):
            while not isinstance(self._received(child, deadline - time.monotonic()), player.Ended):
                pass

    def _received(self, child: Child, seconds: float) -> Any:
        try:
            if seconds > 0 and child.poll(seconds):
                return child.receive()
            failure = _FailureError("timeout", f"it measured nothing for {seconds:g} s; --timeout allows it longer")
        except ChildDiedError as death:
            failure = _FailureError("crash", f"its process died {death}")
        self.close()
        raise failure
