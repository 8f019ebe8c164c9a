"""Running an iterator a few items ahead, on a thread that ends when its reader is dropped."""

from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from seqloader.workers.background import StoppableThread


class ReadAhead:
    """Calls `produce` on a thread, and keeps up to `depth` results ready.

    `produce` returns a result, and whether that is the last. The thread first calls `set_device`.
    """

    def __init__(
        self, produce: Callable[[], tuple[Any, bool]], depth: int, set_device: Callable[[], object]
    ) -> None:
        self._results: SimpleQueue[Any] = SimpleQueue()
        self.thread = _Thread(produce, depth, self._results)
        self.thread.start_for(self, set_device)

    def take(self) -> Any:
        """The next result, or None once it has been stopped."""
        if self.thread.is_stopped:
            return None
        try:
            result = self._results.get()
        except BaseException:
            self.thread.stop(0)  # a Ctrl-C must not wait for a read that is stuck
            raise
        self.thread.inbox.put(True)
        return result


class _Thread(StoppableThread):
    """The thread of a `ReadAhead`. It takes a permit from its inbox for each result."""

    def __init__(
        self, produce: Callable[[], tuple[Any, bool]], depth: int, results: SimpleQueue[Any]
    ) -> None:
        super().__init__("seqloader-read-ahead")
        for _ in range(depth):
            self.inbox.put(True)
        self._produce = produce
        self._results = results

    def run(self) -> None:
        is_last = False
        try:
            self.set_device()
            while not is_last and self.inbox.get() and not self.is_stopped:
                result, is_last = self._produce()
                self._results.put(result)
                del result
        finally:
            self._results.put(None)
            del self._produce, self._results  # and with them the iterator and its workers
