"""Workers on this machine."""

import signal
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue

from mlir_rl.child import Child, ChildDiedError, module_command
from mlir_rl.errors import MlirRLError
from mlir_rl.limits import Limits, variable
from mlir_rl.machine import Machine, core_count, machine_of, usable_cores
from mlir_rl.measure.cache import FOLDER_VARIABLE
from mlir_rl.measure.job import Job, Measurement, WorkerError
from mlir_rl.measure.leases import SPIN_MILLISECONDS, child_environment, pin
from mlir_rl.measure.references import ReferenceStore
from mlir_rl.measure.spare import SPARES

WORKER_COMMAND = module_command("mlir_rl.measure.worker")
_MOST_KILLED_STARTS = 5
_MAX_IDLE_BYTES = 900 << 20
"""LLVM never gives all its memory back."""
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "KMP_BLOCKTIME": str(SPIN_MILLISECONDS)}


def _death(job: Job, death: ChildDiedError) -> Measurement:
    if death.code == -signal.SIGALRM:
        raised_by = f"{variable('compile_seconds')} and {variable('run_seconds')} raise them"
        return Measurement("timeout", detail=f"{job.origin}: compiling or running it passed a time limit; {raised_by}")
    if "bad_alloc" in death.last_words or "out of memory" in death.last_words:
        return Measurement("out_of_memory", detail=f"{job.origin}: it ran out of memory")
    return Measurement("crash", detail=f"{job.origin}: the worker died {death}")


class LocalPool:
    """A `Measurer`. Each worker starts with its first job, and is replaced when it dies or grows."""

    def __init__(
        self,
        workers: int | None,
        store: ReferenceStore,
        limits: Limits,
        command: Sequence[str] = WORKER_COMMAND,
        leaves_spares: bool = False,
    ) -> None:
        """With `leaves_spares`, its workers go on to serve the next such pool, if that comes soon."""
        self._cores, self.workers = usable_cores(), workers or core_count()
        self._machine = machine_of(self._cores[0])
        self._command, self._setup = command, (store, limits)
        self._environment = child_environment() | _ENVIRONMENT
        fixed = self._environment | {FOLDER_VARIABLE: ""}  # a worker is told where the cache is
        conditions = (command, fixed, [*sys.path], self._cores, limits.memory_gib)  # a worker cannot raise that limit
        self._spare_conditions = conditions if leaves_spares else None
        self._queue: SimpleQueue[tuple[Job, Future[Measurement]] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._processes: dict[int, Child] = {}
        self._unfinished = 0
        self._closed = False

    def machines(self) -> list[Machine]:
        return [self._machine]

    def warm_up(self, jobs: int) -> None:
        for slot in range(min(jobs, self.workers)):
            with self._lock:
                self._add_thread(slot + 1)
            self._process(slot)

    def submit(self, job: Job) -> Future[Measurement]:
        future: Future[Measurement] = Future()
        with self._lock:
            if self._closed:
                future.cancel()
                return future
            self._queue.put((job, future))
            self._unfinished += 1
            self._add_thread(self._unfinished)
        return future

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._spare_conditions and not self._unfinished and self._processes:
                idle = self._processes.popitem()[1]
                idle.send(self._setup)  # so that it drops the programs' inputs
                SPARES.keep(idle, self._spare_conditions)
            processes = list(self._processes.values())
        with suppress(Empty):
            while item := self._queue.get_nowait():
                item[1].cancel()
        for process in processes:
            process.kill()
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _add_thread(self, jobs: int) -> None:
        if len(self._threads) < min(self.workers, jobs):
            self._threads.append(threading.Thread(target=self._serve, args=(len(self._threads),), daemon=True))
            self._threads[-1].start()

    def _serve(self, slot: int) -> None:
        while item := self._queue.get():
            job, future = item
            try:
                outcome: Measurement | Exception = self._run(slot, job)
            except Exception as error:
                outcome = error
            with self._lock:
                self._unfinished -= 1
            if self._closed:
                future.cancel()
            elif isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
        if slot in self._processes:
            self._processes.pop(slot).close()

    def _run(self, slot: int, job: Job) -> Measurement:
        """A worker that died idle, or that something else killed, is no fault of the job, which is tried again."""
        failed_starts = kills = 0
        while True:
            process, started = self._process(slot), False
            try:
                process.send(job)
                started = process.receive()
                return process.receive()
            except ChildDiedError as death:
                kills, failed_starts = kills + started, failed_starts + (not started)
                if started and (not death.was_killed or kills == 2):
                    return _death(job, death)
                if failed_starts >= (_MOST_KILLED_STARTS if death.was_killed else 2):
                    raise WorkerError(f"a measurement worker cannot start: {death.last_words or death}") from None

    def _process(self, slot: int) -> Child:
        with self._lock:
            if self._spare_conditions and slot not in self._processes and not self._closed:
                self._adopt(slot, SPARES.take(self._spare_conditions))
            if slot in self._processes and not self._processes[slot].is_within(_MAX_IDLE_BYTES):
                self._processes.pop(slot).close()
            if self._closed:
                raise MlirRLError("the pool is closed")
            if slot not in self._processes:
                self._adopt(slot, Child(self._command, self._environment))
            return self._processes[slot]

    def _adopt(self, slot: int, worker: Child | None) -> None:
        if worker:
            self._processes[slot] = worker
            pin(self._cores, worker.pid)  # it inherits the mask of this thread, which may be narrower
            worker.send(self._setup)
