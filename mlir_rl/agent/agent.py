"""A policy and a cost model together, as search and `optimize` use them."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

import torch

from mlir_rl.agent import checkpoint
from mlir_rl.agent.cost_model import CostNetwork
from mlir_rl.agent.policy import Policy
from mlir_rl.agent.rollout import finished, playing
from mlir_rl.cost.model import shipped_model
from mlir_rl.env.actions import ActionTable, menu_of, spaces_of
from mlir_rl.env.vector import MlirRLVectorEnv
from mlir_rl.env.versions import VERSIONS, observer_for
from mlir_rl.errors import MlirRLError
from mlir_rl.files import AnyPath
from mlir_rl.machine import Machine, Target, host
from mlir_rl.registry import DEFAULT_ID, presets
from mlir_rl.schedule.schedule import Plan
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import Menu

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Agent:
    """A search `Guide`."""

    policy: Policy
    cost_model: CostNetwork
    menu: Menu
    machine: Machine = field(default_factory=host)
    """The kind of CPU that it schedules for."""

    @classmethod
    def untrained(cls, menu: Menu, hidden: int) -> "Agent":
        """With a random policy, and the shipped cost model."""
        policy, cost_model = Policy(observer_for(menu, host()).shapes, len(ActionTable(menu)), hidden), CostNetwork()
        cost_model.take(shipped_model().parameters)
        return cls(policy, cost_model, menu)

    @classmethod
    def restored(cls, path: Path, saved: dict[str, Any], menu: Menu) -> "Agent":
        checkpoint.check_spaces(path, saved, menu)
        try:
            with torch.random.fork_rng(devices=[]):  # the caller's draws go on as if nothing had happened
                agent = cls.untrained(menu, saved["hidden"])
            agent.load(saved)
        except (RuntimeError, LookupError, TypeError, ValueError, AttributeError):
            raise MlirRLError(f"{path}: its weights do not fit the network that it describes") from None
        return agent

    def load(self, saved: dict[str, Any]) -> None:
        self.policy.load_state_dict(saved["policy"])
        if "cost_model" in saved:  # the shipped policy has none of its own, which a new fit would leave behind
            self.cost_model.take([each.numpy() for each in saved["cost_model"].values()])

    def contents(self) -> dict[str, Any]:
        return {
            "spaces": spaces_of(self.menu),
            "hidden": self.policy.hidden,
            "policy": self.policy.state_dict(),
            "cost_model": self.cost_model.state_dict(),
        }

    @property
    def fingerprint(self) -> str:
        parameters = (*self.policy.parameters(), *self.cost_model.parameters())
        return sha256(b"".join(each.detach().numpy().tobytes() for each in parameters)).hexdigest()

    def on(self, machine: Machine) -> "Agent":
        return replace(self, machine=machine)

    def cycles(self, state: State, threads: int) -> float:
        return self.cost_model.model.cycles(state, Target(self.machine, threads))

    def likeliest(self, root: Plan, threads: int) -> Plan:
        return _outside_modes(lambda: self._played(root, threads, 1, None))[0]

    def samples(self, root: Plan, threads: int, count: int, seed: int) -> list[Plan]:
        return _outside_modes(lambda: self._played(root, threads, count, torch.Generator().manual_seed(seed)))

    def _played(self, root: Plan, threads: int, count: int, random: torch.Generator | None) -> list[Plan]:
        program, order = root.state.program, self.menu.order and [sorted(stage) for stage in self.menu.order]
        arguments = spaces_of(self.menu)
        arguments |= {"order": order, "threads": threads, "machine": self.machine}
        envs = MlirRLVectorEnv(count, lockstep=True, suite="", files=[program], measure="simulated", **arguments)
        with _one_thread():
            return finished(playing(self.policy, envs, [program.name] * count, random)).plans


def load_agent(policy: AnyPath, menu: Menu | None = None) -> Agent:
    """It must have the spaces of `menu`, or else those of the plain id of its version."""
    path = checkpoint.locate(policy, menu)

    def restored() -> Agent:
        saved = checkpoint.load(path)
        version = VERSIONS.get(saved["spaces"].get("feature_version"))
        return Agent.restored(path, saved, menu or menu_of(presets()[version.id if version else DEFAULT_ID], 1))

    return _outside_modes(restored)


@cache
def shipped_agent() -> Agent:
    """Loading it takes a tenth of a first answer, so those who do not train it share one."""
    return load_agent(checkpoint.SHIPPED)


def _outside_modes(call: Callable[[], _Value]) -> _Value:
    """Fake tensors, autocast, inference mode and the default device belong to a thread, so a new one has none."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


@contextmanager
def _one_thread() -> Iterator[None]:
    """The network is too small to gain from more, and idle ones would spin while kernels are timed."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
