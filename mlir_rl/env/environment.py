"""`MlirRLEnv`, the class behind every environment id."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.benchmarks.roots import RootTimes
from mlir_rl.benchmarks.sources import select
from mlir_rl.env import rewards
from mlir_rl.env.actions import ActionTable, Order, make_menu
from mlir_rl.env.observation import FEATURE_VERSION, Observation, Observer
from mlir_rl.errors import MlirRLError, ScheduleError
from mlir_rl.files import AnyPath
from mlir_rl.ir.program import Program
from mlir_rl.machine import host
from mlir_rl.measure.job import Measurement
from mlir_rl.measure.meter import Meter
from mlir_rl.schedule.cursor import Cursor
from mlir_rl.schedule.render import render
from mlir_rl.schedule.schedule import Plan, scan

STEPS_PER_OP = 256

Step = tuple[Observation, float, bool, bool, dict[str, Any]]


class _NoImagesError(MlirRLError, TypeError):
    """Stable-Baselines3 asks for images unbidden, and asks again without if the answer is a `TypeError`."""


class MlirRLEnv(gymnasium.Env[Observation, int]):
    """Schedule one linalg program for the CPU. `docs/environment.md` has the details.

    ## Actions
    One decision a step, from a masked `Discrete` space: a transformation, then its sizes, loops or operand.

    ## Observations
    A `Dict` of `Box` spaces: `loops`, `operands` and `sizes` have a row for each thing that an action can pick;
    `op`, `decision` and `machine` are vectors.

    ## Rewards
    `log(root time / time)` of the checked kernel; -5 if it fails; -0.05 for an illegal action, which changes nothing.

    ## Episode end
    `terminated` once every op has been visited, or after 256 steps for each op. Never `truncated`.

    ## Arguments
    - `suite`, `split`; or `files`; or `benchmarks_folder_path`, `json_file` and `eval_json_file`: the programs.
    - `actions`: the names of the transformations on offer.
    - `order`: stages that each op goes through, each a name or a list of names; any may be skipped.
    - `threads`: how many a kernel may use.
    - `reward`: `terminal`, or `immediate` to measure after each transformation.
    - `cache`: `False` measures everything anew and keeps nothing; a path names the cache's folder.
    - `sizes`, `max_loops`, `max_operands`, `feature_version`: pinned by the id.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012

    def __init__(
        self,
        *,
        suite: str,
        actions: Sequence[str],
        sizes: Sequence[int],
        max_loops: int,
        max_operands: int,
        feature_version: int,
        split: str = "train",
        files: Sequence[AnyPath | Program] | None = None,
        benchmarks_folder_path: AnyPath | None = None,
        json_file: AnyPath | None = None,
        eval_json_file: AnyPath | None = None,
        order: Order | None = None,
        threads: int = 1,
        reward: str = "terminal",
        cache: bool | AnyPath = True,
        render_mode: str | None = None,
    ) -> None:
        if render_mode == "rgb_array":
            raise _NoImagesError("render_mode must be None or ansi, not 'rgb_array'")
        for name, value, choices in (
            ("reward", reward, rewards.REWARDS),
            ("feature_version", feature_version, (FEATURE_VERSION,)),
            ("render_mode", render_mode, (None, "ansi")),
        ):
            if value not in choices:
                raise MlirRLError(f"{name} must be {' or '.join(map(str, choices))}, not {value!r}")
        self.menu = make_menu(actions, sizes, max_loops, max_operands, threads, order)
        self.benchmarks = select(suite, split, files, benchmarks_folder_path, json_file, eval_json_file)
        paths = {"benchmarks_folder_path": benchmarks_folder_path, "json_file": json_file}
        paths["eval_json_file"] = eval_json_file
        self.arguments = {
            "suite": suite,
            "files": None if files is None else [_path_of(each) for each in self.benchmarks],
            **{key: path and os.path.abspath(path) for key, path in paths.items()},
            "order": self.menu.order and [sorted(stage) for stage in self.menu.order],
            "threads": threads,
        }
        """What a checkpoint keeps besides the spaces, so that its run can be evaluated from any folder."""
        self.reward_kind, self.render_mode = reward, render_mode
        self.meter = Meter(cache)
        self.table, self.observer = ActionTable(self.menu), Observer(self.menu, host())
        self.roots = RootTimes()
        self.action_space = gymnasium.spaces.Discrete(len(self.table))  # type: ignore[assignment]
        self.observation_space = self.observer.space()  # type: ignore[assignment]
        self._by_name = {benchmark.name: benchmark for benchmark in self.benchmarks}
        self._cursor: Cursor | None = None
        self._ended = self._is_fork = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        name = (options or {}).get("benchmark")
        if name is None:
            benchmark = self.benchmarks[self.np_random.integers(len(self.benchmarks))]
        elif name in self._by_name:
            benchmark = self._by_name[name]
        else:
            raise MlirRLError(f"there is no benchmark {name!r} here; some names are {', '.join([*self._by_name][:5])}")
        self._cursor = self.start(benchmark)
        self._benchmark, self._ended, self._paid = benchmark, False, 0.0
        self._steps_left = STEPS_PER_OP * len(benchmark.program.operations)
        return self.observer.observe(self._cursor), {"benchmark": benchmark.name}

    def step(self, action: int) -> Step:
        cursor = self._running()
        before = cursor.plan
        option = self.table.option(cursor.choice, int(action))
        if option is not None:
            cursor.choose(option)
        return self._stepped(before, legal=option is not None or cursor.done)

    def apply(self, text: str) -> Step:
        """Apply one whole transformation, such as `tile(d0=32, d1=64)`, in place of any that is half decided.

        A tag before it moves on to that op. Text that is malformed or illegal here raises, and changes nothing.
        """
        cursor = self._running()
        steps = list(scan(text))
        if len(steps) != 1:
            raise ScheduleError(f"apply takes one transformation, and {text[:60]!r} has {len(steps)}")
        ((tag, transformation),) = steps
        if type(transformation) not in self.menu.actions:
            raise ScheduleError(f"{transformation.name} is not among this environment's actions")
        self._cursor = cursor.applied(tag, transformation)
        return self._stepped(cursor.plan, legal=True)

    def action_masks(self) -> NDArray[np.bool_]:
        """True for each legal action. With nothing left to decide, that is `stop` alone."""
        if self._cursor is None or self._cursor.done:
            mask = np.zeros(len(self.table), bool)
            mask[[action.name for action in self.menu.actions].index("stop")] = True
            return mask
        return self.table.mask(self._cursor.choice)

    def fork(self) -> MlirRLEnv:
        """An independent copy of the episode, which shares this environment's workers and cache."""
        fork = copy.copy(self)
        fork._cursor, fork._is_fork = self._cursor and self._cursor.copy(), True
        fork._np_random = copy.deepcopy(self._np_random)
        fork.action_space = copy.deepcopy(self.action_space)
        return fork

    def render(self) -> str | None:
        return render(self._cursor.plan.state) if self._cursor and self.render_mode else None

    def close(self) -> None:
        if not self._is_fork:
            self.meter.close()

    def start(self, benchmark: Benchmark) -> Cursor:
        """A new episode that the caller drives. The trainer walks many at once, and measures them together."""
        return Cursor(Plan.of(benchmark.program), self.menu)

    def measure(self, plan: Plan, afresh: bool = False) -> Future[Measurement]:
        return self.meter.submit(plan, self.menu.threads, afresh)

    def _running(self) -> Cursor:
        if self._cursor is None or self._ended:
            raise gymnasium.error.ResetNeeded("the episode has ended or not begun: call reset first")
        return self._cursor

    def _stepped(self, before: Plan, legal: bool) -> Step:
        cursor = self._running()
        self._steps_left -= 1
        self._ended = cursor.done or not self._steps_left
        reward = 0.0 if legal else rewards.ILLEGAL_ACTION_REWARD
        info: dict[str, Any] = {"illegal_action": not legal}
        if self._ended or (self.reward_kind == "immediate" and cursor.plan.schedule != before.schedule):
            measurement = self.measure(cursor.plan).result()
            root_ns = self.roots.of(self._benchmark, measurement)
            earned = rewards.episode_return(measurement, root_ns)
            reward, self._paid = reward + earned - self._paid, earned
            self._ended |= measurement.status != "ok"
            info |= {"benchmark": self._benchmark.name, "schedule": str(cursor.plan.schedule)}
            info |= rewards.outcome(measurement, root_ns)
        return self.observer.observe(cursor), reward, self._ended, False, info


def _path_of(benchmark: Benchmark) -> str:
    source = benchmark.source
    return os.path.abspath(source.origin if isinstance(source, Program) else str(source))
