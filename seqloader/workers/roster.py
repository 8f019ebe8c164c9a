"""The one place where workers are hired."""

import weakref
from contextlib import suppress
from typing import Any

from seqloader.workers.jobs import WorkerConfig
from seqloader.workers.pool import WorkerPool
from seqloader.workers.process_pool import ProcessPool
from seqloader.workers.slots import Slots
from seqloader.workers.thread_pool import ThreadPool


class PoolRegistry:
    """The pools that are at work for one loader or prefetch stage, and the slots that they fill."""

    def __init__(self) -> None:
        self._slots = Slots()
        # Not a WeakSet, whose callbacks could swallow a Ctrl-C at the end of any epoch.
        self._pools: list[weakref.ref[WorkerPool]] = []

    def hire(
        self, size: int, config: WorkerConfig, threads: bool, context: Any = None
    ) -> WorkerPool:
        pool: WorkerPool = (
            ThreadPool(size, config) if threads else ProcessPool(size, config, context, self._slots)
        )
        self._pools.append(weakref.ref(pool))
        for gone in [reference for reference in self._pools if reference() is None]:
            with suppress(ValueError):  # another thread got there first
                self._pools.remove(gone)
        return pool

    def close(self) -> None:
        for reference in list(self._pools):
            if (pool := reference()) is not None:
                pool.close()
        self._slots.clear()
