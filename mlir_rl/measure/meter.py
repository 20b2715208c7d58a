"""The one way to a measurement: from the cache if it is there, else from a worker."""

import os
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from mlir_rl.errors import MlirRLError, ProgramError
from mlir_rl.files import AnyPath
from mlir_rl.ir.program import Program
from mlir_rl.limits import Limits
from mlir_rl.machine import Machine, host
from mlir_rl.measure.cache import Cache, Key, cache_folder, toolchain
from mlir_rl.measure.job import Job, MachineGoneError, Measurer, memory_refusal
from mlir_rl.measure.pool import LocalPool
from mlir_rl.measure.promises import Promise, after, done, then
from mlir_rl.measure.references import FOLDER_NAME, ReferenceStore
from mlir_rl.measure.session import ROOT, Session
from mlir_rl.schedule.schedule import Plan
from mlir_rl.store import Store

MEASURES = ("local", "ray")

MakeMeasurer = Callable[[int | None, ReferenceStore, Limits], Measurer]
PAIRED_SECONDS = 1.5
BRIEF_SECONDS = 0.25
"""For each side of a comparison: as a rule, and where an answer should come at once."""


def measurer_for(measure: str, address: str | None, leaves_spares: bool = False) -> MakeMeasurer:
    if measure not in MEASURES:
        raise MlirRLError(f"measure must be {' or '.join(MEASURES)}, not {measure!r}")
    if measure == "local":
        if address:
            raise MlirRLError(f"the address {address} is for a Ray cluster; set measure to ray too")
        return partial(LocalPool, leaves_spares=leaves_spares)
    try:
        from mlir_rl.measure.ray_pool import RayPool
    except ImportError as error:
        raise MlirRLError(f'this needs Ray ({error}); in a clone of mlir-rl, run: pip install ".[ray]"') from None
    return partial(RayPool, address=address)


@dataclass
class _Placement:
    """A program's root and its schedules run on one kind of CPU, so that their times can be compared."""

    spread: bool
    only: Machine | None = None

    def of(self, program_hash: str, measurer: Measurer) -> Machine:
        if self.only:
            return self.only
        machines = sorted(measurer.machines(), key=lambda machine: machine.key)
        if self.spread:
            return machines[int(program_hash[:8], 16) * len(machines) >> 32]
        self.only = host() if host() in machines else statistics.mode(machines)
        return self.only


