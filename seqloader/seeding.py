"""Seeding random generators, saving their states and restoring them."""

import hashlib
import random
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data.graph_settings import apply_random_seed

from seqloader.compat.tags import stored_as
from seqloader.reports import warn

Result = TypeVar("Result")

_GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
GLOBAL_GENERATORS: dict[str, Any] = {
    "python": random,
    "numpy": np.random,
    "torch": torch.default_generator,
}


class SeedStream(IntEnum):
    """What random numbers are for. Each use of a seed gets a stream of its own."""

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


def draw_seed(generator: torch.Generator | None) -> int:
    """One draw of the kind that torch's loader makes, from the global generator by default."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def seed_worker(base_seed: int, worker: int) -> int:
    """Seed the global generators as torch does, and return the seed for `get_worker_info()`."""
    seed = base_seed + worker
    random.seed(seed)
    torch.manual_seed(seed)
    entropy = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))
    return seed


def is_generator(value: Any) -> bool:
    """Whether it is a random generator with a state."""
    return issubclass(type(value), _GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)  # `torch.manual_seed` is slow, and seeds CUDA too
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed if hasattr(generator, "getstate") else seed >> 32)


def seed_datapipe(pipe: Any, seed: int) -> None:
    """Seed the shuffles of a DataPipe, which all its workers and ranks must agree on."""
    apply_random_seed(pipe, torch.Generator().manual_seed(seed))


@contextmanager
def random_state_kept(others: Sequence[Any] = ()) -> Iterator[None]:
    """Put the three global generators, and any others, back as they were when the block began."""
    states = [(each, state_of(each)) for each in (*GLOBAL_GENERATORS.values(), *others)]
    try:
        yield
    finally:
        for generator, state in states:
            restore_state(generator, state)


def state_of(generator: Any) -> Any:
    """A generator's state, as plain data that `==` can compare."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    is_modern = isinstance(generator, np.random.Generator)
    return _listed(
        generator.bit_generator.state if is_modern else generator.get_state(legacy=False)
    )


def restore_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _listed(state: Any) -> Any:
    """A numpy state with lists for its arrays, which numpy also restores far more quickly."""
    if isinstance(state, dict):
        return {name: _listed(part) for name, part in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


class BackgroundThread(threading.Thread):
    """One of our threads. It runs beside the training loop, whose generators it must not touch."""


@stored_as("Seeds")
class Seeds(NamedTuple):
    """The seeds of one epoch on one rank, for a loader that was given `seed=`."""

    seed: int
    epoch: int
    rank: int

    def number(self, stream: SeedStream, *counters: int) -> int:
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
            with random_state_kept():
                self.apply(*step)
                return work(*args)
        return work(*args)

    def for_all_ranks(self) -> "Seeds":
        return self._replace(rank=0)

    def apply(self, stream: SeedStream, *counters: int) -> None:
        """Seed the global generators."""
        # A word each: with one seed, numpy and torch would draw the very same bits.
        words = self._words(stream, counters)
        for generator, word in zip(GLOBAL_GENERATORS.values(), words, strict=True):
            seed_generator(generator, word)

    def _words(self, stream: SeedStream, counters: tuple[int, ...]) -> tuple[int, ...]:
        # A hash, as a SeedSequence is too slow to make for every batch.
        text = " ".join(map(str, (*self, int(stream), *counters)))
        return struct.unpack("<3Q", hashlib.blake2b(text.encode(), digest_size=24).digest())


def may_seed_generators(owner: threading.Thread) -> bool:
    """Whether this thread owns the global generators, so that nobody draws meanwhile."""
    thread = threading.current_thread()
    return thread is owner and not isinstance(thread, BackgroundThread)


def warn_of_unseeded_draws(cause: str) -> None:
    warn(
        f"{cause}, and threads share the global random generators. So seed= fixes only the order "
        "and random_map, not the dataset's other draws. To fix those too, use worker processes."
    )
