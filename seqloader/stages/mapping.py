"""The stages that call a function on each item."""

import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any, Self

from seqloader.compat.tags import stored_as
from seqloader.reports import add_note, name_stage
from seqloader.samplers.computed import Indices
from seqloader.samplers.seeded import generator_for
from seqloader.seeding import SeedStream
from seqloader.sources.composites import Composite, Mapped
from seqloader.sources.seqtools_views import MapView
from seqloader.stages.base import Origin, Stage, each, iterate, origin
from seqloader.stages.iterators import pull_each, stray_stop
from seqloader.stages.tree import walk


@stored_as("Map")
class Map(Stage, MapView):
    """Item i is `function` of item i of each sequence.

    sequence:  a    b    c
    items:     f(a) f(b) f(c)
    """

    def __init__(
        self, function: Callable[..., Any], sequences: Sequence[Any], label: str, made_at: str = ""
    ) -> None:
        MapView.__init__(self, function, sequences)
        self.label = label
        self._made_at = made_at

    def __len__(self) -> int:
        return len(self.sequences[0])

    @property
    def sources(self) -> Sequence[Any]:
        return list(self.sequences)

    def with_sources(self, sources: Sequence[Any]) -> Self:
        clone = copy.copy(self)
        clone.sequences = tuple(sources)
        return clone

    def parameters(self) -> Sequence[Any]:
        return self.f, self.label

    def parts(self) -> Composite:
        return Mapped(self.apply, [range(len(self)), *self.sequences])

    def item(self, position: int) -> Any:
        return self.apply(position, *[sequence[position] for sequence in self.sequences])

    def iterate(self, positions: Indices | None) -> Iterator[Any]:
        # Counting, rather than asking for the length, also suits a loader's endless sampler.
        places = count() if positions is None else each(positions, self)
        iterators = [iterate(sequence, positions) for sequence in self.sequences]
        return _Mapping(self, places, iterators)

    def origin(self, position: int) -> Origin:
        return origin(self.sequences[0], position)

    def apply(self, position: int, *items: Any) -> Any:
        try:
            return self._call(position, items)
        except StopIteration as error:
            raise stray_stop(f"Computing {self._blame(position)}") from error
        except Exception as error:
            add_note(error, f"Raised while computing {self._blame(position)}")
            raise

    def _call(self, position: int, items: tuple[Any, ...]) -> Any:
        return self.f(*items)

    def _blame(self, position: int) -> str:
        return f"item {position} of {name_stage(self.label, self._made_at)}"


@stored_as("StarMap")
class StarMap(Map):
    def _call(self, position: int, items: tuple[Any, ...]) -> Any:
        return self.f(*items[0])


@stored_as("RandomMap")
class RandomMap(Map):
    def __init__(
        self, function: Callable[..., Any], sequence: Any, seed: int, label: str, made_at: str
    ) -> None:
        super().__init__(function, [sequence], label, made_at)
        self._seed = seed
        self._epoch = 0
        # Or a crop and a flip with the default seed would draw the same numbers.
        self._rank = sum(isinstance(part, RandomMap) for part in walk(sequence))

    def parameters(self) -> Sequence[Any]:
        return *super().parameters(), self._seed, self._epoch, self._rank

    def for_epoch(self, epoch: int) -> Self:
        clone = copy.copy(self)
        clone._epoch = epoch
        return clone

    def _call(self, position: int, items: tuple[Any, ...]) -> Any:
        sample = list(self.origin(position))
        while sample and not sample[-1]:  # a sample's first occurrence in a gather is the sample
            sample.pop()
        random = generator_for(SeedStream.SAMPLE, self._seed, self._epoch, self._rank, *sample)
        return self.f(items[0], random)


class _Mapping:
    def __init__(self, stage: Map, places: Iterator[int], iterators: list[Iterator[Any]]) -> None:
        self._apply = stage.apply
        self._places = places
        self._iterators = iterators

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._apply(next(self._places), *pull_each(self._iterators))
