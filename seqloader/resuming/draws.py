"""The random draws with which an epoch starts, recorded so that they can be made again."""

import base64
import random
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch.utils import data

from seqloader.reports import warn
from seqloader.resuming.samplers import generators_of, layers_of
from seqloader.samplers.seeded import Purpose
from seqloader.workers.batch_seeds import Seeds, may_borrow_generators
from seqloader.workers.producers import Workspace
from seqloader.workers.seeding import random_state_kept

Result = TypeVar("Result")
Record = dict[str, dict[str, Any]]  # by step, the state before it of each generator that it used

Watched = tuple[str, ...]  # the global generators that may be drawn from

ITER, FIRST_PULL = -1, 0
ALL_GLOBALS = ("torch", "python", "numpy")
_TORCH_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_NEVER_DRAW = (
    data.BatchSampler,
    data.SequentialSampler,
    data.DistributedSampler,
    list,
    range,
    tuple,
    np.ndarray,
)


class Draws:
    """A sampler's steps are its `iter()` and its pulls. A shuffle happens in one of the first two.

    The global generators are borrowed for a step and put back. The sampler's own go on from there.
    """

    def __init__(
        self,
        own: list[torch.Generator],
        watched: Watched,
        seeds: Seeds | None,
        saved: dict[str, Any],
    ) -> None:
        self._replayed: Record = saved.get("draws", {})
        self.record = dict(self._replayed)
        self._own = own
        self._watched = watched if seeds is None else ()
        # Ranks draw alike, since a sampler may shuffle and then shard.
        self._seeds = seeds.for_all_ranks() if seeds is not None and watched else None
        self._workspace = Workspace()
        if self._seeds is not None and not may_borrow_generators(self._workspace):
            warn(
                "This epoch was begun on a background thread, which must not seed the global "
                "generators. If the sampler draws from those, seed= does not fix its order."
            )

    @classmethod
    def of_sampler(cls, sampler: Any, seeds: Seeds | None, saved: dict[str, Any]) -> Self:
        watched: Watched = ()
        for layer in layers_of(sampler):
            if type(layer) in _TORCH_RANDOM:
                watched = watched or ("torch",)
            elif not (
                type(layer) in _NEVER_DRAW or type(layer).__module__.startswith("seqloader.")
            ):
                watched = ALL_GLOBALS
        return cls(generators_of(sampler), watched, seeds, saved)

    def run(self, step: int, work: Callable[[], Result]) -> Result:
        if self._seeds is not None:
            return self._seeds.run(
                self._workspace, (Purpose.SAMPLER, step), lambda: self._run(step, work)
            )
        if str(step) in self._replayed and may_borrow_generators(self._workspace):
            with random_state_kept():
                return self._run(step, work)
        return self._run(step, work)

    def watching(self, items: Iterator[Any], first: int = 0) -> Iterator[Any]:
        """The items, each pulled as a step."""
        return _Watched(self, items, first)

    def _run(self, step: int, work: Callable[[], Result]) -> Result:
        if step > FIRST_PULL or not (self._own or self._watched):
            return work()
        restore(self._replayed.get(str(step), {}), self._own)
        before = _states(self._own, self._watched)
        try:
            return work()
        finally:
            after = _states(self._own, self._watched)
            if used := {name: _encode(s) for name, s in before.items() if s != after[name]}:
                self.record[str(step)] = used


class _Watched:
    def __init__(self, draws: Draws, items: Iterator[Any], step: int) -> None:
        self._draws = draws
        self._items = items
        self._step = step - 1

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._step += 1
        if self._step > FIRST_PULL and self._draws._seeds is None:
            return next(self._items)
        return self._draws.run(self._step, self._items.__next__)


def capture(own: list[torch.Generator]) -> dict[str, Any]:
    return {name: _encode(state) for name, state in _states(own, ()).items()}


def restore(states: dict[str, Any], own: list[torch.Generator]) -> None:
    generators = _torch_generators(own, with_globals=True)
    for name, state in states.items():
        words, *rest = state
        raw = np.frombuffer(bytearray(base64.b64decode(words)), np.uint8)
        if name == "python":
            random.setstate((rest[0], tuple(raw.view("<u4").tolist()), rest[1]))
        elif name == "numpy":
            np.random.set_state(("MT19937", raw.view("<u4"), rest[0], rest[1], rest[2]))
        elif name in generators:
            generators[name].set_state(torch.from_numpy(raw))


def _torch_generators(own: list[torch.Generator], with_globals: bool) -> dict[str, torch.Generator]:
    named = {f"generator {number}": generator for number, generator in enumerate(own)}
    return named | ({"torch": torch.default_generator} if with_globals else {})


def _states(own: list[torch.Generator], watched: Watched) -> dict[str, tuple[Any, ...]]:
    """Each as its words, and whatever else it has."""
    generators = _torch_generators(own, "torch" in watched)
    states: dict[str, tuple[Any, ...]] = {
        name: (generator.get_state().numpy().tobytes(),) for name, generator in generators.items()
    }
    if watched == ALL_GLOBALS:
        version, words, gaussian = random.getstate()
        states["python"] = words, version, gaussian
        numpy: Any = np.random.get_state(legacy=False)
        if numpy["bit_generator"] == "MT19937":
            key, position = numpy["state"]["key"].astype("<u4"), numpy["state"]["pos"]
            states["numpy"] = key.tobytes(), position, numpy["has_gauss"], numpy["gauss"]
    return states


def _encode(state: tuple[Any, ...]) -> list[Any]:
    words, *rest = state
    raw = words if isinstance(words, bytes) else np.array(words, "<u4").tobytes()
    return [base64.b64encode(raw).decode(), *rest]
