"""One idle worker that outlives its pool for a while, since starting a worker takes longer than a first answer."""

import atexit
import os
import threading

from mlir_rl.child import Child

IDLE_SECONDS = 30


class _Spare:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: tuple[Child, object, threading.Timer] | None = None

    def keep(self, worker: Child, conditions: object) -> None:
        """`conditions` are what it was started under and cannot change."""
        timer = threading.Timer(IDLE_SECONDS, self.release)
        timer.daemon = True
        self._swap((worker, conditions, timer), None)
        timer.start()

    def take(self, conditions: object) -> Child | None:
        return self._swap(None, conditions)

    def release(self) -> None:
        self._swap(None, None)

    def leave_to_parent(self) -> None:
        if self._kept:
            self._kept[0].disconnect()
        self._lock, self._kept = threading.Lock(), None

    def _swap(self, new: tuple[Child, object, threading.Timer] | None, wanted: object) -> Child | None:
        """Gives the old worker if it has the wanted conditions, and otherwise stops it."""
        with self._lock:
            old, self._kept = self._kept, new
        if not old:
            return None
        worker, conditions, timer = old
        timer.cancel()
        if conditions == wanted:
            return worker
        worker.close()
        return None


SPARE = _Spare()
atexit.register(SPARE.release)
os.register_at_fork(after_in_child=SPARE.leave_to_parent)
