"""Running requests side by side, since each spends most of its time waiting.

Python joins the threads of `concurrent.futures` at exit, which would wait for every download. These
end when there is no work, can be cancelled, and delay an exit by two seconds at most.
"""

import atexit
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from seqloader.base.generators import BackgroundThread

Item = TypeVar("Item")
Result = TypeVar("Result")

THREADS = 16
_FETCHING_THREADS = 6


class Cancelled(Exception):
    """Ends a job that nobody is waiting for any more."""


class _Thread(BackgroundThread):
    is_cancelled = False

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(target=work, name="seqloader-shards", daemon=True)


def check_cancelled() -> None:
    """A long job calls this now and then."""
    if _is_cancelled():
        raise Cancelled


def _is_cancelled() -> bool:
    return getattr(threading.current_thread(), "is_cancelled", False)


def map_in_threads(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    is_worth_it: bool = True,
    at_once: int = THREADS,
) -> list[Result]:
    """Like `map`. The first error, or an interrupt, cancels the rest."""
    jobs = list(enumerate(items))[::-1]
    if len(jobs) < 2 or not is_worth_it:
        return [function(item) for _, item in reversed(jobs)]
    results: list[Any] = [None] * len(jobs)
    errors: list[BaseException] = []

    def work() -> None:
        with suppress(IndexError):  # there are no more
            while not errors:
                number, item = jobs.pop()
                try:
                    results[number] = function(item)
                except BaseException as error:
                    errors.append(error)

    threads = [_Thread(work) for _ in range(min(at_once, len(jobs)))]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive() and not errors:
                thread.join(0.05)
    finally:
        jobs.clear()
        for thread in threads:
            thread.is_cancelled = True
    if errors:
        raise errors[0]
    return results


class JobQueue:
    """Jobs for the background. One that fails is dropped: whoever needs it does it again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[int, Callable[[], object]] = {}
        self._running: set[int] = set()
        self._threads = 0

    def put_first(self, jobs: Mapping[int, Callable[[], object]], drop_others: bool) -> None:
        with self._lock:
            new = {key: job for key, job in jobs.items() if key not in self._running}
            self._waiting = new if drop_others else new | self._waiting | new
            wanted = min(_FETCHING_THREADS, len(self._waiting) + len(self._running))
            while self._threads < wanted:
                _Thread(self._work).start()
                self._threads += 1

    def _work(self) -> None:
        key = -1
        while True:
            with self._lock:
                self._running.discard(key)
                if not self._waiting or _is_cancelled():
                    self._threads -= 1
                    return
                job = self._waiting.pop(key := next(iter(self._waiting)))
                self._running.add(key)
            with suppress(Exception):
                job()


@atexit.register
def _finish() -> None:
    """Let the threads leave pyarrow, which aborts the process if Python ends one inside it."""
    threads = [each for each in threading.enumerate() if isinstance(each, _Thread)]
    for thread in threads:
        thread.is_cancelled = True
    deadline = time.monotonic() + 2
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
