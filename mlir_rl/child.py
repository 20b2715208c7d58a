"""The one way to run a child process: it answers requests on a socket, and ends when its parent does."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

_LOG_TAIL_BYTES = 2000
_STANDARD_ERROR = 2


class ChildDiedError(Exception):
    def __init__(self, code: int, last_words: str) -> None:
        self.code, self.last_words = code, last_words
        ending = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        super().__init__(f"({ending}) {last_words}".strip())

    @property
    def was_killed(self) -> bool:
        return self.code in (-signal.SIGKILL, -signal.SIGTERM)


def module_command(module: str) -> tuple[str, ...]:
    return sys.executable, "-P", "-m", module


class Child:
    """Started with `subprocess`: vector environments run in daemons, which may not use `multiprocessing`."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], shows_output: bool = False) -> None:
        """What it prints is kept to explain its death, or with `shows_output` goes to our standard error."""
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR if shows_output else self._log,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env={**environment, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                process_group=0,  # Ctrl-C is for the parent to handle
            )
        self.pid = self._process.pid

    def send(self, request: object) -> None:
        with suppress(OSError):  # `receive` reports a child that is dead already
            self._connection.send(request)

    def poll(self, seconds: float) -> bool:
        """Whether it answers or dies within that time."""
        return self._connection.poll(seconds)

    def receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            code = self._process.wait()
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            lines = self._log.read().decode(errors="replace").strip().splitlines()
            raise ChildDiedError(code, "".join(lines[-1:])[:300]) from None

    def ask(self, request: object) -> Any:
        self._log.truncate(0)
        self.send(request)
        return self.receive()

    def is_within(self, resident_bytes: int) -> bool:
        """Whether it is alive, and holds no more memory than that."""
        with suppress(psutil.Error):
            return self._process.poll() is None and psutil.Process(self.pid).memory_info().rss <= resident_bytes
        return False

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self.disconnect()

    def disconnect(self) -> None:
        """All that a forked copy of the parent may do."""
        self._process.poll()  # there, this tells `Popen` that it has nothing to wait for
        self._connection.close()
        self._log.close()


def connect_to_parent() -> Connection:
    """For the child to call. From then on it exits once the parent is gone, even in the middle of a request."""
    descriptor, parent = map(int, sys.argv[-2:])

    def follow() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()
    return Connection(descriptor)
