"""The base of the threads that work ahead of the training loop."""

import os
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from seqloader.base.generators import BackgroundThread
from seqloader.workers.pool import stop_abandoned

# How long stopping waits for the item under way, in seconds.
_STOP_TIMEOUT = 5.0


class StoppableThread(BackgroundThread):
    """A thread that waits on `inbox`, where it finds None once it has been stopped."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self.is_stopped = False
        # Unlike a semaphore, this queue is safe to use from a finaliser.
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self.owner = os.getpid()

    def start_for(self, reader: object, set_device: Callable[[], object]) -> None:
        """Start the thread on a device. It stops when `reader` is dropped."""
        self.set_device = set_device
        weakref.finalize(reader, stop_abandoned, lambda _: self.close(), self.owner)
        self.start()

    def stop(self, timeout: float | None) -> None:
        """Stop the thread. Only the first call waits for it, or a later one with no timeout."""
        was_stopped, self.is_stopped = self.is_stopped, True
        self.inbox.put(None)
        can_wait = self.is_alive() and self is not threading.current_thread()
        if can_wait and os.getpid() == self.owner and (timeout is None or not was_stopped):
            self.join(timeout)

    def close(self) -> None:
        self.stop(_STOP_TIMEOUT)
