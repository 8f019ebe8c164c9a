"""The life of a worker process."""

import gc
import os
import socket
import sys
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from seqloader import torch_internals
from seqloader.reports import add_note
from seqloader.segments import Segment
from seqloader.sources.take import NO_SAMPLE
from seqloader.workers import open_files, shipping, signals
from seqloader.workers.arena import Arena
from seqloader.workers.channel import Channel
from seqloader.workers.culprits import name_culprit
from seqloader.workers.failures import Failure
from seqloader.workers.messages import Assignment, Begin, Fatal, Reply, Welcome, cursor_of
from seqloader.workers.parcels import Parcel, unwrap, wrap
from seqloader.workers.pickling import reduce_by_identity
from seqloader.workers.producers import Exhausted, Producer, Startup, Workspace
from seqloader.workers.seeding import seed_worker


class Birthright(NamedTuple):
    """What a worker gets from multiprocessing itself, rather than through its channel."""

    worker: int
    num_workers: int
    connection: socket.socket
    lifeline: Connection
    stacks: Connection
    startup: Startup | None  # only under fork
    files: list[open_files.OpenFile]  # only under fork
    inherited: list[Any]  # under other methods, the locks and such that its shipment refers to


def serve(birthright: Birthright) -> None:
    # A collection would copy every forked page, finalise the parent's garbage and slow the exit.
    gc.freeze()
    channel = Channel(birthright.connection, blocking=True)
    working = True
    signals.watch_lifeline(birthright.lifeline)
    signals.take_over_signals(birthright.stacks, lambda: working and channel.has_hung_up())
    open_files.reopen(birthright.files)
    try:
        _Worker(birthright, channel).work()
    finally:
        working = False
        torch_internals.clear_worker_info()
        channel.close()
    vars(sys)["_seqloader_exit"] = _PromptExit(birthright.lifeline, birthright.stacks)


class _PromptExit:
    """Ends a spawned worker before torch's C++ destructors, which take 0.2 s.

    `sys` is the last module that Python clears, so exit handlers have run and files are closed.
    """

    def __init__(self, *kept_open: Connection) -> None:
        self._kept_open = kept_open
        self._exit = os._exit

    def __del__(self) -> None:
        self._exit(0)


class _Worker:
    def __init__(self, birthright: Birthright, channel: Channel) -> None:
        self._birthright = birthright
        self._channel = channel
        self._where = f"in DataLoader worker process {birthright.worker}"
        self._workspace = Workspace(worker=birthright.worker, owns_generators=True)
        self._slots: dict[bytes, Segment] = {}
        self._last_size = 0

    def work(self) -> None:
        for message in self._messages():
            if type(message) is tuple:
                _, grown = reply = self._answer(message)
                self._channel.send(reply, may_hold_segments=grown is not None)
                if self._channel.has_hung_up():
                    return
                continue
            try:
                self._prepare(message)
            except BaseException as error:
                self._channel.send(Fatal(Failure.capture(error, self._where)))
                return

    def _messages(self) -> Iterator[Any]:
        try:
            while True:
                yield from self._channel.receive()
        except EOFError:
            return

    def _prepare(self, message: Welcome | Begin) -> None:
        if isinstance(message, Welcome):
            self._recipe = self._start(message).recipe
        else:
            self._producer: Producer = self._recipe(message.epoch_state)
            self._producer.begin(self._workspace)

    def _start(self, welcome: Welcome) -> Startup:
        worker, startup = self._birthright.worker, self._birthright.startup
        torch.set_num_threads(1)
        if welcome.cursors is not None:
            self._workspace.cursor = cursor_of(welcome.cursors, worker)  # type: ignore[assignment]
        if startup is None:
            assert welcome.shipment is not None
            startup = shipping.receive(welcome.shipment, self._birthright.inherited)
        seed = seed_worker(startup.base_seed, worker)
        torch_internals.set_worker_info(
            worker, self._birthright.num_workers, seed, startup.recipe.dataset
        )
        if startup.start_hook is not None:
            startup.start_hook(worker)
        self._workspace.cursor[0] = NO_SAMPLE
        return startup

    def _answer(self, assignment: Assignment) -> Reply:
        request, slot, forgotten = assignment
        for token in forgotten:
            self._slots.pop(token, None)
        segment = self._slots[slot] if isinstance(slot, bytes) else slot
        arena = self._workspace.memory = Arena(segment, self._last_size)
        result = self._compute(request, arena)
        self._workspace.cursor[0] = NO_SAMPLE
        self._last_size = arena.used
        if arena.grown and segment is not None:
            self._slots.pop(segment.token, None)
        if arena.segment is not None:
            self._slots[arena.segment.token] = arena.segment
        grown = arena.segment if arena.grown else None
        return (tuple(result) if type(result) is Parcel else result), grown

    def _compute(self, request: Any, arena: Arena) -> Parcel | Failure | None:
        try:
            request = unwrap(request) if isinstance(request, Parcel) else request
            item = self._producer.compute(request, self._workspace)
        except Exhausted:
            return None
        except BaseException as error:
            return Failure.capture(error, self._where)
        try:
            return wrap(arena, reduce_by_identity, item)
        except Exception as error:
            culprit = name_culprit(item, "batch", partial(wrap, None, reduce_by_identity))
            add_note(
                error,
                f"The batch could not be pickled to leave its worker{culprit}. It was made from "
                f"{self._producer.locate(request, NO_SAMPLE)}. Return picklable objects, or pass "
                'worker_method="thread".',
            )
            return Failure.capture(error, self._where)
