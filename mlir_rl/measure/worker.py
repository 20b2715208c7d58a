"""The process that runs native code. It answers jobs on a socket until that closes or its parent is gone."""

import os
import resource
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from mlir_rl.measure.trial import Trials

_HEADROOM_GIB = 4
"""For Python, LLVM and the inputs that are kept between jobs."""


def main() -> None:
    connection, parent = Connection(int(sys.argv[1])), int(sys.argv[2])
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(EOFError, ConnectionError):
        store, limits = connection.recv()
        os.environ.update(limits.as_environment())
        with suppress(ValueError):  # a lower limit is in force already
            resource.setrlimit(resource.RLIMIT_DATA, (int((limits.memory_gib + _HEADROOM_GIB) * 2**30),) * 2)
        trials = Trials(store, limits)
        while True:
            job = connection.recv()
            connection.send("started")
            connection.send(trials.measure(job))


def _follow(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


if __name__ == "__main__":
    main()
