"""The seeds that are derived from a user's `seed=`.

One seed has to serve the order, each batch's augmentations, each worker and more, without any two
of them drawing the same numbers. So each use has a `SeedStream`, and a derived seed is a hash of
the seed, the stream and counters such as the epoch. It depends on nothing that was drawn before,
which is what lets any worker make any batch, and an epoch resume in the middle.
"""

import hashlib
import random
import struct
import threading
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from seqloader.base.generators import may_seed_generators, save_globals
from seqloader.base.messages import warn

Result = TypeVar("Result")


class SeedStream(IntEnum):
    """The uses of a seed, each of which gets an independent stream of random numbers.

    The values go into the hashes, so changing one would change users' orders.
    """

    SHUFFLE = 0
    SPLIT = 1
    MIX = 2
    SAMPLE = 3
    CHUNKS = 4
    LENGTHS = 5
    BATCH = 6
    SAMPLER = 7
    WORKERS = 8
    SET_EPOCH = 9
    STREAM = 10
    OWNED = 11
    BLOCKS = 12
    MIXTURE = 13
    PACKING = 14
    SEEDED_MAP = 15


class Seeds(NamedTuple):
    """The seeds of one epoch on one rank, for a loader that was given `seed=`."""

    seed: int
    epoch: int
    rank: int

    def number(self, stream: SeedStream, *counters: int) -> int:
        """A 63-bit seed for a stream and its counters."""
        return self._words(stream, counters)[0] >> 1

    def run(
        self,
        owner: threading.Thread | None,
        step: tuple[Any, ...],
        work: Callable[..., Result],
        *args: Any,
    ) -> Result:
        """Do `work` under global generators that are seeded for `step`, a stream and its counters.

        `owner` is the thread whose generators they are, and it gets them back as they were. It is
        None in a worker process, where nobody else draws from them.
        """
        if owner is None:
            self.apply(*step)
        elif may_seed_generators(owner):
            restores = save_globals()  # `random_state_kept` would add a tenth to the cost
            try:
                self.apply(*step)
                return work(*args)
            finally:
                for restore in restores:
                    restore()
        return work(*args)

    def for_all_ranks(self) -> "Seeds":
        return self._replace(rank=0)

    def apply(self, stream: SeedStream, *counters: int) -> None:
        """Seed the global generators."""
        # A word each: with one seed, numpy and torch would draw the very same bits.
        for_python, for_numpy, for_torch = self._words(stream, counters)
        random.seed(for_python)
        np.random.seed(for_numpy >> 32)
        torch.default_generator.manual_seed(for_torch)

    def _words(self, stream: SeedStream, counters: tuple[int, ...]) -> tuple[int, ...]:
        # A hash, as a SeedSequence is too slow to make for every batch.
        text = " ".join(map(str, (*self, int(stream), *counters)))
        return struct.unpack("<3Q", hashlib.blake2b(text.encode(), digest_size=24).digest())


def warn_of_unseeded_draws(cause: str) -> None:
    warn(
        f"{cause}, and threads share the global random generators. So seed= fixes only the order "
        "and random_map, not the dataset's other draws. To fix those too, use worker processes."
    )
