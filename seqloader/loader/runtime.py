"""What a loader keeps from one epoch to the next. A copy of the loader starts without it."""

import weakref

from seqloader.loader.bad_samples import BadSample
from seqloader.samplers.orders import Plan
from seqloader.workers.executors import Executor
from seqloader.workers.slots import Slots


class Runtime:
    def __init__(self) -> None:
        self.slots = Slots()
        self.executors: weakref.WeakSet[Executor] = weakref.WeakSet()
        # Of the latest epoch:
        self.plan: Plan | None = None
        self.base_seed = 0
        self.errors: list[BadSample] = []

    def close(self) -> None:
        for executor in list(self.executors):
            executor.close()
        self.slots.clear()
