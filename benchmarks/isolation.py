"""Giving each turn a process of its own, so that nothing of one contestant reaches the next."""

import os
import signal
import sys
import time
from contextlib import suppress
from functools import partial

import psutil
import torch

from benchmarks.contestants import FORK

_PATIENCE = 120
_THREADS = torch.get_num_threads()


def prepare_to_fork():
    """torch's thread pool would not survive a fork, so only the turns may start one."""
    torch.set_num_threads(1)


def in_isolation(work, patience=_PATIENCE):
    """What `work` returns, once every process and thread that it started has ended.

    It is None if `work` hangs, as a peer that forks beside its own threads now and then does.
    """

    def run():
        os.setpgid(0, 0)
        torch.set_num_threads(_THREADS)
        sender.send(work())

    receiver, sender = FORK.Pipe(duplex=False)
    process = FORK.Process(target=run)
    process.start()
    deadline = time.monotonic() + patience
    try:
        while not receiver.poll(0.2):
            if not process.is_alive() and not receiver.poll():
                sys.exit("A turn failed.")
            if time.monotonic() > deadline:
                return None
        process.join(2)  # time enough to give back shared memory that has a name
        return receiver.recv()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
        while any(_is_at_large(other, process.pid) for other in psutil.process_iter()):
            time.sleep(0.05)


def isolated(work, *arguments):
    if (result := in_isolation(partial(work, *arguments))) is None:
        sys.exit("A turn hung.")
    return result


def _is_at_large(process, group):
    with suppress(ProcessLookupError, psutil.NoSuchProcess):
        return os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE
    return False
