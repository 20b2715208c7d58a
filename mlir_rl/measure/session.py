"""A meter's cache and workers in one process, and the rules for what is recalled and kept."""

import math
import os
import shutil
import threading
import time
import weakref
from collections import Counter
from dataclasses import replace
from functools import partial

from mlir_rl.measure.cache import Cache, Key, toolchain
from mlir_rl.measure.job import FINAL, Job, Measurement, Measurer
from mlir_rl.measure.promises import Promise, done, then
from mlir_rl.schedule.schedule import Schedule

ROOT = str(Schedule())
_RETRY_SECONDS = 30


class Session:
    def __init__(self, cache: Cache, measurer: Measurer, caching: bool) -> None:
        self.pid = os.getpid()
        self.cache, self.measurer, self._caching = cache, measurer, caching
        self._lock = threading.RLock()
        self._running: dict[Job, Promise] = {}
        self._failed_roots = _FailedRoots()
        self.close = weakref.finalize(self, _release, self.pid, cache, measurer, caching)

    def measure(self, job: Job) -> Promise:
        """With the root's time beside it. A failure of the root is every schedule's failure."""
        root_job = job if job.schedule is None else Job(job.code, job.origin, job.program_hash, job.machine)

        def after_root(root: Measurement) -> Promise:
            if job.schedule is None or root.status != "ok":
                return beside(root, root)
            return then(self._known_or_run(replace(job, root_ns=root.time_ns)), partial(beside, root=root))

        def after_pair(own: Measurement) -> Promise:
            if own.root_ns:
                return done(replace(own, machine=job.machine))
            return then(self._known_or_run(root_job), partial(blame, own))

        def blame(failure: Measurement, root: Measurement) -> Promise:
            """Either side of a pair may have failed, and the root alone shows which."""
            if root.status != "ok":
                return beside(root, root)
            self._keep(job, failure)
            return beside(failure, root)

        def beside(own: Measurement, root: Measurement) -> Promise:
            return done(replace(own, machine=job.machine, root_ns=root.time_ns))

        if job.paired_seconds:
            return then(self._known_or_run(job), after_pair)
        if not job.with_root:
            return then(self._known_or_run(job), lambda own: done(replace(own, machine=job.machine)))
        return then(self._known_or_run(root_job), after_root)

    def _known_or_run(self, job: Job) -> Promise:
        """Equal jobs that are under way at once share one measurement."""
        with self._lock:
            if not job.careful and (self._caching or job.schedule is None) and (known := self._known(job)):
                return done(replace(known, cached=self._caching))
            future = self._running.get(job)
            if future is None or future.done():
                future = self._running[job] = then(self.measurer.submit(job), partial(self._record, job))
                future.add_done_callback(lambda _: self._running.pop(job, None))
            return future

    def _known(self, job: Job) -> Measurement | None:
        key = _key(job)
        if known := self._failed_roots.get(key) or self.cache.get(key):
            return known
        if job.cutoff_ns and (loser := self.cache.get(key.cut_off())) and (loser.time_ns or 0) > job.cutoff_ns:
            return replace(loser, cut_off=True)
        return None

    def _record(self, job: Job, measurement: Measurement) -> Promise:
        if measurement.root_ns:
            root = Measurement("ok", measurement.root_ns, measurement.detail)
            self._keep(Job(job.code, job.origin, job.program_hash, job.machine), root)
        if job.rivals:  # a failure may be any entrant's
            for entrant, time_ns in zip(job.entrants, measurement.race_ns, strict=False):
                self._keep(entrant, replace(measurement, time_ns=time_ns, race_ns=()))
        elif not job.paired_seconds or measurement.root_ns:
            self._keep(job, measurement)
        if measurement.too_few_cores:
            note = f"{job.origin}: it was timed on fewer cores than its {job.threads} threads"
            measurement = replace(measurement, detail="; ".join(filter(None, [measurement.detail, note])))
        return done(measurement)

    def _keep(self, job: Job, measurement: Measurement) -> None:
        key = _key(job)
        if job.schedule is None:
            self._failed_roots.note(key, measurement)
        if measurement.status in (FINAL if job.schedule else ("ok",)) and not measurement.too_few_cores:
            self.cache.put(key.cut_off() if measurement.cut_off else key, job.code, measurement)


class _FailedRoots:
    """A timeout or a crash may come from load, so the root is tried again: at once, then after ever longer pauses."""

    def __init__(self) -> None:
        self._counts = Counter[Key]()
        self._latest: dict[Key, tuple[Measurement, float]] = {}

    def get(self, key: Key) -> Measurement | None:
        failure, until = self._latest.get(key, (None, 0))
        return failure if time.monotonic() < until else None

    def note(self, key: Key, root: Measurement) -> None:
        if root.status == "ok":
            self._latest.pop(key, None)
            del self._counts[key]
            return
        pause = math.inf if root.status in FINAL else _RETRY_SECONDS * self._counts[key] ** 2
        self._latest[key] = root, time.monotonic() + pause
        self._counts[key] += 1


def _release(pid: int, cache: Cache, measurer: Measurer, caching: bool) -> None:
    if pid == os.getpid():  # a forked child must leave its parent's workers and files alone
        measurer.close()
        cache.close()
        if not caching:
            shutil.rmtree(cache.path.parent, ignore_errors=True)


def _key(job: Job) -> Key:
    return Key(job.program_hash, job.machine.key, toolchain(), job.threads, job.schedule or ROOT)
