"""Running an importer in a process of its own: it may bring a copy of MLIR that clashes with ours, and may crash.

Starting one takes seconds, so each importer's process is kept for the next call.
"""

import atexit
import importlib.util
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from mlir_rl.child import Child, ChildDiedError, connect_to_parent, module_command
from mlir_rl.errors import MlirRLError, ProgramError
from mlir_rl.limits import Limits

_PACKAGES = {"stablehlo": ("jax", "jaxlib")}
_MAX_RESIDENT_BYTES = 1 << 30
"""A process that holds more than this after a call is not kept."""


class _Importer:
    """One importer's process, which answers one call at a time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.child: Child | None = None

    def call(self, function: str, origin: str, arguments: tuple[object, ...]) -> Any:
        if self.child and not self.child.is_within(_MAX_RESIDENT_BYTES):
            self.stop()
        child = self.child = self.child or Child(module_command("mlir_rl.importers.isolation"), os.environ)
        keep = False
        try:
            answer = child.ask((function, origin, arguments, dict(os.environ), Limits.in_force()))
            keep = child.is_within(_MAX_RESIDENT_BYTES)
        except ChildDiedError as death:
            raise ProgramError(f"{origin}: the importer died {death}") from None
        finally:
            if not keep:  # After Ctrl-C too, or the next call would get this one's answer.
                self.stop()
        return answer

    def stop(self) -> None:
        child, self.child = self.child, None
        if child:
            child.close()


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
        if importer.child:
            importer.child.disconnect()
    _importers.clear()


os.register_at_fork(after_in_child=_leave_to_parent)


def _answer(
    function: str, origin: str, arguments: tuple[object, ...], environment: dict[str, str], limits: Limits
) -> Any:
    module, _, name = function.partition(":")
    os.environ.clear()
    os.environ.update(environment)
    try:
        with as_program_error(origin), limits.applied():
            return getattr(import_module(module), name)(origin, *arguments)
    except MlirRLError as error:
        return error


if __name__ == "__main__":
    connection = connect_to_parent()
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send(_answer(*connection.recv()))
