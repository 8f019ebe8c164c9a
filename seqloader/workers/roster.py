"""The one place where workers are hired."""

import weakref
from contextlib import suppress
from typing import Any

from seqloader.workers.crew import Crew
from seqloader.workers.process_crew import ProcessCrew
from seqloader.workers.producers import Startup
from seqloader.workers.slots import Slots
from seqloader.workers.thread_crew import ThreadCrew


class Roster:
    """The crews that are at work for one loader or prefetch stage, and the slots that they fill."""

    def __init__(self) -> None:
        self._slots = Slots()
        # Not a WeakSet, whose callbacks could swallow a Ctrl-C at the end of any epoch.
        self._crews: list[weakref.ref[Crew]] = []

    def hire(self, size: int, startup: Startup, threads: bool, context: Any = None) -> Crew:
        crew: Crew = (
            ThreadCrew(size, startup)
            if threads
            else ProcessCrew(size, startup, context, self._slots)
        )
        self._crews.append(weakref.ref(crew))
        for gone in [reference for reference in self._crews if reference() is None]:
            with suppress(ValueError):  # another thread got there first
                self._crews.remove(gone)
        return crew

    def close(self) -> None:
        for reference in list(self._crews):
            if (crew := reference()) is not None:
                crew.close()
        self._slots.clear()
