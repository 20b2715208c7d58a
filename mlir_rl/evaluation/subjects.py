"""What can be evaluated: a policy, a search method, or schedules from a file. Each proposes one plan a program."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, PositiveInt

from mlir_rl.agent import checkpoint
from mlir_rl.agent.agent import Agent
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.env.actions import default_menu, menu_of
from mlir_rl.errors import MlirRLError, ScheduleError
from mlir_rl.evaluation.record import validated
from mlir_rl.files import AnyPath, read_json
from mlir_rl.machine import Machine
from mlir_rl.measure.meter import Meter
from mlir_rl.schedule.schedule import Plan, Schedule
from mlir_rl.schedule.transformation import Menu
from mlir_rl.search.driver import Budget, Search
from mlir_rl.search.methods import METHODS
from mlir_rl.search.space import Guide, Space
from mlir_rl.tuning.optimize import guide_for

SEARCH_MEASUREMENTS = 32


class Trial(NamedTuple):
    benchmark: Benchmark
    meter: Meter
    menu: Menu
    measurements: int
    seed: int

    @property
    def machine(self) -> Machine:
        return self.meter.machine_for(self.benchmark.program)

    def search(self, guide: Guide | None) -> Search:
        space = Space(self.benchmark.program, self.menu, self.seed, self.machine, guide)
        return Search(space, self.meter, Budget(measurements=self.measurements), lambda: None)


class Proposal(NamedTuple):
    plan: Plan
    measurements: int


@dataclass(frozen=True)
class Subject:
    name: str
    propose: Callable[[Trial], Proposal]
    menu: Menu = field(default_factory=default_menu)
    """With the threads that it was made for."""
    measurements: int = 1
    """For each program, unless the user says otherwise."""
    selection: Mapping[str, Any] = field(default_factory=dict)
    """The environment's arguments for the programs that it was trained on."""
    names: tuple[str, ...] | None = None
    """The only benchmarks that it has schedules for."""
    programs: Mapping[str, str] = field(default_factory=dict)
    """Their text, where the file holds it."""
    checkpoint_sha256: str | None = None


def find_subject(name: str, policy: AnyPath | None = None) -> Subject:
    if name.lower() in METHODS:
        return of_method(name.lower(), policy)
    if policy is not None:
        raise MlirRLError(f"--policy is for the method guided; to evaluate {policy} alone, give it in place of {name}")
    if name != checkpoint.SHIPPED and not Path(name).exists():
        raise MlirRLError(f"{name}: there is no such file, and the methods are {', '.join(METHODS)}")
    return _of_schedules(Path(name)) if name.lower().endswith(".json") else of_checkpoint(name)


def of_method(method: str, policy: AnyPath | None = None) -> Subject:
    """It never starts from the cache's best, and the root is no candidate, as neither holds for a policy."""
    guide = guide_for(method, policy)

    def propose(trial: Trial) -> Proposal:
        search = trial.search(guide)
        search.run(METHODS[method])
        return _best(search)

    sha256 = digest(checkpoint.locate(policy or checkpoint.SHIPPED)) if guide else None
    return Subject(f"{method} search", propose, measurements=SEARCH_MEASUREMENTS, checkpoint_sha256=sha256)


def of_checkpoint(name: AnyPath) -> Subject:
    """Its likeliest schedule. With more measurements, the best of that and of samples."""
    path = checkpoint.locate(name)
    saved = checkpoint.load(path)
    selection = dict(saved.get("environment", {}))
    threads, order = selection.pop("threads", 1), selection.pop("order", None)
    try:
        menu = menu_of(saved["spaces"] | {"order": order}, threads)
    except (MlirRLError, KeyError) as error:
        raise MlirRLError(f"{path}: it is for other spaces: {error}") from None
    agent = Agent.restored(path, saved, menu)

    def propose(trial: Trial) -> Proposal:
        root, threads = Plan.of(trial.benchmark.program), trial.menu.threads
        placed = agent.on(trial.machine)
        first = placed.likeliest(root, threads)
        if trial.measurements == 1:
            return Proposal(first, 1)
        search = trial.search(guide=None)
        search.measure([first, *placed.samples(root, threads, trial.measurements - 1, trial.seed)])
        return _best(search)

    return Subject(f"policy {name}", propose, menu, selection=selection, checkpoint_sha256=digest(path))


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


class _Listed(BaseModel):
    name: str
    schedule: str
    program: str | None = None


class _Listing(BaseModel):
    """What an evaluation and a run's summary share."""

    benchmarks: list[_Listed]
    threads: PositiveInt = 1


def _of_schedules(path: Path) -> Subject:
    contents = read_json(path)
    if isinstance(contents, dict) and isinstance(contents.get("benchmarks"), list):
        listing = validated(_Listing, contents, path)
    else:
        texts = validated(dict[str, str], contents, path)
        listing = _Listing(benchmarks=[_Listed(name=name, schedule=text) for name, text in texts.items()])
    schedules = {each.name: each.schedule for each in listing.benchmarks}
    if not schedules or len(schedules) < len(listing.benchmarks):
        raise MlirRLError(f'{path}: expected an object such as {{"name": "schedule"}}, with each benchmark once')

    def propose(trial: Trial) -> Proposal:
        name = trial.benchmark.name
        try:
            return Proposal(Plan.of(trial.benchmark.program, Schedule.parse(schedules[name])), 1)
        except ScheduleError as error:
            raise MlirRLError(f"{path}: the schedule of {name!r}: {error}") from None

    programs = {each.name: each.program for each in listing.benchmarks if each.program}
    subject = Subject(f"schedules of {path}", propose, default_menu(listing.threads))
    return replace(subject, names=tuple(schedules), programs=programs)


def _best(search: Search) -> Proposal:
    tried = [each for each in search.tried.values() if each is not search.root] or [search.root]
    return Proposal(min(tried, key=lambda each: each.time_ns).plan, search.count)
