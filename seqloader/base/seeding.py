"""The seeds that are derived from a user's `seed=`.

One seed has to serve the order, each batch's augmentations, each worker and more, without any two
of them drawing the same numbers. So each use has a `SeedStream`, and a derived seed is a hash of
the seed, the stream and counters such as the epoch. It depends on nothing that was drawn before,
which is what lets any worker make any batch, and an epoch resume in the middle.
"""

import base64
import copy
import hashlib
import random
import struct
import threading
from collections.abc import Callable, Iterator
from enum import IntEnum
from itertools import count, repeat
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from seqloader.base.generators import (
    GLOBAL_GENERATORS,
    may_seed_generators,
    random_state_kept,
    restore_state,
    save_globals,
    state_of,
)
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


Record = dict[str, dict[str, Any]]  # by step, the state before it of each generator that it used

Watched = tuple[str, ...]  # the global generators that may be drawn from

ITER, FIRST_PULL = -1, 0
ALL_GLOBALS = tuple(GLOBAL_GENERATORS)


class RngSnapshot:
    """The states of the generators from which a sampler or a stream drew as an epoch began.

    Its steps are `iter()` and then each pull, and a shuffle happens in one of the first two. To
    replay a step, the global generators are set and then put back. A sampler's own carry on.
    """

    def __init__(
        self,
        own: list[torch.Generator],
        watched: Watched,
        seeds: Seeds | None,
        saved: dict[str, Any],
    ) -> None:
        self._replayed: Record = saved.get("draws", {})
        self._recorded: dict[int, dict[str, Any]] = {}
        self._own = own
        self._watched = watched if seeds is None else ()
        # Ranks draw alike, since a sampler may shuffle and then shard.
        self._seeds = seeds.for_all_ranks() if seeds is not None and watched else None
        self._owner = threading.current_thread()
        if self._seeds is not None and not may_seed_generators(self._owner):
            raise RuntimeError(
                "This epoch was begun on the thread of a DevicePrefetch, which must not seed the "
                "global generators, so seed= cannot fix the sampler's order. Put the "
                "DevicePrefetch directly around the loader, and a BatchLimit outside it."
            )

    def run(self, step: int, work: Callable[[], Result]) -> Result:
        """Do one step: seeded, replayed from saved states, or recording the states before it."""
        if self._seeds is not None:
            return self._seeds.run(
                self._owner, (SeedStream.SAMPLER, step), lambda: self._run(step, work)
            )
        if str(step) in self._replayed and may_seed_generators(self._owner):
            with random_state_kept():
                return self._run(step, work)
        return self._run(step, work)

    @property
    def record(self) -> Record:
        recorded = {str(step): _encode_all(states) for step, states in self._recorded.items()}
        return copy.deepcopy(self._replayed) | recorded if self._replayed else recorded

    def watching(self, items: Iterator[Any], first: int = 0) -> Iterator[Any]:
        """The items, each pulled as a step. It goes on after an error, as they do."""
        if self._seeds is None and first > FIRST_PULL:
            return items
        return map(self._pull, count(first), repeat(items))

    def _pull(self, step: int, items: Iterator[Any]) -> Any:
        if step > FIRST_PULL and self._seeds is None:
            return next(items)
        return self.run(step, items.__next__)

    def _run(self, step: int, work: Callable[[], Result]) -> Result:
        if step > FIRST_PULL or not (self._own or self._watched):
            return work()
        if str(step) in self._replayed:
            restore_encoded(self._replayed[str(step)], self._own)
        before = _states(self._own, self._watched)
        try:
            return work()
        finally:
            after = _states(self._own, self._watched)
            if used := {name: state for name, state in before.items() if state != after[name]}:
                self._recorded[step] = used


def encode_states(own: list[torch.Generator]) -> dict[str, Any]:
    """The states of a sampler's own generators, as plain data."""
    return _encode_all(_states(own, ()))


def restore_encoded(encoded: dict[str, Any], own: list[torch.Generator]) -> None:
    for name, generator in _generators(own, ALL_GLOBALS).items():
        if name in encoded:
            restore_state(generator, _decode(name, *encoded[name]))


def _generators(own: list[torch.Generator], watched: Watched) -> dict[str, Any]:
    named = {f"generator {number}": generator for number, generator in enumerate(own)}
    return named | {name: GLOBAL_GENERATORS[name] for name in watched}


def _states(own: list[torch.Generator], watched: Watched) -> dict[str, Any]:
    return {name: state_of(generator) for name, generator in _generators(own, watched).items()}


def _encode_all(states: dict[str, Any]) -> dict[str, Any]:
    return {name: _encode(name, state) for name, state in states.items()}


def _encode(name: str, state: Any) -> list[Any]:
    """The bulk of a state as text, and then the rest of it."""
    if name == "python":
        version, words, gaussian = state
        return [_as_text(words), version, gaussian]
    if name == "numpy":
        inner = dict(state["state"])
        return [
            _as_text(inner.pop("key")) if state["bit_generator"] == "MT19937" else "",
            {**state, "state": inner},
        ]
    return [base64.b64encode(state).decode()]


def _decode(name: str, text: str, *rest: Any) -> Any:
    raw = base64.b64decode(text)
    words = np.frombuffer(raw, "<u4").tolist()
    if name == "python":
        return rest[0], tuple(words), rest[1]
    if name == "numpy":
        return {**rest[0], "state": rest[0]["state"] | ({"key": words} if words else {})}
    return raw


def _as_text(words: Any) -> str:
    return base64.b64encode(np.array(words, "<u4").tobytes()).decode()
