"""Trying a loader out on a forked copy of the process.

A report that reads batches would move a sampler on, fill a dataset's caches and draw random
numbers. In a fork it may do all that, and even pose as a worker, and the program sees none of it.
"""

import multiprocessing
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TypeVar

import torch

from seqloader.base import torch_internals
from seqloader.base.generators import seed_worker
from seqloader.loader.config import LoaderConfig
from seqloader.loader.datapipes import sharing_hook
from seqloader.workers import open_files, pickling, signals
from seqloader.workers.failures import Failure

Result = TypeVar("Result")


def can_fork() -> bool:
    return "fork" in multiprocessing.get_all_start_methods()


def in_a_fork(trial: Callable[[], Result], seconds: float | None = None) -> Result:
    """What `trial` returns or raises in a forked copy of this process, within any time limit."""
    if not can_fork():
        raise NotImplementedError("Trying a loader out needs fork, which this platform lacks.")
    ours, theirs = multiprocessing.Pipe(duplex=False)
    arguments = trial, theirs, open_files.files_being_read()
    process = multiprocessing.get_context("fork").Process(target=_run, args=arguments)
    with ours, theirs:
        try:
            with signals.interrupts_deferred(), signals.interrupts_blocked():
                process.start()
            theirs.close()
            if not ours.poll(seconds):
                raise TimeoutError("Trying the loader out took too long.")
            outcome = pickling.loads(ours.recv_bytes())
        except EOFError:
            raise RuntimeError("The process that was trying the loader out died.") from None
        finally:
            if process.pid is not None:
                process.kill()  # its own workers die with it
                process.join()
                process.close()
    if isinstance(outcome, Failure):
        outcome.reraise()
    result: Result = outcome
    return result


def disconnect() -> None:
    """Cut this forked copy off from the sockets that it shares with the program.

    A reply that it read, or was killed before reading, would leave their connection out of step.
    """
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                os.dup2(nothing, descriptor)


def become_worker(config: LoaderConfig, worker: int, count: int, base_seed: int) -> None:
    """Set this forked copy up as that worker of `count` would be."""
    seed = seed_worker(base_seed, worker)
    torch_internals.set_worker_info(worker, count, seed, config.dataset)
    pipe_seed = base_seed if config.is_stream else None
    hook = sharing_hook(config, pipe_seed) if config.is_datapipe else config.worker_init_fn
    if hook is not None:
        hook(worker)


def _run(
    trial: Callable[[], object], connection: Connection, files: list[open_files.OpenFile]
) -> None:
    torch.set_num_threads(1)  # its thread pool does not survive a fork
    open_files.reopen(files)
    try:
        outcome = trial()
    except Exception as error:
        outcome = Failure.capture(error, "while trying the loader out")
    connection.send_bytes(pickling.dumps(outcome, pickling.reduce_by_identity))
