"""Workers on a Ray cluster, whose nodes may join and leave. Programs and results travel by message."""

import math
import os
import socket
import threading
import time
import warnings
from collections import defaultdict, deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from mlir_rl.errors import MlirRLError
from mlir_rl.limits import Limits
from mlir_rl.machine import ISA_VARIABLE, Machine, host
from mlir_rl.measure.cache import cache_folder, toolchain
from mlir_rl.measure.cluster import connect
from mlir_rl.measure.job import Job, MachineGoneError, Measurement
from mlir_rl.measure.pool import LocalPool
from mlir_rl.measure.references import FOLDER_NAME, ReferenceStore

_MOST_LOSSES = 3
"""A job that takes its worker down this often is itself the cause."""
_PATIENCE_SECONDS = 20.0
"""For workers to start, or to come back."""
_WATCH_SECONDS = 1.0


class Station:
    """The actor that owns one core. Native code runs in its child, so a crash costs no actor."""

    def open(self, store: ReferenceStore, limits: Limits, isa: str, wanted_toolchain: str) -> Machine:
        if toolchain() != wanted_toolchain:
            raise MlirRLError(f"{socket.gethostname()} has {toolchain()}, and this run has {wanted_toolchain}")
        os.environ[ISA_VARIABLE] = isa
        if not store.folder.parent.is_dir():
            store = ReferenceStore(cache_folder() / FOLDER_NAME)
        self._pool = LocalPool(1, store, limits)
        self._pool.warm_up(1)
        return host()

    def answer(self) -> None:
        pass

    def measure(self, job: Job) -> Measurement:
        return self._pool.submit(job).result()


@dataclass
class _Request:
    job: Job
    future: Future[Measurement] = field(default_factory=Future)
    losses: int = 0


