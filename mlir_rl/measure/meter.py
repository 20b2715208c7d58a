"""The one way to a measurement: from the cache if it is there, else from a worker."""

import os
import shutil
import statistics
import tempfile
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from mlir_rl.errors import MlirRLError, ProgramError
from mlir_rl.ir.program import Program
from mlir_rl.limits import Limits
from mlir_rl.machine import Machine, host
from mlir_rl.measure.cache import Cache, Key, cache_folder, toolchain
from mlir_rl.measure.job import FINAL, Job, MachineGoneError, Measurement, Measurer, memory_refusal
from mlir_rl.measure.pool import LocalPool
from mlir_rl.measure.references import FOLDER_NAME, ReferenceStore
from mlir_rl.schedule.schedule import Plan, Schedule

ROOT = str(Schedule())
MEASURES = ("local", "ray")

MakeMeasurer = Callable[[int | None, ReferenceStore, Limits], Measurer]
_Promise = Future[Measurement]


def measurer_for(measure: str, address: str | None) -> MakeMeasurer:
    if measure not in MEASURES:
        raise MlirRLError(f"measure must be {' or '.join(MEASURES)}, not {measure!r}")
    if measure == "local":
        if address:
            raise MlirRLError(f"the address {address} is for a Ray cluster; set measure to ray too")
        return LocalPool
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

    With `spread`, programs are shared out among a cluster's kinds of CPU, and move when theirs leaves it.
    """

    def __init__(
        self,
        cache: bool = True,
        workers: int | None = None,
        limits: Limits | None = None,
        make_measurer: MakeMeasurer = LocalPool,
        spread: bool = False,
    ) -> None:
        if workers is not None and not 0 < workers < 1e9:
            raise MlirRLError(f"workers must be above 0 and below 1e9, not {workers}")
        self.caching, self.limits = cache, limits or Limits.in_force()
        self._most_workers, self._make_measurer, self._placement = workers, make_measurer, _Placement(spread)
        self._open: _Open | None = None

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

    def root(self, program: Program, afresh: bool = False) -> _Promise:
        """The unscheduled program's time, on one thread."""
        return self._opened().measure(replace(self._root_job(program), careful=afresh))

    def submit(
        self,
        plan: Plan,
        threads: int = 1,
        afresh: bool = False,
        cutoff_ns: float | None = None,
        give_up_seconds: float | None = None,
    ) -> _Promise:
        """A failure of the root is every schedule's failure. `afresh` times with care, whatever the cache holds."""
        if not plan.schedule.steps:
            return self.root(plan.state.program, afresh)
        threads = threads if plan.state.parallel else 1
        job = replace(self._root_job(plan.state.program), schedule=str(plan.schedule), threads=threads, careful=afresh)
        return self._opened().measure(replace(job, cutoff_ns=cutoff_ns, give_up_seconds=give_up_seconds))

    def fastest(
        self, program: Program, threads: int, count: int, machine: Machine | None = None
    ) -> list[tuple[str, int]]:
        """The best schedules in the cache, with their times on the program's kind of CPU or on another."""
        key = Key(program.hash, (machine or self.machine_for(program)).key, toolchain(), threads, ROOT)
        return self._opened().cache.fastest(key, count)

    def close(self) -> None:
        if self._open:
            self._open.close()
            self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        return Meter, (self.caching, self._most_workers, self.limits, self._make_measurer, self._placement.spread)

    def _root_job(self, program: Program) -> Job:
        return Job(program.code, program.origin, program.hash, self.machine_for(program))

    def _opened(self) -> "_Open":
        if self._open is None or self._open.pid != os.getpid():
            folder = cache_folder() if self.caching else Path(tempfile.mkdtemp(prefix="mlir-rl-"))
            cache = Cache(folder)
            measurer = self._make_measurer(self._most_workers, ReferenceStore(folder / FOLDER_NAME), self.limits)
            self._open = _Open(cache, measurer, self._placement, self.caching)
        return self._open


class _Open:
    def __init__(self, cache: Cache, measurer: Measurer, placement: _Placement, caching: bool) -> None:
        self.pid = os.getpid()
        self.cache, self.measurer, self._placement, self._caching = cache, measurer, placement, caching
        self._lock = threading.RLock()
        self._running: dict[Job, _Promise] = {}
        self._failed_roots: dict[Key, Measurement] = {}
        self.close = weakref.finalize(self, _release, self.pid, cache, measurer, caching)

    def measure(self, job: Job) -> _Promise:
        root_job = job if job.schedule is None else Job(job.code, job.origin, job.program_hash, job.machine)

        def beside(root: Measurement) -> _Promise:
            own = self._known_or_run(job) if job.schedule and root.status == "ok" else _done(root)
            return _then(own, lambda found: _done(replace(found, machine=job.machine, root_ns=root.time_ns)))

        def moved_if_gone(attempt: _Promise) -> _Promise:
            if self._placement.spread and isinstance(attempt.exception(), MachineGoneError):
                return self.measure(replace(job, machine=self._placement.of(job.program_hash, self.measurer)))
            return attempt

        return _after(_then(self._known_or_run(root_job), beside), moved_if_gone)

    def _known_or_run(self, job: Job) -> _Promise:
        """Equal jobs that are under way at once share one measurement."""
        with self._lock:
            may_recall = not job.careful and (self._caching or job.schedule is None)
            if may_recall and (known := self._failed_roots.get(key := _key(job)) or self.cache.get(key)):
                return _done(replace(known, cached=self._caching))
            future = self._running.get(job)
            if future is None or future.done():
                future = self._running[job] = _then(self.measurer.submit(job), partial(self._record, job))
                future.add_done_callback(lambda _: self._running.pop(job, None))
            return future

    def _record(self, job: Job, measurement: Measurement) -> _Promise:
        if job.schedule is None and measurement.status != "ok":
            self._failed_roots[_key(job)] = measurement
        elif measurement.status in FINAL:
            self.cache.put(_key(job), job.code, measurement)
        return _done(measurement)


def _release(pid: int, cache: Cache, measurer: Measurer, caching: bool) -> None:
    if pid == os.getpid():  # a forked child must leave its parent's workers and files alone
        measurer.close()
        cache.close()
        if not caching:
            shutil.rmtree(cache.path.parent, ignore_errors=True)


def _key(job: Job) -> Key:
    return Key(job.program_hash, job.machine.key, toolchain(), job.threads, job.schedule or ROOT)


def _done(measurement: Measurement) -> _Promise:
    future: _Promise = Future()
    future.set_result(measurement)
    return future


def _then(first: _Promise, follow: Callable[[Measurement], _Promise]) -> _Promise:
    return _after(first, lambda finished: follow(finished.result()))


def _after(first: _Promise, follow: Callable[[_Promise], _Promise]) -> _Promise:
    """The future that `follow` gives once `first` is done."""
    chained: _Promise = Future()

    def finish(second: _Promise) -> None:
        try:
            chained.set_result(second.result())
        except Exception as error:
            chained.set_exception(error)

    def go_on(first: _Promise) -> None:
        try:
            follow(first).add_done_callback(finish)
        except Exception as error:
            chained.set_exception(error)

    first.add_done_callback(go_on)
    return chained
