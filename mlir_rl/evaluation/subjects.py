"""What can be evaluated: a policy, a search method, someone's agent, or a file of schedules."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt

from mlir_rl.agent import checkpoint
from mlir_rl.agent.agent import Agent
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.benchmarks.sources import select
from mlir_rl.benchmarks.splits import SPLITS
from mlir_rl.env.actions import default_menu, menu_of
from mlir_rl.errors import MlirRLError, ScheduleError
from mlir_rl.evaluation import overrides
from mlir_rl.evaluation.own_agent import TIMEOUT_SECONDS, OwnAgent
from mlir_rl.evaluation.record import validated
from mlir_rl.evaluation.trial import Proposal, Trial, best_of
from mlir_rl.files import AnyPath, read_json
from mlir_rl.ir.program import Program
from mlir_rl.measure.job import Status
from mlir_rl.schedule.schedule import Plan, Schedule
from mlir_rl.schedule.transformation import Menu
from mlir_rl.search.driver import Search
from mlir_rl.search.methods import METHODS
from mlir_rl.tuning.optimize import guide_for

SEARCH_MEASUREMENTS = 32
_FUNCTION = re.compile(r".+:[\w.]+")
_SCHEDULES_OF = "schedules of "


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
    agent: str | None = None
    """What its seeds have in common, if that is not its name."""
    seed: int = 0
    close: Callable[[], None] = lambda: None


def find_subject(
    given: AnyPath | Callable[..., object], policy: AnyPath | None = None, timeout: float = TIMEOUT_SECONDS
) -> Subject:
    name = getattr(given, "__name__", type(given).__name__) if callable(given) else os.fspath(given)
    if not callable(given) and name.lower() in METHODS:
        return of_method(name.lower(), policy)
    if policy is not None:
        raise MlirRLError(f"--policy is for the method guided; to evaluate {policy} alone, give it in place of {name}")
    if callable(given) or (_FUNCTION.fullmatch(name) and not Path(name).exists()):
        agent = OwnAgent(given if callable(given) else name, name, timeout)
        return Subject(name, agent.propose, measurements=SEARCH_MEASUREMENTS, close=agent.close)
    if name.lower().endswith(".py"):
        raise MlirRLError(f"{name}: name the function that plays too, as in {name}:play")
    if name != checkpoint.SHIPPED and not Path(name).exists():
        raise MlirRLError(f"{name}: there is no such file, and the methods are {', '.join(METHODS)}")
    return _of_schedules(Path(name)) if name.lower().endswith(".json") else of_checkpoint(name)


def benchmarks_for(subject: Subject, selection: Mapping[str, Any], split: str, only: str) -> list[Benchmark]:
    """`selection` has those of the environment's arguments that choose programs."""
    chosen = {key: value for key, value in selection.items() if value}
    found = select(split=split, **(chosen or subject.selection)) if subject.names is None else _named(subject, chosen)
    if not (matching := [each for each in found if fnmatchcase(each.name, only)]):
        raise MlirRLError(f"--only {only} matches no benchmark's name")
    return matching


def _named(subject: Subject, chosen: Mapping[str, Any]) -> list[Benchmark]:
    file = subject.name.removeprefix(_SCHEDULES_OF)
    known = {
        name: Benchmark(name, partial(Program.from_text, code, name=f"{file}: {name}"))
        for name, code in subject.programs.items()
    }
    if chosen or not known:
        known = {each.name: each for split in SPLITS for each in select(split=split, **chosen)}
    for name in subject.names or ():
        if name not in known:
            where = "name its programs with --suite, --files or --benchmarks-folder-path"
            raise MlirRLError(f"{file}: there is no benchmark {name!r}; {where}")
    return [known[name] for name in subject.names or ()]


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

    setting = overrides.setting_and_seed(path.parent)[0] if (path.parent / overrides.FILE).exists() else None
    return Subject(f"policy {name}", propose, menu, selection=selection, checkpoint_sha256=digest(path), agent=setting)


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


class _Listed(BaseModel):
    name: str
    schedule: str
    program: str | None = None
    measurements: int = 1
    status: Status = "ok"
    detail: str = ""


class _Listing(BaseModel):
    """What an evaluation and a run's summary share."""

    benchmarks: list[_Listed]
    threads: PositiveInt = 1
    subject: str | None = None
    agent: str | None = None
    measurements: PositiveInt = 1
    seed: int = 0


def _of_schedules(path: Path) -> Subject:
    contents = read_json(path)
    if isinstance(contents, dict) and isinstance(contents.get("benchmarks"), list):
        listing = validated(_Listing, contents, path)
    else:
        texts = validated(dict[str, str], contents, path)
        listing = _Listing(benchmarks=[_Listed(name=name, schedule=text) for name, text in texts.items()])
    schedules = {each.name: each for each in listing.benchmarks}
    if not schedules or len(schedules) < len(listing.benchmarks):
        raise MlirRLError(f'{path}: expected an object such as {{"name": "schedule"}}, with each benchmark once')

    def propose(trial: Trial) -> Proposal:
        listed = schedules[trial.benchmark.name]
        if listed.status != "ok" and not listed.schedule:
            return Proposal(
                Plan.of(trial.benchmark.program), listed.measurements, failure=(listed.status, listed.detail)
            )
        try:
            return Proposal(Plan.of(trial.benchmark.program, Schedule.parse(listed.schedule)), listed.measurements)
        except ScheduleError as error:
            raise MlirRLError(f"{path}: the schedule of {listed.name!r}: {error}") from None

    return Subject(
        f"{_SCHEDULES_OF}{path}",
        propose,
        default_menu(listing.threads),
        listing.measurements,
        names=tuple(schedules),
        programs={each.name: each.program for each in listing.benchmarks if each.program},
        agent=listing.agent or listing.subject,
        seed=listing.seed,
    )


def _best(search: Search) -> Proposal:
    tried = [each for each in search.tried.values() if each is not search.root]
    return best_of(tried) if tried else Proposal(search.root.plan, 0)