class RayPool:
    """A `Measurer`. Each of the cluster's cores has a thread here, which takes the jobs for its kind of CPU."""

    def __init__(self, workers: int | None, store: ReferenceStore, limits: Limits, address: str | None = None) -> None:
        connect(address)
        self._most = workers or math.inf
        self._setup = store, limits, os.environ.get(ISA_VARIABLE, ""), toolchain()
        self._station: Any = ray.remote(num_cpus=1)(Station)
        self._changed = threading.Condition()
        self._waiting: defaultdict[Machine, deque[_Request]] = defaultdict(deque)
        self._actors: dict[int, Any] = {}
        self._ready: dict[int, Machine] = {}
        self._refusals: list[str] = []
        self._last_seen: dict[Machine, float] = {}
        self._threads: list[threading.Thread] = []
        self._closed = False
        self._add_threads()
        with self._changed:  # the first choice among kinds of CPU should see them all
            self._changed.wait_for(lambda: len(self._ready) + len(self._refusals) >= self._slots, _PATIENCE_SECONDS)
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    @property
    def workers(self) -> int:
        return max(1, len(self._ready))

    def machines(self) -> list[Machine]:
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._all_refused or self._closed)
            if not self._ready:
                raise self._refusal()
            return list(self._ready.values())

    def warm_up(self, jobs: int) -> None:
        """Its workers start with it."""

    def submit(self, job: Job) -> Future[Measurement]:
        self._queue(request := _Request(job))
        return request.future

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            actors, waiting, self._waiting = list(self._actors.values()), self._waiting, defaultdict(deque)
        for requests in waiting.values():
            for request in requests:
                request.future.cancel()
        for actor in actors:
            _kill(actor)
        deadline = time.monotonic() + _PATIENCE_SECONDS  # a node that has vanished answers nothing
        for thread in {self._watcher, *self._threads} - {threading.current_thread()}:
            thread.join(max(0, deadline - time.monotonic()))

    @property
    def _slots(self) -> int:
        return len(self._threads)

    @property
    def _all_refused(self) -> bool:
        return 0 < self._slots == len(self._refusals)

    def _refusal(self) -> MlirRLError:
        return MlirRLError(
            f"no Ray worker can measure: {self._refusals[0] if self._refusals else 'the pool is closed'}"
        )

    def _add_threads(self) -> None:
        cores = int(ray.cluster_resources().get("CPU", 0))
        while self._slots < min(self._most, cores):
            self._threads.append(thread := threading.Thread(target=self._serve, args=(self._slots,), daemon=True))
            thread.start()

    def _watch(self) -> None:
        last_worker = time.monotonic() - _PATIENCE_SECONDS
        while not self._closed and ray.is_initialized():
            with suppress(RayError):  # the head may be busy; if it is gone, Ray ends this process
                self._add_threads()
            if self._ready:
                last_worker = time.monotonic()
            elif time.monotonic() - last_worker > _PATIENCE_SECONDS and not self._all_refused:
                warnings.warn("the Ray cluster has no free core; waiting for one", stacklevel=1)
                last_worker = math.inf
            for request, error in self._stranded():
                request.future.set_exception(error)
            with self._changed:
                self._changed.wait_for(lambda: self._closed, _WATCH_SECONDS)

    def _stranded(self) -> list[tuple[_Request, MlirRLError]]:
        """Jobs for a kind of CPU that has left while another stayed. In an empty cluster they wait."""
        stranded: list[tuple[_Request, MlirRLError]] = []
        with self._changed:
            present = set(self._ready.values())
            for machine in self._waiting.keys() - present:
                gone = present and time.monotonic() - self._last_seen.get(machine, -math.inf) > _PATIENCE_SECONDS
                if gone or self._all_refused:
                    cause = f"every node with {machine.key} has left the Ray cluster, and the others' times differ"
                    error = MachineGoneError(cause) if gone else self._refusal()
                    stranded += [(request, error) for request in self._waiting.pop(machine)]
        return stranded

    def _queue(self, request: _Request, first: bool = False) -> None:
        with self._changed:
            if not self._closed:
                requests = self._waiting[request.job.machine]
                requests.insert(0 if first else len(requests), request)
                self._changed.notify_all()
                return
        request.future.cancel()

    def _serve(self, slot: int) -> None:
        """Ray places a new actor once a core is free, so a thread whose node has left waits for another."""
        while True:
            with self._changed:
                if self._closed or not ray.is_initialized():
                    return
                actor = self._actors[slot] = self._station.remote()
            try:
                self._work(slot, actor, ray.get(actor.open.remote(*self._setup)))
            except RayError as error:
                if not isinstance(error, RayActorError) or error.actor_init_failed:
                    self._refuse(error)  # the actor stays, so that no other is placed on its core
                    return
            _kill(actor)

    def _refuse(self, error: RayError) -> None:
        cause = str(error.cause if isinstance(error, RayTaskError) else error).strip().splitlines()[-1]
        with self._changed:
            self._refusals.append(cause)
            self._changed.notify_all()
        warnings.warn(f"a Ray node is left out: {cause}", stacklevel=1)

    def _work(self, slot: int, actor: Any, machine: Machine) -> None:
        with self._changed:
            self._ready[slot] = machine
            self._changed.notify_all()
        try:
            while request := self._next(machine):
                self._run(actor, request)
        finally:
            with self._changed:
                del self._ready[slot]
                self._last_seen[machine] = time.monotonic()

    def _next(self, machine: Machine) -> _Request | None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._waiting[machine])
            return None if self._closed else self._waiting[machine].popleft()

    def _run(self, actor: Any, request: _Request) -> None:
        """Each request is either answered here, or queued again, so none is lost or counted twice."""
        try:
            ray.get(actor.answer.remote())  # an actor that died idle is no fault of this job
            request.losses += 1
            measurement = ray.get(actor.measure.remote(request.job))
        except RayError as error:
            if request.losses < _MOST_LOSSES or self._closed:
                self._queue(request, first=True)
            else:
                detail = f"{request.job.origin}: its Ray worker was lost {request.losses} times"
                request.future.set_result(Measurement("crash", detail=detail))
            raise error
        request.future.set_result(measurement)


def _kill(actor: Any) -> None:
    if ray.is_initialized():  # else the call would start a cluster
        with suppress(RayError):
            ray.kill(actor)
