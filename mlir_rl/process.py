"""This process's signals, environment and garbage collector, changed for the length of a block."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
"""submitit requeues a job on the last."""
_ALLOCATIONS_PER_COLLECTION = 50_000


class Terminated(KeyboardInterrupt):
    """SIGTERM, raised so that whatever tidies up after Ctrl-C does so for it too."""


@contextmanager
def sigterm_interrupts() -> Iterator[None]:
    """A handler that a launcher has set stays."""

    def interrupt(*_: object) -> None:
        raise Terminated

    with _handled([signal.SIGTERM] if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL else [], interrupt):
        yield


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """With a shell's status for the signal, and no traceback."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        sys.exit(128 + (signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT))


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal to stop takes effect after the block. Native modules crash, or lose it, if one comes as they load."""
    pending: list[int] = []
    try:
        with _handled([each for each in _STOPS if callable(signal.getsignal(each))], lambda n, _: pending.append(n)):
            yield
    finally:
        if pending:
            signal.raise_signal(pending[0])


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """Tracing and scheduling make many objects and few cycles, and a full collection walks all of torch."""
    before = gc.get_threshold()
    if ours := 0 < before[0] < _ALLOCATIONS_PER_COLLECTION:  # or else it is off, or another thread will restore it
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    try:
        yield
    finally:
        if ours:
            gc.set_threshold(*before)


@contextmanager
def keeping_sigterm() -> Iterator[None]:
    """Undo a library's change to the handler."""
    with _handled([signal.SIGTERM], signal.getsignal(signal.SIGTERM)):
        yield


@contextmanager
def _handled(
    signals: list[signal.Signals], handler: Callable[[int, FrameType | None], object] | int | None
) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()  # no other may set a handler
    before = {each: signal.signal(each, handler) for each in signals if on_main_thread}
    try:
        yield
    finally:
        for each, old in before.items():
            signal.signal(each, old)
