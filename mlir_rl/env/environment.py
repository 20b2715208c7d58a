"""`MlirRLEnv`, the class behind every environment id."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from numpy.typing import NDArray

from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.benchmarks.roots import RootTimes
from mlir_rl.benchmarks.sources import select
from mlir_rl.env import rewards
from mlir_rl.env.actions import ActionTable, Order, make_menu
from mlir_rl.env.observation import Observation
from mlir_rl.env.simulator import Simulator
from mlir_rl.env.versions import observer_for
from mlir_rl.errors import MlirRLError, ScheduleError
from mlir_rl.files import AnyPath
from mlir_rl.ir.program import Program
from mlir_rl.machine import Machine, Target, host
from mlir_rl.measure.meter import MEASURES, Meter, measurer_for
from mlir_rl.measure.promises import Promise, done
from mlir_rl.schedule.cursor import Cursor
from mlir_rl.schedule.draft import Draft
from mlir_rl.schedule.equivalence import equivalent
from mlir_rl.schedule.render import render
from mlir_rl.schedule.schedule import Plan, Schedule, scan
from mlir_rl.schedule.transformation import Transformation

SIMULATED = "simulated"
STEPS_PER_OP = 256
_LOSER_OVER_BEST = 3
"""A kernel that is this much slower than the best so far is timed by its first run alone."""

StepResult = tuple[Observation, float, bool, bool, dict[str, Any]]


class Pending(NamedTuple):
    """A step whose action has been taken, and whose reward may still be being measured."""

    legal: bool
    last: bool
    measurement: Promise | None


class _NoImagesError(MlirRLError, TypeError):
    """Stable-Baselines3 asks for images unbidden, and asks again without if the answer is a `TypeError`."""


class MlirRLEnv(gymnasium.Env[Observation, int]):
    """Schedule one linalg program for the CPU. `docs/environment.md` has the details.

    ## Actions
    One decision a step, from a masked `Discrete` space: a transformation, then its sizes, loops or operand.
    `action_names` names them, and `info["action_mask"]` marks the legal ones.

    ## Observations
    A `Dict` of `Box` spaces: `loops`, `operands` and `sizes` have a row for each thing that an action can pick;
    `op`, `decision` and `machine` are vectors. `observation_columns` names the columns of each.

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
    - `measure`: `local`, `ray` with an optional `address`, or `simulated` for the cost model's time.
    - `workers`: the most processes that measure at once.
    - `machine`: the CPU to simulate: `host`, a name such as `zen3`, or `random` for a new one each episode.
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
        measure: str = "local",
        address: str | None = None,
        workers: int | None = None,
        machine: str | Machine | None = None,
        render_mode: str | None = None,
    ) -> None:
        if render_mode == "rgb_array":
            raise _NoImagesError("render_mode must be None or ansi, not 'rgb_array'")
        for name, value, choices in (
            ("reward", reward, rewards.REWARDS),
            ("measure", measure, (*MEASURES, SIMULATED)),
            ("render_mode", render_mode, (None, "ansi")),
        ):
            if value not in choices:
                raise MlirRLError(f"{name} must be {' or '.join(map(str, choices))}, not {value!r}")
        if measure != SIMULATED and machine not in (None, "host"):
            raise MlirRLError(f"machine={machine!r} needs measure={SIMULATED!r}: a measurement runs on a real CPU")
        self.menu = make_menu(actions, sizes, max_loops, max_operands, feature_version, threads, order)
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
        self.simulator = Simulator(machine) if measure == SIMULATED else None
        make_measurer = measurer_for("local" if self.simulator else measure, address)
        self.meter = Meter(cache, workers, make_measurer=make_measurer, spread=True)
        self.roots, self.table = RootTimes(), ActionTable(self.menu)
        self._machine = host()
        self._observer = observer_for(self.menu, self._machine)
        self.action_names, self.observation_columns = self.table.names, self._observer.columns
        self.shapes = self._observer.shapes
        self.action_space = gymnasium.spaces.Discrete(len(self.table))  # type: ignore[assignment]
        boxes = {key: gymnasium.spaces.Box(-1.0, 1.0, shape, np.float32) for key, shape in self.shapes.items()}
        self.observation_space = gymnasium.spaces.Dict(dict(boxes))  # type: ignore[assignment]
        self._by_name = {benchmark.name: benchmark for benchmark in self.benchmarks}
        self._best_times: dict[str, int] = {}
        self._starts: dict[str, Draft] = {}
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
        program = benchmark.program
        machine = self.simulator.machine(self.np_random) if self.simulator else self.meter.machine_for(program)
        if machine != self._machine:
            self._machine, self._observer = machine, observer_for(self.menu, machine)
        if benchmark.name not in self._starts:
            self._starts[benchmark.name] = self.menu.draft.start(Plan.of(program))
        self._cursor = Cursor(self._starts[benchmark.name], self.menu)
        self._benchmark, self._ended, self._paid = benchmark, False, 0.0
        self._steps_left = STEPS_PER_OP * len(program.operations)
        return self._observer.observe(self._cursor), self._with_mask({"benchmark": benchmark.name})

    def step(self, action: int) -> StepResult:
        return self.end_step(self.begin_step(action))

    def apply(self, text: str) -> StepResult:
        """Apply one whole transformation, such as `tile(d0=32, d1=64)`, in place of any that is half decided.

        A tag before it moves on to that op. Text that is malformed or illegal here raises, and changes nothing.
        """
        self._running()
        steps = list(scan(text))
        if len(steps) != 1:
            raise ScheduleError(f"apply takes one transformation, and {text[:60]!r} has {len(steps)}")
        return self.end_step(self.begin_transformation(*steps[0]))

    def actions_for(self, schedule: Schedule | str) -> list[int]:
        """The actions that lead from a reset of the current program to that schedule. Raises where there are none."""
        goal = Plan.of(self.plan.state.program, Schedule.parse(schedule) if isinstance(schedule, str) else schedule)
        cursor = Cursor(self._starts[self._benchmark.name], self.menu)
        actions = [self.table.number(cursor.choice, option) for option in cursor.retrace(goal)]
        if cursor.plan.schedule != goal.schedule and not equivalent(
            _finished(cursor.plan).state, _finished(goal).state
        ):
            raise ScheduleError(f"no actions give {goal.schedule}; the nearest is {cursor.plan.schedule}")
        return actions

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
        fork._np_random = self._np_random and copy.deepcopy(self._np_random)
        fork.action_space = copy.copy(self.action_space)
        fork.action_space._np_random = self.action_space._np_random and copy.deepcopy(self.action_space._np_random)
        return fork

    def render(self) -> str | None:
        return render(self._cursor.draft.state) if self._cursor and self.render_mode else None

    def close(self) -> None:
        if not self._is_fork:
            self.meter.close()

    def variant(self, benchmarks: Sequence[Benchmark], simulator: Simulator | None) -> MlirRLEnv:
        """A fork with other programs, or another source of rewards."""
        fork = self.fork()
        fork.benchmarks, fork.simulator = list(benchmarks), simulator
        fork._by_name, fork._starts = {benchmark.name: benchmark for benchmark in benchmarks}, {}
        return fork

    @property
    def plan(self) -> Plan:
        """The episode's schedule so far."""
        return self.cursor.plan

    @property
    def cursor(self) -> Cursor:
        if self._cursor is None:
            raise gymnasium.error.ResetNeeded("the episode has not begun: call reset first")
        return self._cursor

    @property
    def target(self) -> Target:
        return Target(self._machine, self.menu.threads)

    @property
    def last_op(self) -> str:
        """The tag of the op that an episode visits first."""
        return next(reversed(self._starts[self._benchmark.name].state.pending), "operation_0")

    def begin_step(self, action: Any) -> Pending:
        """The half of `step` that never waits, so that a vector environment can measure many steps at once."""
        cursor = self._running()
        before = cursor.plan
        return self._pending(before, legal=self._choose(cursor, action) or cursor.done)

    def begin_transformation(self, tag: str | None, transformation: Transformation) -> Pending:
        cursor = self._running()
        self._check_offered([transformation])
        self._cursor = cursor.applied(tag, transformation)
        return self._pending(cursor.plan, legal=True)

    def begin_schedule(self, schedule: Schedule) -> Pending:
        """It takes the place of the episode's, and so ends it."""
        before = self._running().plan
        self._check_offered(step for _, step in schedule.steps)
        self._cursor = Cursor(_finished(Plan.of(before.state.program, schedule)), self.menu)
        return self._pending(before, legal=True)

    def begin_refused(self) -> Pending:
        return self._pending(self._running().plan, legal=False)

    def end_step(self, step: Pending) -> StepResult:
        cursor = self._running()
        reward = 0.0 if step.legal else rewards.ILLEGAL_ACTION_REWARD
        info: dict[str, Any] = {"illegal_action": not step.legal}
        self._ended = step.last
        if step.measurement:
            measurement = step.measurement.result()
            root_ns = self.roots.of(self._benchmark, measurement)
            earned = rewards.episode_return(measurement, root_ns)
            if (ns := measurement.time_ns) and not measurement.simulated:
                self._best_times[self._benchmark.name] = min(ns, self._best_times.get(self._benchmark.name, ns))
            reward, self._paid = reward + earned - self._paid, earned
            self._ended |= measurement.status != "ok"
            info |= {"benchmark": self._benchmark.name, "schedule": str(cursor.plan.schedule)}
            info |= rewards.outcome(measurement, root_ns)
        return self._observer.observe(cursor), reward, self._ended, False, self._with_mask(info)

    def _running(self) -> Cursor:
        if self._cursor is None or self._ended:
            raise gymnasium.error.ResetNeeded("the episode has ended or not begun: call reset first")
        return self._cursor

    def _check_offered(self, transformations: Iterable[Transformation]) -> None:
        for each in transformations:
            if type(each) not in self.menu.actions:
                raise ScheduleError(f"{each.name} is not among this environment's actions")

    def _choose(self, cursor: Cursor, action: Any) -> bool:
        """Whether the action was legal."""
        if (option := self.table.option(cursor.choice, int(action))) is not None:
            cursor.choose(option)
        return option is not None

    def _pending(self, before: Plan, legal: bool) -> Pending:
        cursor, threads = self._running(), self.menu.threads
        self._steps_left -= 1
        last = cursor.done or not self._steps_left
        if not last and (self.reward_kind == "terminal" or cursor.plan.schedule == before.schedule):
            return Pending(legal, last, None)
        if self.simulator:
            return Pending(legal, last, done(self.simulator.measure(cursor.plan, self.target)))
        best_ns = self._best_times.get(self._benchmark.name)
        return Pending(
            legal, last, self.meter.submit(cursor.plan, threads, cutoff_ns=best_ns and _LOSER_OVER_BEST * best_ns)
        )

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        if self.menu.feature_version > 1:
            info["action_mask"] = self.action_masks().view(np.int8)  # the type that `Discrete.sample` insists on
        return info


def _finished(plan: Plan) -> Plan:
    return Plan(plan.state.visiting(()), plan.schedule)


def _path_of(benchmark: Benchmark) -> str:
    source = benchmark.source
    return os.path.abspath(source.origin if isinstance(source, Program) else str(source))
