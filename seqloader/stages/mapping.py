"""The stages that call a function on each item.

`Map` is the plain one. `RandomMap` and `SeededMap` give each sample random numbers that depend only
on the seed, the epoch and which sample it is, and so not on the order or the number of workers.
"""

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, repeat
from typing import Any, NamedTuple, NoReturn, Self

from seqloader.base.generators import BackgroundThread, random_state_kept
from seqloader.base.messages import add_note, name_stage, warn
from seqloader.base.seeding import Seeds, SeedStream
from seqloader.base.seqtools_views import MapView
from seqloader.base.stored import Fields, derived, fields, stored_as
from seqloader.batches.convert import BUILTIN_CONVERTERS, into_tensors, registered_into_tensors
from seqloader.orders.order import Indices
from seqloader.orders.seeded import generator_for
from seqloader.reading.composites import Composite, Mapped, walk
from seqloader.stages.base import Origin, OverSeveral, each, iterate, origin
from seqloader.stages.iterators import Applying, pull_each, stray_stop
from seqloader.stages.replacement import note_file
from seqloader.workers.jobs import INTERRUPTED


@stored_as("Map")
class Map(OverSeveral, MapView):
    """Item i is `function` of item i of each sequence.

    sequence:  a    b    c
    items:     f(a) f(b) f(c)

    It is seqtools' `smap`, but calls the function itself, since seqtools would wrap the user's
    exception in one of its own. And it notes only the line that made it: seqtools' constructor
    takes milliseconds to record the whole stack, and a loader makes maps for every epoch.
    """

    _stored = fields("label", function="f", made_at="_made_at")
    _derived = derived("stack")

    def __init__(
        self, function: Callable[..., Any], sequences: Sequence[Any], label: str, made_at: str = ""
    ) -> None:
        self.f = function
        self.sequences = tuple(sequences)
        self.label = label
        self._made_at = made_at
        self.stack = ""  # seqtools' record of where a map was made

    def _from_fields(self, fields: Fields) -> None:
        super()._from_fields(fields)
        self.stack = ""

    __len__ = MapView.__len__

    def with_function(self, function: Callable[..., Any]) -> "Map":
        """A plain map of that function, with this one's sources and its name in errors."""
        return Map(function, self.sequences, self.label, self._made_at)

    def parameters(self) -> Sequence[Any]:
        return self.f, self.label

    def structure(self) -> Composite:
        function = self.f if type(self) is Map else None
        function = partial(_starred, self.f) if type(self) is StarMap else function
        return Mapped(self.sequences, self.with_sources, partial(map, self.apply), function)

    def item(self, position: int) -> Any:
        return self.apply(position, *[sequence[position] for sequence in self.sequences])

    def iterate(self, positions: Indices | None) -> Iterator[Any]:
        # Counting, rather than asking for the length, also suits a loader's endless sampler.
        places = count() if positions is None else each(positions, self)
        iterators = [iterate(sequence, positions) for sequence in self.sequences]
        if type(self) is Map and len(iterators) == 1:
            return _MapIterator(self, places, iterators[0])
        pulled = zip(places, map(pull_each, repeat(iterators)), strict=False)
        return Applying(lambda pair: self.apply(pair[0], *pair[1]), pulled)

    def origin(self, position: int) -> Origin:
        return origin(self.sequences[0], position)

    def apply(self, position: int, *items: Any) -> Any:
        try:
            return self._call(position, items)
        except Exception as error:
            self.raise_for(position, error)

    def raise_for(self, position: int, error: Exception) -> NoReturn:
        """Raise the function's error, with the item and the stage that it came from."""
        where = f"item {position} of {name_stage(self.label, self._made_at)}"
        if isinstance(error, StopIteration):
            raise stray_stop(f"Computing {where}") from error
        add_note(error, f"Raised while computing {where}")
        note_file(error, self, position)
        try:
            raise error
        finally:
            del error  # its traceback holds this frame

    def _call(self, position: int, items: tuple[Any, ...]) -> Any:
        return self.f(*items)


@stored_as("StarMap")
class StarMap(Map):
    """Item i is `function(*item)`."""

    def _call(self, position: int, items: tuple[Any, ...]) -> Any:
        return self.f(*items[0])


def _starred(function: Callable[..., Any], item: Any) -> Any:
    return function(*item)


