"""Seeding the global generators for one step of a seeded loader, where that is safe."""

import hashlib
import struct
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from seqloader.reports import warn
from seqloader.samplers.seeded import Purpose
from seqloader.workers.producers import Workspace
from seqloader.workers.seeding import GLOBAL_GENERATORS, random_state_kept, seed_generator

Result = TypeVar("Result")


class BackgroundThread(threading.Thread):
    """One of our threads. It runs beside the training loop, whose generators it must not touch."""


class Seeds(NamedTuple):
    seed: int
    epoch: int
    rank: int

    def number(self, purpose: Purpose, *counters: int) -> int:
        return self._words(purpose, counters)[0] >> 1

    def run(
        self, workspace: Workspace, step: tuple[Any, ...], work: Callable[..., Result], *args: Any
    ) -> Result:
        """Do `work` under generators that are seeded for `step`, a purpose and its counters."""
        if workspace.owns_generators:
            self.apply(*step)
        elif may_borrow_generators(workspace):
            with random_state_kept():
                self.apply(*step)
                return work(*args)
        return work(*args)

    def for_all_ranks(self) -> "Seeds":
        return self._replace(rank=0)

    def apply(self, purpose: Purpose, *counters: int) -> None:
        # A word each: with one seed, numpy and torch would draw the very same bits.
        words = self._words(purpose, counters)
        for generator, word in zip(GLOBAL_GENERATORS.values(), words, strict=True):
            seed_generator(generator, word)

    def _words(self, purpose: Purpose, counters: tuple[int, ...]) -> tuple[int, ...]:
        text = " ".join(map(str, (*self, int(purpose), *counters)))
        return struct.unpack("<3Q", hashlib.blake2b(text.encode(), digest_size=24).digest())


def may_borrow_generators(workspace: Workspace) -> bool:
    """Whether this is the thread that asked for the epoch, and so is not drawing meanwhile."""
    thread = threading.current_thread()
    return thread is workspace.thread and not isinstance(thread, BackgroundThread)


def warn_of_unseeded_draws(cause: str) -> None:
    warn(
        f"{cause}, and threads share the global random generators. So seed= fixes only the order "
        "and random_map, not the dataset's other draws. To fix those too, use worker processes."
    )
