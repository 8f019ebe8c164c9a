"""Keeping Ctrl-C and SIGTERM away from workers, and tying their lives to the training process.

Workers disregard both signals from their first instant, whatever handlers the training process has,
so that it can finish a step or save a checkpoint. In return they must end when it does, however it
ends. On Linux the kernel kills them as a pipe closes, Windows does the same for a job object, and
macOS has only a watching thread.

`faulthandler` writes a worker's stack to another pipe, on a crash or when asked by a signal, even
while the GIL is held.
"""

import faulthandler
import operator
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from seqloader.base import systems

# A terminal or a job scheduler sends these to every process. Only the training loop answers.
# It may set its handlers at any time, so workers always disregard them, and end when it does.
# Windows has Ctrl-Break where the others have SIGTERM.
FOR_THE_LOOP = (signal.SIGINT, getattr(signal, "SIGBREAK", signal.SIGTERM))


def stack_signal() -> int:
    """The signal that asks a worker for its stack.

    Job schedulers have no use for it, and by default it is ignored.
    """
    return signal.SIGURG


def interrupt_main_thread() -> None:
    """Send SIGINT to this process alone, in a way that wakes its main thread from a sleep."""
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGINT)  # there `os.kill` would end the process
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends."""
    previous = signal.getsignal(signal.SIGINT)
    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if caught:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def interrupts_blocked(numbers: Iterable[int] = (signal.SIGINT,)) -> Iterator[None]:
    """Block signals, so that a process that is started meanwhile begins with them blocked too."""
    if sys.platform == "win32":
        yield
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class SignalIgnoringName(str):
    """A process name whose unpickling turns SIGINT and SIGTERM off.

    A fork server's child does not inherit our signal mask, and Windows has none. Such a worker
    spends seconds on imports before it runs our code. Its name is the first thing it unpickles.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ((str(self), *map(_Ignore, FOR_THE_LOOP)),)


class _Ignore:
    """An object whose unpickling makes the process ignore a signal."""

    def __init__(self, number: int) -> None:
        self._number = number

    def __reduce__(self) -> tuple[Any, ...]:
        return signal.signal, (self._number, signal.SIG_IGN)


def install_worker_handlers(stacks: Connection, is_stopping: Callable[[], bool]) -> None:
    """In a worker, replace the handlers inherited from the training process.

    A crash or `stack_signal` writes the Python stack to `stacks`. That signal also unwinds a
    worker that has been told to stop.
    """
    descriptor = systems.nonblocking_descriptor(stacks)
    faulthandler.enable(descriptor, all_threads=False)
    disregard_loops_signals()
    exit_on(stack_signal(), is_stopping)
    faulthandler.register(stack_signal(), descriptor, all_threads=True, chain=True)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {stack_signal()})


def disregard_loops_signals() -> None:
    signal.set_wakeup_fd(-1)
    for number in FOR_THE_LOOP:
        # Not SIG_IGN, which the programs that a dataset runs would inherit.
        signal.signal(number, lambda *_: None)
    if sys.platform != "win32":
        for number in FOR_THE_LOOP:
            signal.siginterrupt(number, False)
        # Nor must a process that the dataset forks be deaf to whoever terminates it.
        os.register_at_fork(after_in_child=partial(signal.signal, signal.SIGTERM, signal.SIG_DFL))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, FOR_THE_LOOP)


def exit_on(number: int, is_stopping: Callable[[], bool]) -> None:
    """Have a signal unwind a stopping worker, so that it frees its locks before it is killed."""

    def exit_if_stopping(*_: object) -> None:
        if is_stopping():
            sys.unraisablehook = lambda _: None  # this may be inside someone's finaliser
            raise SystemExit

    signal.signal(number, exit_if_stopping)


def kill_on_close(parent_pipe: Connection, worker_id: int) -> None:
    """Have Linux kill a worker when the other end of its `parent_pipe` closes, however we end.

    Neither slow imports nor a read that holds the GIL can put that off. PR_SET_PDEATHSIG would
    fire as soon as the thread that started the worker ended.
    """
    import fcntl  # Windows has none

    if hasattr(fcntl, "F_SETSIG"):
        with suppress(ProcessLookupError):
            fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, worker_id)
            fcntl.fcntl(parent_pipe, fcntl.F_SETSIG, signal.SIGKILL)
            flags = fcntl.fcntl(parent_pipe, fcntl.F_GETFL)
            fcntl.fcntl(parent_pipe, fcntl.F_SETFL, flags | os.O_ASYNC)


def watch_parent(parent_pipe: Connection) -> None:
    """In a worker, exit with the training process by a thread, where `kill_on_close` cannot."""
    import fcntl

    def watch() -> None:
        parent_pipe.poll(None)
        os.kill(os.getpid(), signal.SIGKILL)

    if not hasattr(fcntl, "F_SETSIG") or parent_pipe.poll():
        threading.Thread(target=watch, daemon=True).start()
