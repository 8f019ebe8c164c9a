"""The process pool for Windows, where a thread in each worker does what signals do elsewhere."""

import faulthandler
import os
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

from seqloader.base import stdlib, systems
from seqloader.workers import signals
from seqloader.workers.channel import Channel
from seqloader.workers.portable_channel import PortableChannel, SelectPoller, connected_pair
from seqloader.workers.process_pool import ProcessPool, WorkerProcess
from seqloader.workers.worker import ProcessArgs

# What a worker can be told through its `parent_pipe`.
_STOP, _INTERRUPT = b"s", b"i"
_MAX_STACK_BYTES = 4096  # a longer write might not fit the pipe, and be dropped whole


def attach(args: ProcessArgs) -> Channel:
    """Open a worker's channel, and start the thread that listens to its parent."""
    channel = PortableChannel(args.connection, blocking=True)
    stacks = systems.nonblocking_descriptor(args.stacks)
    faulthandler.enable(stacks, all_threads=False)
    signals.disregard_trainers_signals()
    signals.exit_on(signal.SIGINT, channel.has_hung_up)
    threading.Thread(target=_listen, args=(args.parent_pipe, channel, stacks), daemon=True).start()
    return channel


def _listen(parent_pipe: Any, channel: PortableChannel, stacks: int) -> None:
    """Do as the parent says, and end the process when it has gone."""
    with suppress(EOFError, OSError):
        while True:
            if parent_pipe.recv_bytes() == _STOP:
                channel.is_told_to_stop = True
            elif channel.is_told_to_stop:
                signals.interrupt_main_thread()
            else:
                frame = stdlib.frame_of_thread(threading.main_thread().ident or 0)
                text = "".join(traceback.format_stack(frame)).encode(errors="replace")
                with suppress(OSError):
                    os.write(stacks, text[-_MAX_STACK_BYTES:])
    os._exit(1)


class _PortableWorker(WorkerProcess):
    """The parent's handle on a worker that it cannot signal."""

    _attach = staticmethod(attach)

    def is_alive(self) -> bool:
        if sys.platform == "win32":  # `exitcode` is set as soon as a kill has been asked for
            return self.process is not None and not wait([self.process.sentinel], 0)
        return super().is_alive()

    def hang_up(self) -> None:
        self._tell(_STOP)
        super().hang_up()

    def interrupt(self) -> None:
        self._tell(_INTERRUPT)

    def kill(self) -> None:
        if sys.platform != "win32":
            super().kill()
        elif self.is_alive():
            with suppress(PermissionError):  # it is already ending
                self.process.kill()

    def _tell(self, message: bytes) -> None:
        if self.is_alive():
            with suppress(OSError):
                self._parent_pipe.send_bytes(message)

    def _connect(self) -> tuple[Channel, socket.socket]:
        ours, theirs = connected_pair()
        return PortableChannel(ours, blocking=False), theirs

    def _end_with_us(self, parent_pipe: Any) -> None:
        if sys.platform == "win32":  # the thread alone would wait for imports, and for the GIL
            systems.kill_at_our_end(self.process)


class PortablePool(ProcessPool):
    """A `ProcessPool` that passes no descriptors and sends no signals."""

    _worker_class = _PortableWorker

    def _make_poller(self) -> Any:
        return SelectPoller()


PROCESS_POOL = PortablePool if sys.platform == "win32" else ProcessPool
