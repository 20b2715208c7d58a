"""Idle workers that outlive their pool for a while, since starting one takes longer than a first answer."""

import atexit
import os
import threading

from mlir_rl.child import Child

IDLE_SECONDS = 30
_MOST_KEPT = 4
"""Each holds a few hundred megabytes."""


class _Spares:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[Child, tuple[object, threading.Timer]] = {}

    def keep(self, worker: Child, conditions: object) -> None:
        """`conditions` are what it was started under and cannot change."""
        timer = threading.Timer(IDLE_SECONDS, self._stop, [worker])
        timer.daemon = True
        with self._lock:
            self._kept[worker] = (conditions, timer)
            oldest = list(self._kept)[:-_MOST_KEPT]
        timer.start()
        self._stop(*oldest)

    def take(self, conditions: object) -> Child | None:
        """The latest worker with these conditions. Those with other conditions are stopped."""
        with self._lock:
            others = [worker for worker, (own, _) in self._kept.items() if own != conditions]
            latest = next((worker for worker in reversed(self._kept) if worker not in others), None)
            if latest:
                self._kept.pop(latest)[1].cancel()
        self._stop(*others)
        return latest

    def release(self) -> None:
        self._stop(*self._kept)

    def leave_to_parent(self) -> None:
        for worker in self._kept:
            worker.disconnect()
        self._lock, self._kept = threading.Lock(), {}

    def _stop(self, *workers: Child) -> None:
        """Those that a pool has taken meanwhile go on."""
        for worker in workers:
            with self._lock:
                kept = self._kept.pop(worker, None)
            if kept:
                kept[1].cancel()
                worker.close()


SPARES = _Spares()
atexit.register(SPARES.release)
os.register_at_fork(after_in_child=SPARES.leave_to_parent)
