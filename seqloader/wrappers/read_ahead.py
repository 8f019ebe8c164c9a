"""Running an iterator a few items ahead, on a thread that ends when its reader is dropped."""

import os
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from seqloader.seeding import BackgroundThread

# How long a reader that has stopped waits for the item under way, in seconds.
_STOP_TIMEOUT = 5.0


class ReadAhead:
    """Calls `produce` on a thread, and keeps up to `depth` results ready.

    `produce` returns a result, and whether that is the last.
    """

    def __init__(self, produce: Callable[[], tuple[Any, bool]], depth: int) -> None:
        self._results: SimpleQueue[Any] = SimpleQueue()
        self.thread = _Thread(produce, depth, self._results)
        self.thread.start()
        weakref.finalize(self, self.thread.stop, _STOP_TIMEOUT)

    def take(self) -> Any:
        """The next result, or None once it has been stopped."""
        if self.thread.is_stopped:
            return None
        try:
            result = self._results.get()
        except BaseException:
            self.thread.stop(0)  # a Ctrl-C must not wait for a read that is stuck
            raise
        self.thread.permits.put(True)
        return result


class _Thread(BackgroundThread):
    """The thread of a `ReadAhead`. It takes a permit for each result that it produces."""

    def __init__(
        self, produce: Callable[[], tuple[Any, bool]], depth: int, results: SimpleQueue[Any]
    ) -> None:
        super().__init__(name="seqloader-read-ahead", daemon=True)
        self.is_stopped = False
        # Unlike a semaphore, this queue is safe to use from a finaliser.
        self.permits: SimpleQueue[bool] = SimpleQueue()
        for _ in range(depth):
            self.permits.put(True)
        self._produce = produce
        self._results = results
        self._owner = os.getpid()

    def run(self) -> None:
        is_last = False
        try:
            while not is_last and self.permits.get() and not self.is_stopped:
                result, is_last = self._produce()
                self._results.put(result)
                del result
        finally:
            self._results.put(None)
            del self._produce, self._results  # and with them the iterator and its workers

    def stop(self, timeout: float | None) -> None:
        """Stop the thread. Only the first call waits for it, or a later one with no timeout."""
        was_stopped, self.is_stopped = self.is_stopped, True
        self.permits.put(False)
        can_wait = os.getpid() == self._owner and self is not threading.current_thread()
        if can_wait and (timeout is None or not was_stopped):
            self.join(timeout)
