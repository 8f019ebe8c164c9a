"""Seeding the random generators that a dataset or a collate function owns."""

import random
import threading
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from seqloader.compat.library_internals import attributes_of
from seqloader.seeding import (
    Seeds,
    SeedStream,
    is_generator,
    may_seed_generators,
    restore_state,
    seed_generator,
    state_of,
)
from seqloader.sources.reachable import reachable

_GLOBALS = (random.random.__self__, np.random.random.__self__, torch.default_generator)  # type: ignore[attr-defined]
_AUGMENTERS = ("albumentations.", "monai.")

# By id, each generator and a checksum of the state in which it was first seen.
FirstStates = dict[int, tuple[Any, int]]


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


def generators_in(**holders: Any) -> list[Any]:
    """The generators that something holds, other than the global ones."""
    return _own_generators(value for _, value in reachable(**holders))


def generators_of_stream(stream: Any, collate_fn: Any) -> tuple[list[Any], list[Any]]:
    """Those that only augment, and those from which the stream may draw its order.

    Workers and ranks may have to agree on the latter, which a seed for each batch would undo.
    """
    parts = [value for _, value in reachable(dataset=stream)]
    augmenters = (each for each in parts if str(type(each).__module__).startswith(_AUGMENTERS))
    theirs = {id(value) for each in augmenters for value in attributes_of(each).values()}
    ordering = [each for each in _own_generators(parts) if id(each) not in theirs]
    everything = generators_in(dataset=stream, collate_fn=collate_fn)
    return [each for each in everything if not any(each is o for o in ordering)], ordering


def seed_for_epoch(generators: list[Any], seeds: Seeds, first_states: FirstStates) -> None:
    """Give each generator a state that depends only on its first one and the epoch.

    So copies that were alike stay alike. In epoch 0 a new generator is left as it is.
    """
    for generator in generators:
        is_new = id(generator) not in first_states
        _, checksum = first_states.setdefault(id(generator), (generator, _checksum(generator)))
        if seeds.epoch or not is_new:
            seed_generator(generator, seeds.for_all_ranks().number(SeedStream.OWNED, checksum))


def _own_generators(values: Iterable[Any]) -> list[Any]:
    return [each for each in values if is_generator(each) and not any(each is g for g in _GLOBALS)]


def _checksum(generator: Any) -> int:
    return zlib.crc32(repr(state_of(generator)).encode())
