"""The threads that work ahead of the training loop: their base, and the one that pins batches.

The pin thread gets each reply as soon as it is collected. It rebuilds, converts and pins the batch,
which frees its slot. The training loop still pulls the sampler, sends the jobs and counts the
deliveries, all inside `next()`, so pinning changes nothing but the timing.

`DevicePrefetch` does call `next()` on its thread. So the two share only `StoppableThread`.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from seqloader.base import accelerators
from seqloader.base.generators import BackgroundThread
from seqloader.workers.executor import Executor, Run
from seqloader.workers.jobs import Outcome, Task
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


Function = Callable[[Any], Any]

# The thread looks for replies at growing intervals, in seconds. If it waited on the pool instead,
# it would hold the lock that the training loop needs to send a job.
_FIRST_PAUSE, _LAST_PAUSE, _GROWTH = 0.001, 0.02, 1.5
_LIVENESS_CHECK_SECONDS = 0.1
_LOOK_AGAIN = object()


def attempt(work: Outcome, then: Function | None = None) -> Outcome:
    """Do `work` now, and pass its result through `then`. The outcome may be its error instead."""
    try:
        result = work() if then is None else then(work())
    except BaseException as error:
        return partial(_raise, [error])
    return lambda: result


def _raise(errors: list[BaseException]) -> NoReturn:
    raise errors.pop()  # or it would hold itself, and the iterator, through its traceback


class PinnedRun(Iterator[Any]):
    """A `Run` of a task, whose items go through `function` on a thread ahead of time."""

    def __init__(self, executor: Executor, task: Task, function: Function) -> None:
        self._thread = thread = _PinThread(function)
        self._run = executor.run(task._replace(hand_over=thread.accept))
        executor.registry.add(thread)
        thread.watched = weakref.ref(self._run)
        # Only now, so that the workers fork before there is a thread or a device context.
        thread.start_for(self, accelerators.device_for_pinning())

    @property
    def taken(self) -> int:
        return self._run.taken

    def __next__(self) -> Any:
        thread = self._thread
        if os.getpid() != thread.owner:  # the thread may have held a lock at the fork
            raise RuntimeError("This iterator belongs to another process. Call iter() again.")
        try:
            return next(self._run)
        except StopIteration:
            thread.close()
            raise
        except Exception:
            raise
        except BaseException:
            thread.stop(0)  # a Ctrl-C must not wait for the item under way
            raise
        finally:
            thread.inbox.put(_LOOK_AGAIN)  # for the reply to the job that has just been sent


class _Item:
    """An item that has been handed to the thread. If that stops first, `result` does its work."""

    def __init__(self, thread: threading.Thread, outcome: Outcome) -> None:
        self._thread = thread
        self._outcome = outcome
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def compute(self) -> None:
        self._outcome = attempt(self._outcome)
        self._unfinished.release()

    def result(self) -> Any:
        while self._thread.is_alive():
            if self._unfinished.acquire(timeout=_LIVENESS_CHECK_SECONDS):
                break
        return self._outcome()


class _PinThread(StoppableThread):
    """Computes the items in its inbox, and collects the workers' replies while it has none."""

    watched: Callable[[], Run | None]  # weak, as dropping the run must stop the workers

    def __init__(self, function: Function) -> None:
        super().__init__("seqloader-pin")
        self._function = function

    def accept(self, outcome: Outcome) -> Outcome:
        """Queue an item, and return the outcome that waits for it."""
        item = _Item(self, lambda: self._function(outcome()))
        if not self.is_stopped:
            self.inbox.put(item)
        return item.result

    def run(self) -> None:
        try:
            self.set_device()
            accelerators.use_one_core()
            pause = _FIRST_PAUSE
            while not self.is_stopped:
                pause = _FIRST_PAUSE if self._step(pause) else min(pause * _GROWTH, _LAST_PAUSE)
        finally:
            self.is_stopped = True
            while not self.inbox.empty():  # its items hold slots
                self.inbox.get()

    def _step(self, pause: float) -> bool:
        """Deal with one message, and return whether there was one."""
        awaits_replies = self.inbox.empty() and self._poll()
        try:
            message = self.inbox.get(timeout=pause if awaits_replies else None)
        except Empty:
            return False
        if isinstance(message, _Item) and not self.is_stopped:
            message.compute()
        return True

    def _poll(self) -> bool:
        run = self.watched()
        return run is not None and run.poll()
