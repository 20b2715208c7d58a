"""A vector environment whose episodes share one pool of workers, which measures them in parallel."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from mlir_rl.env.environment import MlirRLEnv, Pending
from mlir_rl.env.observation import Observation
from mlir_rl.errors import MlirRLError

Info = dict[str, Any]
Steps = tuple[Observation, NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_], Info]


class MlirRLVectorEnv(VectorEnv[Observation, NDArray[np.int64], NDArray[Any]]):
    """What `gym.make_vec` gives for a v1 id. It takes the environment's arguments, and `lockstep`.

    Episodes that end on the same step are measured together. With `lockstep`, all of them do: one that has made its
    last decision ignores its actions, with `info["waiting"]` set, and is measured while the others go on.
    """

    metadata = MlirRLEnv.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        num_envs: int,
        lockstep: bool = False,
        like: MlirRLEnv | Sequence[MlirRLEnv] | None = None,
        **arguments: Any,
    ) -> None:
        """`like` is an environment to fork in place of making one, or several in turn. They stay open."""
        if not isinstance(num_envs, int) or num_envs < 1:
            raise MlirRLError(f"num_envs must be a whole number of at least 1, not {num_envs!r}")
        originals = [like] if isinstance(like, MlirRLEnv) else like
        first = originals[0].fork() if originals else MlirRLEnv(**arguments)
        self.envs = [first, *(each.fork() for each in islice(cycle(originals or [first]), 1, num_envs))]
        self.num_envs, self.render_mode, self._lockstep = num_envs, first.render_mode, lockstep
        self.single_action_space, self.single_observation_space = first.action_space, first.observation_space
        self.action_space = batch_space(first.action_space, num_envs)
        self.observation_space = batch_space(first.observation_space, num_envs)
        self._observations = {key: np.zeros((num_envs, *shape), np.float32) for key, shape in first.shapes.items()}
        self._masks = np.zeros((num_envs, len(first.table)), np.int8)
        self._ended = np.zeros(num_envs, bool)
        self._pending: dict[int, Pending] = {}

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None
    ) -> tuple[Observation, Info]:
        """`options["benchmark"]` is one name, or one for each environment. So is `seed`, which otherwise counts up."""
        count, names = self.num_envs, (options or {}).get("benchmark")
        seeds = range(seed, seed + count) if isinstance(seed, int) else seed or [None] * count
        names = [names] * count if names is None or isinstance(names, str) else names
        if not len(seeds) == len(names) == count:
            raise MlirRLError(f"reset takes one seed and one benchmark, or {count} of each")
        self._pending, self._ended, infos = {}, np.zeros(count, bool), Info()
        for number, env in enumerate(self.envs):
            self._show(number, *env.reset(seed=seeds[number], options={"benchmark": names[number]}), infos)
        return self._shown(infos)

    def step(self, actions: NDArray[np.int64]) -> Steps:
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: NDArray[np.int64]) -> None:
        """Take the actions, and start the measurements that they call for."""
        for number, (env, action) in enumerate(zip(self.envs, np.asarray(actions).tolist(), strict=True)):
            if not self._ended[number] and number not in self._pending:
                self._pending[number] = env.begin_step(action)

    @property
    def measuring(self) -> bool:
        """Whether `step_wait` has measurements to collect."""
        return any(self._pending[number].measurement for number in self._due())

    def step_wait(self) -> Steps:
        rewards, ended, infos = np.zeros(self.num_envs), np.zeros(self.num_envs, bool), Info()
        for number in self._due():
            observation, rewards[number], ended[number], _, info = self.envs[number].end_step(self._pending.pop(number))
            self._show(number, observation, info, infos)
        for number in self._pending:
            self._masks[number] = self.envs[number].action_masks()
        if not self._lockstep or self._ended.all():
            for number in np.flatnonzero(self._ended).tolist():
                self._show(number, *self.envs[number].reset(), infos)
            self._ended[:] = False
        self._ended |= ended
        observations, infos = self._shown(infos)
        return observations, rewards, ended, np.zeros_like(ended), infos

    def action_masks(self) -> NDArray[np.bool_]:
        return self._masks.astype(bool)

    def call(self, name: str, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
        """Each environment's attribute, or its method's result, as in Gymnasium's own vector environments."""
        found = (getattr(env, name) for env in self.envs)
        return tuple(each(*arguments, **keywords) if callable(each) else each for each in found)

    get_attr = call

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def close_extras(self, **_: Any) -> None:
        self.envs[0].close()

    def _due(self) -> list[int]:
        going_on = [number for number, step in self._pending.items() if not step.last]
        return going_on if self._lockstep and going_on else list(self._pending)

    def _show(self, number: int, observation: Observation, info: Info, infos: Info) -> None:
        for key, array in observation.items():
            self._observations[key][number] = array
        self._masks[number] = info.pop("action_mask") if "action_mask" in info else self.envs[number].action_masks()
        if len(info) > 1 or any(info.values()):
            self._add_info(infos, info, number)

    def _shown(self, infos: Info) -> tuple[Observation, Info]:
        waiting, everyone = self._ended.copy(), np.ones(self.num_envs, bool)
        waiting[list(self._pending)] = True
        always = {"action_mask": self._masks.copy(), "waiting": waiting}
        always["illegal_action"] = infos.get("illegal_action", ~everyone)
        infos |= always | {f"_{key}": everyone for key in always}
        return {key: array.copy() for key, array in self._observations.items()}, infos
