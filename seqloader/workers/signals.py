"""Keeping Ctrl-C away from workers, and tying their lives to their parent's."""

import faulthandler
import operator
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any


def knock_signal() -> int:
    """Asks a worker for its stack. Schedulers have no use for it, and by default it is ignored."""
    return signal.SIGURG


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends. A process started inside it begins deaf to it."""
    caught: list[int] = []
    previous = signal.getsignal(signal.SIGINT)
    # Blocking alone would not do: another thread can take the signal and run the handler here.
    swap = callable(previous) and threading.current_thread() is threading.main_thread()
    if swap:
        signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if swap:
            signal.signal(signal.SIGINT, previous)
        if caught:
            signal.raise_signal(signal.SIGINT)


class DeafeningName(str):
    """A process name whose unpickling turns Ctrl-C off.

    A fork server's child does not inherit our signal mask, and spends seconds on imports before
    it runs our code. Its name is the first thing that it unpickles.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ((str(self), _IgnoreInterrupts()),)


class _IgnoreInterrupts:
    def __reduce__(self) -> tuple[Any, ...]:
        return signal.signal, (signal.SIGINT, signal.SIG_IGN)


def take_over_signals(stacks: Connection, is_dismissed: Callable[[], bool]) -> None:
    """In a worker, replace the handlers inherited from the trainer.

    A crash or a knock writes the Python stack to `stacks`. A knock on a dismissed worker also
    unwinds it, so that it lets go of any locks before it is killed.
    """

    def leave_if_dismissed(*_: object) -> None:
        if is_dismissed():
            sys.unraisablehook = lambda _: None  # this may be inside someone's finaliser
            raise SystemExit

    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(knock_signal(), leave_if_dismissed)
    os.set_blocking(stacks.fileno(), False)
    faulthandler.enable(stacks.fileno(), all_threads=False)
    faulthandler.register(knock_signal(), stacks.fileno(), all_threads=True, chain=True)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, knock_signal()})


def die_with_parent(lifeline: Connection) -> None:
    """Be killed when the other end of `lifeline` closes, as it does however the parent ends."""
    import fcntl  # Windows has none

    def watch() -> None:
        lifeline.poll(None)
        os.kill(os.getpid(), signal.SIGKILL)

    if not hasattr(fcntl, "F_SETSIG"):
        threading.Thread(target=watch, daemon=True).start()
        return
    # Here the kernel does the killing, so a read that holds the GIL cannot put it off.
    # PR_SET_PDEATHSIG would fire as soon as the thread that started us ended.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
    if lifeline.poll():
        watch()
