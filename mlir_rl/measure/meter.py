"""The one way to a measurement: from the cache if it is there, else from a worker."""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from mlir_rl.errors import MlirRLError, ProgramError
from mlir_rl.ir.program import Program
from mlir_rl.limits import Limits
from mlir_rl.machine import Machine, usable_cores
from mlir_rl.measure.cache import Cache, Key, cache_folder
from mlir_rl.measure.job import Job, Measurement, Measurer, memory_refusal
from mlir_rl.measure.pool import LocalPool
from mlir_rl.measure.references import ReferenceStore
from mlir_rl.schedule.schedule import Plan, Schedule

_ROOT = str(Schedule())
_FINAL = ("ok", "wrong_result", "compile_error")
"""The other statuses can come from load, a kill or a limit, so they are not kept."""

MakeMeasurer = Callable[[int, ReferenceStore, Limits], Measurer]


class Meter:
    """Opens its cache and starts workers on first use, and again after `close`, a fork or a pickle."""

    def __init__(
        self,
        cache: bool = True,
        workers: int | None = None,
        limits: Limits | None = None,
        make_measurer: MakeMeasurer = LocalPool,
    ) -> None:
        self.caching, self.limits = cache, limits or Limits.in_force()
        self.workers = workers or len(usable_cores())
        self._make_measurer = make_measurer
        self._open: _Open | None = None

    def configure(self, workers: int | None, limits: Limits) -> None:
        for name, value in {"workers": workers, **{f"limits.{k}": v for k, v in vars(limits).items()}}.items():
            if value is not None and not 0 < value < 1e9:
                raise MlirRLError(f"{name} must be above 0 and below 1e9, not {value}")
        self.close()
        self.workers, self.limits = workers or self.workers, limits

    def check_fits(self, program: Program) -> None:
        if refusal := memory_refusal(self.limits, program):
            raise ProgramError(refusal)

    def warm_up(self, jobs: int) -> None:
        """A worker takes half a second to start, which can pass while the caller thinks."""
        self._opened().measurer.warm_up(jobs)

    def root(self, program: Program, afresh: bool = False) -> Future[Measurement]:
        """The unscheduled program's time on this machine, on one thread."""
        return self._opened().root(program, afresh)

    def submit(
        self,
        plan: Plan,
        threads: int = 1,
        afresh: bool = False,
        cutoff_ns: float | None = None,
        give_up_seconds: float | None = None,
    ) -> Future[Measurement]:
        """A failure of the root is every schedule's failure. `afresh` times with care, whatever the cache holds."""
        program, opened = plan.state.program, self._opened()
        if not plan.schedule.steps:
            return self.root(program, afresh)
        threads = threads if plan.state.parallel else 1
        job = _job(program, str(plan.schedule), threads, afresh, cutoff_ns, give_up_seconds)
        if self.caching and not afresh and (known := opened.cache.get(_key(job))):
            return _done(known)
        return _then(self.root(program), lambda root: opened.run(job) if root.status == "ok" else _done(root))

    def fastest(
        self, program: Program, threads: int, count: int, machine: Machine | None = None
    ) -> list[tuple[str, int]]:
        """The best schedules in the cache, with their times on this machine or on another."""
        key = Key.here(program.hash, _ROOT, threads)
        return self._opened().cache.fastest(key._replace(machine=machine.key) if machine else key, count)

    def close(self) -> None:
        if self._open:
            self._open.close()
            self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        return Meter, (self.caching, self.workers, self.limits, self._make_measurer)

    def _opened(self) -> "_Open":
        if self._open is None or self._open.pid != os.getpid():
            folder = cache_folder() if self.caching else Path(tempfile.mkdtemp(prefix="mlir-rl-"))
            cache = Cache(folder)
            measurer = self._make_measurer(self.workers, ReferenceStore(folder / "references"), self.limits)
            self._open = _Open(cache, measurer, self.caching)
        return self._open


class _Open:
    def __init__(self, cache: Cache, measurer: Measurer, caching: bool) -> None:
        self.pid = os.getpid()
        self.cache, self.measurer, self._caching = cache, measurer, caching
        self._lock = threading.RLock()
        self._running: dict[Job, Future[Measurement]] = {}
        self._failed_roots: dict[str, Measurement] = {}
        self.close = weakref.finalize(self, _release, self.pid, cache, measurer, caching)

    def root(self, program: Program, afresh: bool) -> Future[Measurement]:
        job = _job(program, None, 1, afresh, None, None)
        with self._lock:
            known = None if afresh else self._failed_roots.get(program.hash) or self.cache.get(_key(job))
            return _done(replace(known, cached=self._caching)) if known else self.run(job)

    def run(self, job: Job) -> Future[Measurement]:
        """Equal jobs that are under way at once share one measurement."""
        with self._lock:
            future = self._running.get(job)
            if future is None:
                future = self._running[job] = _then(self.measurer.submit(job), partial(self._record, job))
                future.add_done_callback(lambda _: self._running.pop(job))
            return future

    def _record(self, job: Job, measurement: Measurement) -> Future[Measurement]:
        if job.schedule is None and measurement.status != "ok":
            self._failed_roots[job.program_hash] = measurement
        elif measurement.status in _FINAL:
            self.cache.put(_key(job), job.code, measurement)
        return _done(measurement)


def _release(pid: int, cache: Cache, measurer: Measurer, caching: bool) -> None:
    if pid == os.getpid():  # a forked child must leave its parent's workers and files alone
        measurer.close()
        cache.close()
        if not caching:
            shutil.rmtree(cache.path.parent, ignore_errors=True)


def _job(
    program: Program, schedule: str | None, threads: int, careful: bool, cutoff_ns: float | None, seconds: float | None
) -> Job:
    return Job(program.code, program.origin, program.hash, schedule, threads, careful, cutoff_ns, seconds)


def _key(job: Job) -> Key:
    return Key.here(job.program_hash, job.schedule or _ROOT, job.threads)


def _done(measurement: Measurement) -> Future[Measurement]:
    future: Future[Measurement] = Future()
    future.set_result(measurement)
    return future


def _then(first: Future[Measurement], follow: Callable[[Measurement], Future[Measurement]]) -> Future[Measurement]:
    """The future that `follow` gives once `first` is done."""
    chained: Future[Measurement] = Future()

    def finish(second: Future[Measurement]) -> None:
        try:
            chained.set_result(second.result())
        except Exception as error:
            chained.set_exception(error)

    def go_on(first: Future[Measurement]) -> None:
        try:
            follow(first.result()).add_done_callback(finish)
        except Exception as error:
            chained.set_exception(error)

    first.add_done_callback(go_on)
    return chained
