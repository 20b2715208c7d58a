"""The process that runs native code. It answers jobs on a socket until that closes or its parent is gone."""

import gc
import resource
import signal
from contextlib import suppress

from mlir_rl.child import connect_to_parent
from mlir_rl.measure.job import Job
from mlir_rl.measure.trial import Trials

_HEADROOM_GIB = 4
"""For Python, LLVM and the inputs that are kept between jobs."""


def main() -> None:
    connection = connect_to_parent()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(EOFError, ConnectionError):
        gc.freeze()  # or each full collection walks every module again
        request = connection.recv()
        while True:  # a store and limits come first, and again when another pool takes this worker over
            store, limits = request
            with suppress(ValueError):  # a lower limit is in force already
                resource.setrlimit(resource.RLIMIT_DATA, (int((limits.memory_gib + _HEADROOM_GIB) * 2**30),) * 2)
            trials = Trials(store, limits)
            with limits.applied():
                while isinstance(request := connection.recv(), Job):
                    connection.send(True)  # a death from here on may be the job's fault
                    connection.send(trials.measure(request))


if __name__ == "__main__":
    main()
