"""What a loader keeps from one epoch to the next. A copy of the loader starts without it."""

from seqloader.loader.bad_samples import BadSample
from seqloader.loader.stats import Meter
from seqloader.samplers.orders import Plan
from seqloader.workers.executors import Roster
from seqloader.workers.slots import Slots


class Runtime:
    def __init__(self) -> None:
        self.slots = Slots()
        self.roster = Roster()
        # Of the latest epoch:
        self.plan: Plan | None = None
        self.base_seed = 0
        self.errors: list[BadSample] = []
        self.meter = Meter(None, 0)

    def close(self) -> None:
        self.roster.close()
        self.slots.clear()