class Meter:
    """Opens its cache and starts workers on first use, and again after `close`, a fork or a pickle.

    `cache` is a folder, True for the user's, or False for none.
    With `spread`, programs are shared out among a cluster's kinds of CPU, and move when theirs leaves it.
    """

    def __init__(
        self,
        cache: bool | AnyPath = True,
        workers: int | None = None,
        limits: Limits | None = None,
        make_measurer: MakeMeasurer = LocalPool,
        spread: bool = False,
    ) -> None:
        if workers is not None and not 0 < workers < 1e9:
            raise MlirRLError(f"workers must be above 0 and below 1e9, not {workers}")
        if isinstance(cache, str | os.PathLike) and os.fspath(cache):
            self._folder: Path | None = Path(cache).expanduser().absolute()
        elif not cache or cache == 1:
            self._folder = None
        else:
            raise MlirRLError(f"cache must be True, False or the path of a folder, not {cache!r}")
        self.caching, self.limits = bool(cache), limits or Limits.in_force()
        self._most_workers, self._make_measurer, self._placement = workers, make_measurer, _Placement(spread)
        self._session: Session | None = None

    @property
    def workers(self) -> int:
        return self._opened().measurer.workers

    def machine_for(self, program: Program) -> Machine:
        return self._placement.of(program.hash, self._opened().measurer)

    def check_fits(self, program: Program) -> None:
        if refusal := memory_refusal(self.limits, program):
            raise ProgramError(refusal)

    def warm_up(self, jobs: int) -> None:
        """A worker takes half a second to start, which can pass while the caller thinks."""
        self._opened().measurer.warm_up(jobs)

    def prepare(self, program: Program) -> None:
        """Have a worker find the right answer meanwhile. If that fails, so will the job that needs it."""
        self._opened().measurer.submit(replace(self._root_job(program), prepare_only=True))

    def root(self, program: Program, afresh: bool = False) -> Promise:
        """The unscheduled program's time, on one thread."""
        return _measure(self._opened(), self._placement, replace(self._root_job(program), careful=afresh))

    def submit(
        self,
        plan: Plan,
        threads: int = 1,
        afresh: bool = False,
        cutoff_ns: float | None = None,
        give_up_seconds: float | None = None,
        with_root: bool = True,
        store: Store | None = None,
    ) -> Promise:
        """A failure of the root is every schedule's failure. `afresh` times with care, whatever the cache holds."""
        if not plan.schedule.steps:
            return self.root(plan.state.program, afresh)
        job = replace(self._job(plan, threads), careful=afresh, cutoff_ns=cutoff_ns, give_up_seconds=give_up_seconds)
        return _measure(self._opened(), self._placement, replace(job, with_root=with_root, store=store))

    def compare(
        self, plan: Plan, threads: int = 1, seconds: float = PAIRED_SECONDS, store: Store | None = None
    ) -> Promise:
        """For a speedup that is reported: one worker times the root and the schedule afresh, in turns.

        Each side's runs get about `seconds`, so a slow root runs once.
        """
        if not plan.schedule.steps:
            root = self.root(plan.state.program, afresh=True)
            return then(root, lambda found: done(replace(found, spread=(1.0, 1.0)) if found.time_ns else found))
        job = replace(self._job(plan, threads), careful=True, paired_seconds=seconds, store=store)
        return _measure(self._opened(), self._placement, job)

    def race(self, plans: Sequence[Plan], threads: int, seconds: float) -> Promise:
        """Several schedules of one program, which one worker checks and times afresh, in turns. See `race_ns`."""
        first, *others = (self._job(plan, threads) for plan in plans)
        rivals = tuple((str(each.schedule), each.threads) for each in others)
        job = replace(first, careful=True, with_root=False, rivals=rivals, race_seconds=seconds)
        return _measure(self._opened(), self._placement, job)

    def fastest(
        self, program: Program, threads: int, count: int, machine: Machine | None = None, cut_off: bool = False
    ) -> list[tuple[str, int]]:
        """The best schedules in the cache, with their times on the program's kind of CPU or on another.

        `cut_off` adds the clear losers, whose times are rough.
        """
        return self._opened().cache.fastest(self._key(program, threads, machine), count, cut_off)

    def outdated(self, program: Program, threads: int, count: int) -> list[str]:
        """The schedules that were best under other toolchains, and are still to be measured under this one."""
        return self._opened().cache.outdated(self._key(program, threads), count)

    def close(self) -> None:
        if self._session:
            self._session.close()
            self._session = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        cache = self._folder or self.caching
        return Meter, (cache, self._most_workers, self.limits, self._make_measurer, self._placement.spread)

    def _root_job(self, program: Program) -> Job:
        return Job(program.code, program.origin, program.hash, self.machine_for(program))

    def _key(self, program: Program, threads: int, machine: Machine | None = None) -> Key:
        return Key(program.hash, (machine or self.machine_for(program)).key, toolchain(), threads, ROOT)

    def _job(self, plan: Plan, threads: int) -> Job:
        threads = threads if plan.state.parallel else 1
        return replace(self._root_job(plan.state.program), schedule=str(plan.schedule), threads=threads)

    def _opened(self) -> Session:
        if self._session is None or self._session.pid != os.getpid():
            folder = self._folder or (cache_folder() if self.caching else Path(tempfile.mkdtemp(prefix="mlir-rl-")))
            cache = Cache(folder)
            measurer = self._make_measurer(self._most_workers, ReferenceStore(folder / FOLDER_NAME), self.limits)
            self._session = Session(cache, measurer, self.caching)
        return self._session


def _measure(session: Session, placement: _Placement, job: Job) -> Promise:
    def moved_if_gone(attempt: Promise) -> Promise:
        if placement.spread and isinstance(attempt.exception(), MachineGoneError):
            return _measure(session, placement, replace(job, machine=placement.of(job.program_hash, session.measurer)))
        return attempt

    return after(session.measure(job), moved_if_gone)
