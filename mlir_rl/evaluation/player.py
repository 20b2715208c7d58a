"""The process in which someone's agent plays. It measures nothing itself, and asks its parent."""

import importlib.machinery
import importlib.util
import os
import pickle
import random
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from mlir_rl.child import connect_to_parent
from mlir_rl.env.environment import MlirRLEnv, Pending
from mlir_rl.errors import BudgetSpentError, MlirRLError
from mlir_rl.ir.program import Program
from mlir_rl.machine import Machine
from mlir_rl.measure.promises import Promise, done
from mlir_rl.registry import DEFAULT_ID
from mlir_rl.schedule.schedule import Plan


class Game(NamedTuple):
    program: Program
    name: str
    machine: Machine
    threads: int
    measurements: int
    seed: int


class Measure(NamedTuple):
    schedule: str
    cutoff_ns: float | None


class Spent(NamedTuple):
    """The agent has been told so. Whatever it does from here on cannot change its result."""


class Ended(NamedTuple):
    error: str = ""


@dataclass
class _Account:
    game: Game
    left: int
    pid: int


_account: _Account
"""Of the game in play. It is global, so that no copy of the environment has a budget of its own."""
_lock = threading.RLock()
_connection = cache(connect_to_parent)


class _ParentsMeter:
    def machine_for(self, _: Program) -> Machine:
        return _account.game.machine

    def submit(self, plan: Plan, threads: int, cutoff_ns: float | None) -> Promise:
        with _lock:
            _check_budget()
            _account.left -= 1
            _connection().send(Measure(str(plan.schedule), cutoff_ns))
            return done(_connection().recv())

    def close(self) -> None:
        pass


class BudgetedEnv(MlirRLEnv):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.meter = _ParentsMeter()  # type: ignore[assignment]

    @property
    def measurements_left(self) -> int:
        return _account.left

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        _check_budget()
        return super().reset(seed=seed, options=options)

    def _pending(self, before: Plan, legal: bool) -> Pending:
        _check_budget()
        return super()._pending(before, legal)


def _check_budget() -> None:
    if os.getpid() != _account.pid:
        raise MlirRLError("the environment has one budget, so only the process that was handed it may play on it")
    if not _account.left:
        with _lock:
            _connection().send(Spent())
        raise BudgetSpentError(f"all {_account.game.measurements} measurements of {_account.game.name} are spent")


def _loaded(agent: str | bytes) -> Callable[..., object]:
    if isinstance(agent, bytes):
        return pickle.loads(agent)
    source, _, name = agent.rpartition(":")
    if not source.lower().endswith(".py"):
        sys.path.insert(0, os.getcwd())
        return attrgetter(name)(importlib.import_module(source))
    path = Path(source).absolute()
    sys.path.insert(0, str(path.parent))
    loader = importlib.machinery.SourceFileLoader(path.stem, str(path))
    module = importlib.util.module_from_spec(importlib.util.spec_from_loader(path.stem, loader))  # type: ignore[arg-type]
    sys.modules.setdefault(path.stem, module)
    loader.exec_module(module)
    return attrgetter(name)(module)


def _play(play: Callable[..., object], game: Game) -> None:
    global _account
    _account = _Account(game, game.measurements, os.getpid())
    spec = replace(gymnasium.spec(DEFAULT_ID), entry_point=f"{__name__}:{BudgetedEnv.__name__}")
    env = gymnasium.make(spec, files=[replace(game.program, name=game.name)], threads=game.threads, render_mode="ansi")
    seed = game.seed % 2**32
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    env.reset(seed=seed)
    env.action_space.seed(seed)
    play(env)


def _ending(call: Callable[[], object]) -> Ended:
    try:
        call()
    except BudgetSpentError:
        pass
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and not error.code:
            return Ended()
        traceback.print_exc()
        return Ended(traceback.format_exception_only(error)[-1].strip()[:300])
    finally:
        sys.stdout.flush()
    return Ended()


def serve() -> None:
    connection, loaded = _connection(), list[Callable[..., object]]()
    del sys.argv[1:]  # the agent's module may parse them
    agent = connection.recv()
    ended = _ending(lambda: loaded.append(_loaded(agent)))
    connection.send(ended if ended.error or any(map(callable, loaded)) else Ended("it is not a function"))
    while True:
        game = connection.recv()
        connection.send(_ending(lambda: _play(loaded[0], game)))  # noqa: B023
