"""The code that runs in a worker process.

A worker seeds itself and runs `worker_init_fn` as torch's would. It then answers messages in turn
until its channel closes: it builds a producer for each epoch, and computes each job into the slot
that came with it. An error in a job is sent back as that job's result.
"""

import gc
import multiprocessing
import os
import socket
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from seqloader.base import systems, torch_internals
from seqloader.base.generators import seed_worker
from seqloader.base.messages import add_note
from seqloader.batches.memory import HEAP
from seqloader.reading.take import NO_SAMPLE
from seqloader.workers import copying, open_files, signals
from seqloader.workers.channel import (
    BeginEpoch,
    Channel,
    DropSlots,
    Fatal,
    JobMessage,
    Reply,
    Setup,
    cursor_of,
)
from seqloader.workers.failures import Failure
from seqloader.workers.jobs import (
    ANSWERED,
    CURSOR_LENGTH,
    SKIPPED,
    Exhausted,
    Producer,
    WorkerConfig,
    WorkerContext,
    is_next_skipped,
)
from seqloader.workers.pickling import name_unpicklable, reduce_by_identity
from seqloader.workers.serialization import Arena, SerializedBatch, deserialize, serialize
from seqloader.workers.shared_memory import Segment
from seqloader.workers.tuning import JobTimer

# Linux counts the descriptors that lie unread in all of a user's sockets against `ulimit -n`.
_MAX_UNREAD_SEGMENTS = 16


class ProcessArgs(NamedTuple):
    """What a worker gets from multiprocessing itself, rather than through its channel."""

    worker: int
    num_workers: int
    connection: socket.socket
    parent_pipe: Connection
    stacks: Connection
    config: WorkerConfig | None  # only under fork
    files: list[open_files.OpenFile]  # only under fork
    inherited: list[Any]  # under other methods, the locks and such that the config refers to


Attach = Callable[[ProcessArgs], Channel]


def attach(args: ProcessArgs) -> Channel:
    """Open a worker's channel, and have it answer the training process and end with that."""
    channel = Channel(args.connection, blocking=True)
    signals.watch_parent(args.parent_pipe)
    signals.install_worker_handlers(args.stacks, channel.has_hung_up)
    return channel


def serve(attach: Attach, args: ProcessArgs) -> None:
    """Run a worker process until its channel closes."""
    # A collection would copy every forked page, finalise the parent's garbage and slow the exit.
    gc.freeze()
    # A proxy sends this name to its manager, whose signals it must not change when unpickled.
    process = multiprocessing.current_process()
    process.name = "".join(process.name)
    channel = attach(args)
    open_files.reopen(args.files)
    try:
        _Worker(args, channel).work()
    finally:
        channel.close()
        torch_internals.clear_worker_info()


class _Worker:
    """A worker's message loop: it sets itself up, begins epochs and replies to jobs."""

    def __init__(self, args: ProcessArgs, channel: Channel) -> None:
        self._args = args
        self._channel = channel
        self._where = f"in DataLoader worker process {args.worker}"
        self._context = WorkerContext(worker=args.worker, owner=None, is_in_pool=True)
        self._slots: dict[bytes, Segment] = {}
        self._last_size = self._segments_sent = 0
        self._timer: JobTimer | None = None
        self._cursor: Any = [0] * CURSOR_LENGTH

    def work(self) -> None:
        for message in self._messages():
            if type(message) is tuple:
                self._send(self._reply_to(message))
                self._cursor[ANSWERED] += 1
                if self._channel.has_hung_up():
                    return
                continue
            try:
                self._prepare(message)
            except BaseException as error:
                self._channel.send_last(Fatal(Failure.capture(error, self._where)))
                return

    def _messages(self) -> Iterator[Any]:
        try:
            while True:
                yield from self._channel.receive()
        except EOFError:
            return

    def _prepare(self, message: Setup | BeginEpoch | DropSlots) -> None:
        if isinstance(message, Setup):
            self._factory = self._start(message).factory
        elif isinstance(message, DropSlots):
            self._context.memory = HEAP  # the last arena holds its slot
            for token in message.tokens:
                self._slots.pop(token, None)
        else:
            self._producer: Producer = self._factory(message.epoch_state)
            self._producer.begin(self._context)

    def _start(self, setup: Setup) -> WorkerConfig:
        worker, config = self._args.worker, self._args.config
        torch.set_num_threads(1)
        systems.remove_openmp_files(os.getpid())  # now, in case we are killed with our parent
        if setup.cursors is not None:
            self._cursor = cursor_of(setup.cursors, worker)
        self._context.cursor = self._cursor
        if config is None:
            assert setup.pickled_config is not None
            config = copying.load_config(setup.pickled_config, self._args.inherited)
        seed = seed_worker(config.base_seed, worker)
        torch_internals.set_worker_info(
            worker, self._args.num_workers, seed, config.factory.dataset
        )
        if config.start_hook is not None:
            config.start_hook(worker)
        self._timer = JobTimer(time.process_time) if config.is_tuned else None
        self._context.cursor[0] = NO_SAMPLE
        return config

    def _reply_to(self, message: JobMessage) -> Reply:
        """Compute a job into its slot, unless it has been withdrawn."""
        request, slot = message
        if isinstance(slot, Segment):
            slot.close_descriptor()
        segment = self._slots[slot] if isinstance(slot, bytes) else slot
        arena = self._context.memory = Arena(segment, self._last_size)
        result = usage = None
        if not (self._cursor[SKIPPED] and is_next_skipped(self._cursor)):
            if self._timer is None:
                result = self._compute(request, arena)
            else:
                result, usage = self._timer.time(self._compute, request, arena)
            self._context.cursor[0] = NO_SAMPLE
            self._last_size = arena.used
        if arena.grown and segment is not None:
            self._slots.pop(segment.token, None)
        if arena.segment is not None:
            self._slots[arena.segment.token] = arena.segment
        grown = arena.segment if arena.grown else None
        return (
            (tuple(result) if type(result) is SerializedBatch else result),
            grown,
            usage and tuple(usage),
        )

    def _send(self, reply: Reply) -> None:
        if (grown := reply[1]) is None:
            self._channel.send(reply, may_hold_segments=False)
            return
        self._segments_sent += 1
        if not self._segments_sent % _MAX_UNREAD_SEGMENTS:
            self._channel.wait_until_read()
        self._channel.send(reply)
        grown.close_descriptor()

    def _compute(self, request: Any, arena: Arena) -> SerializedBatch | Failure | None:
        try:
            request = deserialize(request) if isinstance(request, SerializedBatch) else request
            item = self._producer.compute(request, self._context)
        except Exhausted:
            return None
        except BaseException as error:
            return Failure.capture(error, self._where)
        return serialized_item(item, arena, self._producer, request, self._where)


def serialized_item(
    item: Any, arena: Arena | None, producer: Producer, request: Any, where: str
) -> SerializedBatch | Failure:
    """An item as it leaves a worker, or the failure that says why it cannot."""
    try:
        return serialize(arena, reduce_by_identity, item)
    except Exception as error:
        cause = name_unpicklable(item, "batch", partial(serialize, None, reduce_by_identity))
        add_note(
            error,
            f"The batch could not be pickled to leave its worker{cause}. It was made from "
            f"{producer.locate(request, NO_SAMPLE)}. Return picklable objects, or use threads of "
            'this process, with worker_method="thread".',
        )
        return Failure.capture(error, where)