@stored_as("RandomMap")
class RandomMap(Map):
    """Item i is `function(item, generator)`, with a generator of that sample's and epoch's own."""

    _stored = fields(seed="_seed", epoch="_epoch", rank="_rank")

    def __init__(
        self, function: Callable[..., Any], sequence: Any, seed: int, label: str, made_at: str
    ) -> None:
        super().__init__(function, [sequence], label, made_at)
        self._seed = seed
        self._epoch = 0
        # Its place among the chain's random maps, so that two with one seed draw differently.
        self._rank = sum(isinstance(part, RandomMap) for part in walk(sequence))

    def parameters(self) -> Sequence[Any]:
        return *super().parameters(), self._seed, self._epoch, self._rank

    def for_epoch(self, epoch: int) -> Self:
        clone = copy.copy(self)
        clone._epoch = epoch
        return clone

    def _call(self, position: int, items: tuple[Any, ...]) -> Any:
        counters = self._epoch, self._rank, *self._sample_at(position)
        return self.f(items[0], generator_for(SeedStream.SAMPLE, self._seed, *counters))

    def _sample_at(self, position: int) -> list[int]:
        sample = list(self.origin(position))
        while sample and not sample[-1]:  # a sample's first occurrence in a gather is the sample
            sample.pop()
        return sample


@stored_as("SeededMap")
class SeededMap(RandomMap):
    """Item i is `function(item)`, under global generators that are seeded for that sample."""

    def _call(self, position: int, items: tuple[Any, ...]) -> Any:
        _check_thread()
        with random_state_kept():
            seeds = Seeds(self._seed, self._epoch, rank=0)
            seeds.apply(SeedStream.SEEDED_MAP, self._rank, *self._sample_at(position))
            return self.f(items[0])


def _check_thread() -> None:
    # In a forked worker, the thread that forked it is the main one, whatever its class.
    if (thread := threading.current_thread()) is threading.main_thread():
        return
    cause = "Threads share the global random generators, so seeded_map"
    cure = "Use worker processes, or random_map, which gives each sample its own generator."
    if isinstance(thread, BackgroundThread):
        raise RuntimeError(
            f"{cause} cannot run on a worker thread, or on the thread of a DevicePrefetch. {cure}"
        )
    warn(f"{cause} is reproducible off the main thread only if no other draws meanwhile. {cure}")


@stored_as("Unpack")
class Unpack(Map):
    """Each batch without what came with it: its bad samples, or a stream's checkpoint."""

    def iterate(self, positions: Indices | None) -> Iterator[Any]:
        return self.with_function(self.f).iterate(positions)


@stored_as("LoaderTensors")
class LoaderTensors(Map):
    """Each batch, with the types that users have registered with `into_tensors` converted.

    Tensors need nothing here, as they are rebuilt while a worker's reply is unpickled. That reaches
    those inside users' objects, leaves a custom collate's numpy alone, and spares a walk over
    every batch.
    """

    def __init__(self, batches: Any) -> None:
        super().__init__(registered_into_tensors, [batches], "tensors")

    def iterate(self, positions: Indices | None) -> Iterator[Any]:
        batches = iterate(self.sequences[0], positions)
        if into_tensors.registry == BUILTIN_CONVERTERS:
            return batches
        return _MapIterator(self, count(), batches)


class _MapIterator(Iterator[Any]):
    """Iterates a plain map of one sequence, with the fewest calls for each item.

    A loader's batches pass through it, so it hands on the prefetch's count of `taken` items.
    """

    def __init__(self, stage: Map, places: Iterator[int], items: Iterator[Any]) -> None:
        self._stage = stage
        self._places = places
        self._items: Any = items

    @property
    def taken(self) -> int:
        return self._items.taken  # type: ignore[no-any-return]

    def __next__(self) -> Any:
        try:
            position, item = next(self._places), next(self._items)
            try:
                return self._stage.f(item)
            except Exception as error:
                self._stage.raise_for(position, error)
        except Exception:
            raise
        except BaseException:
            self._places = INTERRUPTED
            raise


class WithCheckpoint(NamedTuple):
    """A batch of a stream that has state methods, with the state after it."""

    batch: Any
    worker: int
    checkpoint: Any  # or how many batches ago the last one was taken
