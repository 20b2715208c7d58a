"""Running an importer in a process of its own: it may bring a copy of MLIR that clashes with ours, and may crash.

Starting one takes seconds, so each importer's process is kept for the next call.
"""

import atexit
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from mlir_rl.errors import MlirRLError, ProgramError

_PACKAGES = {"stablehlo": ("jax", "jaxlib")}
_COMMAND = (sys.executable, "-P", "-m", "mlir_rl.importers.isolation")
_MAX_RESIDENT_BYTES = 1 << 30
"""A process that holds more than this after a call is not kept."""


class _Importer:
    """One importer's process, which answers one call at a time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: str, origin: str, arguments: tuple[object, ...]) -> Any:
        if self._process and self._process.poll() is not None:
            self.stop()
        process, keep = self._process or self._start(), False
        try:
            self._log.truncate(0)
            self._connection.send((function, origin, arguments, dict(os.environ)))
            answer, keep = self._connection.recv()
        except (EOFError, ConnectionError):
            code = process.wait()
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            self._log.seek(0)
            words = "".join(self._log.read().decode(errors="replace").strip().splitlines()[-1:])[:300]
            raise ProgramError(f"{origin}: the importer died ({cause}) {words}".strip()) from None
        finally:
            if not keep:  # After Ctrl-C too, or the next call would get this one's answer.
                self.stop()
        return answer

    def stop(self) -> None:
        if process := self._process:
            process.kill()
            process.wait()
            self.disconnect()

    def disconnect(self) -> None:
        process, self._process = self._process, None
        if process and process.stdin:
            process.poll()  # In a forked child, this tells `Popen` that there is nothing to wait for.
            for file in (process.stdin, self._connection, self._log):
                file.close()

    def _start(self) -> subprocess.Popen[bytes]:
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [*_COMMAND, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C in the terminal is for the caller alone.
            )
        return self._process


_importers: dict[str, _Importer] = {}


def require_extra(extra: str) -> None:
    for package in _PACKAGES[extra]:
        if importlib.util.find_spec(package) is None:
            raise MlirRLError(f'this needs {package}; in a clone of mlir-rl, run: pip install ".[{extra}]"')


def call_isolated(function: str, origin: str, *arguments: object) -> Any:
    """Call `module:function` with `origin` and `arguments`. However it fails, that is a `ProgramError` here.

    The modules of one package share a process. It may have another working directory, so paths must be absolute.
    """
    package = function.partition(":")[0].rpartition(".")[0]
    importer = _importers.setdefault(package, _Importer())
    with importer.lock:
        answer = importer.call(function, origin, arguments)
    if isinstance(answer, MlirRLError):
        raise answer
    return answer


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).strip().splitlines()[:2])[:400]}"


@contextmanager
def as_program_error(origin: str) -> Iterator[None]:
    try:
        yield
    except MlirRLError:
        raise
    except Exception as error:
        raise ProgramError(f"{origin}: importing it failed: {summary_of(error)}") from error


@atexit.register
def _stop_all() -> None:
    for importer in list(_importers.values()):
        importer.stop()


def _leave_to_parent() -> None:
    for importer in _importers.values():
        importer.disconnect()
    _importers.clear()


os.register_at_fork(after_in_child=_leave_to_parent)


def _answer(function: str, origin: str, arguments: tuple[object, ...], environment: dict[str, str]) -> Any:
    module, _, name = function.partition(":")
    os.environ.clear()
    os.environ.update(environment)
    try:
        with as_program_error(origin):
            return getattr(import_module(module), name)(origin, *arguments)
    except MlirRLError as error:
        return error


def _exit_with_parent() -> None:
    """Nothing is written to standard input, which closes when the parent ends, even in the middle of a call."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _serve(connection: Connection) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    while True:
        connection.send((_answer(*connection.recv()), psutil.Process().memory_info().rss <= _MAX_RESIDENT_BYTES))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
