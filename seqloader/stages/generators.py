"""Seeding the random generators that a dataset or a collate function owns.

Under `seed=` a batch must be the same whichever worker makes it, so the global generators are not
enough: one that a transform holds would go on from wherever that worker's last batch left it. Each
is found by a search of the dataset, and seeded by its place among the others.
"""

import random
import threading
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from seqloader.base.generators import (
    is_generator,
    is_generator_class,
    may_seed_generators,
    restore_state,
    seed_generator,
    state_of,
)
from seqloader.base.seeding import Seeds, SeedStream
from seqloader.base.stdlib import attributes_of
from seqloader.reading.reachable import instances_in, reachable
from seqloader.samplers.layers import is_stateful

_GLOBALS = (random.random.__self__, np.random.random.__self__, torch.default_generator)  # type: ignore[attr-defined]
_AUGMENTERS = ("albumentations.", "monai.")

# By id, each generator and the state in which it was first seen.
FirstStates = dict[int, tuple[Any, Any]]


class BatchGenerators:
    """Generators that are seeded for each batch, and put back after it.

    Those that are in the same state get the same seed, as an image's transform and its mask's must.
    """

    def __init__(self, generators: Iterable[Any]) -> None:
        self.generators = list(generators)
        groups: dict[int, int] = {}
        self._groups = [groups.setdefault(_checksum(each), len(groups)) for each in self.generators]

    def run(
        self,
        seeds: Seeds,
        owner: threading.Thread | None,
        step: tuple[Any, ...],
        work: Callable[..., Any],
        *args: Any,
    ) -> Any:
        """`seeds.run`, with these generators seeded too."""
        if not self.generators or not (owner is None or may_seed_generators(owner)):
            return seeds.run(owner, step, work, *args)
        states = list(map(state_of, self.generators))
        try:
            for generator, group in zip(self.generators, self._groups, strict=True):
                seed_generator(generator, seeds.number(SeedStream.OWNED, group, *step))
            return seeds.run(owner, step, work, *args)
        finally:
            for generator, state in zip(self.generators, states, strict=True):
                restore_state(generator, state)


def generators_in(**holders: object) -> list[Any]:
    """The generators that something holds, other than the global ones."""
    found = _own_generators(instances_in(holders.values(), is_generator_class))
    if len(found) < 2:
        return found
    # Each is seeded by its place, and users rely on the places of those that `reachable` gives.
    first = _own_generators(value for _, value in reachable(**holders))
    return list({id(each): each for each in first + found}.values())


def generators_of_stream(stream: object, collate_fn: object) -> tuple[list[Any], list[Any]]:
    """Those to seed for each batch, as they only augment, and those to seed for each epoch.

    The stream may draw its order from the latter, and workers and ranks have to agree on that.
    """
    if not (everything := generators_in(dataset=stream, collate_fn=collate_fn)):
        return [], []
    augmenters = instances_in([stream], lambda cls: str(cls.__module__).startswith(_AUGMENTERS))
    augmenting = {id(value) for each in augmenters for value in attributes_of(each).values()}
    ordering = {
        id(each): each for each in generators_in(dataset=stream) if id(each) not in augmenting
    }
    by_batch = [each for each in everything if id(each) not in ordering]
    with_epochs = instances_in([stream], lambda cls: hasattr(cls, "set_epoch"))
    return by_batch, [] if is_stateful(stream) or with_epochs else list(ordering.values())


def seed_for_epoch(generators: list[Any], seeds: Seeds, first_states: FirstStates) -> None:
    """Give each generator a state that depends only on its first one and the epoch.

    So copies that were alike stay alike. In epoch 0 it is that first state.
    """
    for generator in generators:
        _, first = first_states.setdefault(id(generator), (generator, state_of(generator)))
        restore_state(generator, first)
        if seeds.epoch:
            seed = seeds.for_all_ranks().number(SeedStream.OWNED, _checksum(generator))
            seed_generator(generator, seed)


def _own_generators(values: Iterable[Any]) -> list[Any]:
    return [each for each in values if is_generator(each) and not any(each is g for g in _GLOBALS)]


def _checksum(generator: Any) -> int:
    return zlib.crc32(repr(state_of(generator)).encode())
