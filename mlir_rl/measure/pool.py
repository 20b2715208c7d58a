"""Workers on this machine."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue

import psutil

from mlir_rl.errors import MlirRLError
from mlir_rl.limits import Limits, variable
from mlir_rl.machine import Machine, core_count, machine_of, usable_cores
from mlir_rl.measure import launch
from mlir_rl.measure.job import Job, Measurement, WorkerError
from mlir_rl.measure.leases import child_environment, pin
from mlir_rl.measure.references import ReferenceStore

WORKER_COMMAND = (sys.executable, "-P", launch.__file__, "mlir_rl.measure.worker")
_MOST_KILLED_STARTS = 5
_MAX_IDLE_BYTES = 900 << 20
"""LLVM's JIT never gives all its memory back."""
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "KMP_BLOCKTIME": "5",  # milliseconds for which a thread spins on a core that may no longer be ours
}


class _NeverStartedError(Exception):
    """The worker died before it took the job."""


class _Process:
    """Started with `subprocess`: vector environments run in daemons, which may not use `multiprocessing`."""

    def __init__(self, command: Sequence[str], setup: object, cores: Sequence[int]) -> None:
        ours, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._popen = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**child_environment(), **_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        pin(cores, self._popen.pid)  # it inherits the mask of this thread, which may be narrower
        self._connection = Connection(ours.detach())
        with suppress(OSError):  # `run` reports a worker that is dead already
            self._connection.send(setup)

    def run(self, job: Job) -> Measurement:
        try:
            self._connection.send(job)
            self._connection.recv()
        except (EOFError, OSError):
            raise _NeverStartedError(self._last_words() or self._ending()) from None
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            return self._death(job)

    @property
    def was_killed(self) -> bool:
        return self._popen.returncode in (-signal.SIGKILL, -signal.SIGTERM)

    def is_healthy(self) -> bool:
        with suppress(psutil.Error):
            return self._popen.poll() is None and psutil.Process(self._popen.pid).memory_info().rss < _MAX_IDLE_BYTES
        return False

    def kill(self) -> None:
        self._popen.kill()
        self._popen.wait()

    def close(self) -> None:
        self.kill()
        self._connection.close()
        self._log.close()

    def _death(self, job: Job) -> Measurement:
        code, words = self._popen.wait(), self._last_words()
        if code == -signal.SIGALRM:
            raised_by = f"{variable('compile_seconds')} and {variable('run_seconds')} raise them"
            return Measurement(
                "timeout", detail=f"{job.origin}: compiling or running it passed a time limit; {raised_by}"
            )
        if "bad_alloc" in words or "out of memory" in words:
            return Measurement("out_of_memory", detail=f"{job.origin}: it ran out of memory")
        return Measurement("crash", detail=f"{job.origin}: the worker died ({self._ending()}) {words}".strip())

    def _ending(self) -> str | None:
        code = self._popen.wait()
        return signal.strsignal(-code) if code < 0 else f"exit status {code}"

    def _last_words(self) -> str:
        self._popen.wait()
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
        return "".join(self._log.read().decode(errors="replace").strip().splitlines()[-1:])


class LocalPool:
    """A `Measurer`. Each worker starts with its first job, and is replaced when it dies or grows."""

    def __init__(
        self, workers: int | None, store: ReferenceStore, limits: Limits, command: Sequence[str] = WORKER_COMMAND
    ) -> None:
        self._cores, self.workers = usable_cores(), workers or core_count()
        self._machine = machine_of(self._cores[0])
        self._command, self._setup = command, (store, limits)
        self._queue: SimpleQueue[tuple[Job, Future[Measurement]] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._processes: dict[int, _Process] = {}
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
            process = self._process(slot)
            try:
                measurement = process.run(job)
            except _NeverStartedError as error:
                failed_starts += 1
                if failed_starts >= (_MOST_KILLED_STARTS if process.was_killed else 2):
                    raise WorkerError(f"a measurement worker cannot start: {error}") from None
                continue
            kills += 1
            if measurement.status != "crash" or not process.was_killed or kills == 2:
                return measurement

    def _process(self, slot: int) -> _Process:
        with self._lock:
            if slot in self._processes and not self._processes[slot].is_healthy():
                self._processes.pop(slot).close()
            if self._closed:
                raise MlirRLError("the pool is closed")
            if slot not in self._processes:
                self._processes[slot] = _Process(self._command, self._setup, self._cores)
            return self._processes[slot]
