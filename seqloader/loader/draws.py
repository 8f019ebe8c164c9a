"""The random draws with which a sampler or a stream begins an epoch.

With a seed they are made under seeded generators. Without one they are torch's, and a state keeps
the generators as they were before, so that a resumed epoch can draw the same order again.
"""

import base64
import copy
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import count, repeat
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from seqloader.base.generators import (
    GLOBAL_GENERATORS,
    may_seed_generators,
    random_state_kept,
    restore_state,
    state_of,
)
from seqloader.base.messages import is_ours
from seqloader.base.seeding import Seeds, SeedStream
from seqloader.samplers.layers import Sampling
from seqloader.samplers.shuffling import BlockRandomSampler

Result = TypeVar("Result")
Record = dict[str, dict[str, Any]]  # by step, the state before it of each generator that it used

Watched = tuple[str, ...]  # the global generators that may be drawn from

ITER, FIRST_PULL = -1, 0
ALL_GLOBALS = tuple(GLOBAL_GENERATORS)
_DRAW_FROM_TORCH = (RandomSampler, BlockRandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_NEVER_DRAW = (BatchSampler, SequentialSampler, DistributedSampler, list, range, tuple, np.ndarray)


class Draws:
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
        # Ranks draw alike, since a sampler may shuffle and then take its share.
        self._seeds = seeds.for_all_ranks() if seeds is not None and watched else None
        self._owner = threading.current_thread()
        if self._seeds is not None and not may_seed_generators(self._owner):
            raise RuntimeError(
                "This epoch was begun on the thread of a DevicePrefetch, which must not seed the "
                "global generators, so seed= cannot fix the sampler's order. Put the "
                "DevicePrefetch directly around the loader, and a BatchLimit outside it."
            )

    @classmethod
    def of(cls, sampling: Sampling, seeds: Seeds | None, saved: dict[str, Any]) -> "Draws":
        """One that watches each generator from which a sampler may draw."""
        watched: Watched = ()
        for kind in map(type, sampling.samplers):
            if kind in _DRAW_FROM_TORCH:
                watched = watched or ("torch",)
            elif not (kind in _NEVER_DRAW or is_ours(kind)):
                watched = ALL_GLOBALS
        return cls(sampling.generators(), watched, seeds, saved)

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


def has_own_generator(encoded: Iterable[dict[str, Any]]) -> bool:
    """Whether any of these encoded states is of a sampler's own generator."""
    return any("generator 0" in each for each in encoded)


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
