"""Forking workers from the training process as it was earlier.

A worker that `num_workers="auto"` adds in the middle of an epoch must see the dataset that the
others see, whatever the training loop has done to it since. So a template is forked along with the
first workers. It does nothing but fork the later ones, and report how they end. The other
start methods need none, as later workers get the same pickle.
"""

import gc
import multiprocessing
import pickle
import socket
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from seqloader.base import systems
from seqloader.workers import signals
from seqloader.workers.worker import Attach, ProcessArgs, serve

# What multiprocessing reports for every child of a fork server that has died.
SERVER_LOST = 255
_MAX_REQUEST_BYTES = 4096


class ForkedProcess:
    """The training process's stand-in for a `Process` that is a template's child."""

    def __init__(self, template: socket.socket, attach: Attach, args: ProcessArgs) -> None:
        self.sentinel, theirs = multiprocessing.Pipe(duplex=False)
        self._exit_code: int | None = None
        request = pickle.dumps((attach, args.worker, args.num_workers))
        ends = args.connection, args.parent_pipe, args.stacks, theirs
        try:
            with theirs:
                socket.send_fds(template, [request], [end.fileno() for end in ends])
            self.pid: int = self.sentinel.recv()
        except (OSError, EOFError) as error:
            self.close()
            raise RuntimeError(
                'The process from which num_workers="auto" forks more workers has ended, which '
                "often means that memory ran out. Call iter() again, or pass a number of workers."
            ) from error

    @property
    def exitcode(self) -> int | None:
        if self._exit_code is None and self.sentinel.poll():
            try:
                self._exit_code = self.sentinel.recv()
            except EOFError:
                self._exit_code = SERVER_LOST
        return self._exit_code

    def join(self, timeout: float) -> None:
        self.sentinel.poll(timeout)

    def close(self) -> None:
        self.sentinel.close()


def serve_as_template(attach: Attach, args: ProcessArgs) -> None:
    """Fork a worker for each request, until the training process hangs up and all have ended."""
    gc.freeze()
    attach(args)
    systems.remove_openmp_files(multiprocessing.current_process().pid or 0)
    multiprocessing.current_process().daemon = False  # a daemon may have no children
    requests: list[socket.socket] = [args.connection]
    children: dict[BaseProcess, Connection] = {}
    while requests or children:
        # A worker's own child can keep its sentinel open, so this does not wait for ever.
        ready = wait([*requests, *(child.sentinel for child in children)], 1 if children else None)
        for child in [child for child in children if not child.is_alive()]:
            with suppress(OSError), children.pop(child) as status:
                status.send(child.exitcode)
            child.close()
        if args.connection in ready and not _fork_worker(args, children):
            requests.clear()


def _fork_worker(own: ProcessArgs, children: dict[BaseProcess, Connection]) -> bool:
    """Answer the next request. False if the training process has hung up instead."""
    request, descriptors, *_ = socket.recv_fds(own.connection, _MAX_REQUEST_BYTES, 4)
    if not request:
        return False
    attach, worker, total = pickle.loads(request)
    connection = socket.socket(fileno=descriptors[0])
    pipes: list[Connection] = list(map(Connection, descriptors[1:]))
    parent_pipe, stacks, status = pipes
    args = ProcessArgs(worker, total, connection, parent_pipe, stacks, own.config, own.files, [])
    not_its_own = [own.connection.close, status.close, *(end.close for end in children.values())]
    process = multiprocessing.get_context("fork").Process(
        target=_serve_after, args=(not_its_own, attach, args), name=f"seqloader-worker-{worker}"
    )
    process.daemon = True
    with connection, parent_pipe, stacks, signals.interrupts_blocked(signals.FOR_THE_LOOP):
        process.start()
    children[process] = status
    status.send(process.pid)
    return True


def _serve_after(closers: list[Callable[[], None]], attach: Attach, args: ProcessArgs) -> None:
    for close in closers:
        close()
    serve(attach, args)
