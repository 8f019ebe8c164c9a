"""What a loader keeps from one epoch to the next. A copy of the loader starts without it."""

import weakref
from collections.abc import Callable
from contextlib import suppress

from seqloader.loader.bad_samples import BadSample
from seqloader.samplers.orders import Plan
from seqloader.workers.crew import Crew
from seqloader.workers.slots import Slots


class Runtime:
    def __init__(self) -> None:
        self.slots = Slots()
        # Not a WeakSet, whose callbacks could swallow a Ctrl-C at the end of any epoch.
        self._crews: list[weakref.ref[Crew]] = []
        # Of the latest epoch:
        self.plan: Plan | None = None
        self.base_seed = 0
        self.errors: list[BadSample] = []

    def enlist(self, hire: Callable[[], Crew]) -> Crew:
        crew = hire()
        self._crews.append(weakref.ref(crew))
        for gone in [reference for reference in self._crews if reference() is None]:
            with suppress(ValueError):  # another thread got there first
                self._crews.remove(gone)
        return crew

    def close(self) -> None:
        for reference in list(self._crews):
            if (crew := reference()) is not None:
                crew.close()
        self.slots.clear()
