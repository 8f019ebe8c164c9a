"""Replacing or dropping the samples that fail to read, for a loader's or a cache's `max_errors`.

Whoever makes a batch replaces its bad samples, and sends a note of each along with it. The training
process counts those against the limit. A note names the sample's file, if that can be found without
a fetch. All the samples of a shard that cannot be read count as one.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from itertools import chain, count, cycle, islice
from typing import Any, NamedTuple

from seqloader.base.messages import add_note
from seqloader.base.stored import stored_as
from seqloader.orders.lanes import LANES
from seqloader.reading.bad_shards import blamed_shard
from seqloader.stages.base import SamplerGather
from seqloader.stages.provenance import file_of
from seqloader.workers.failures import Failure

_logger = logging.getLogger("seqloader")
_MAX_SUMMARY = 300  # characters
_TRIES_TO_LEAVE_A_SHARD = 64
_TRIES_WITHIN_THE_RANK = 32  # of those, before other ranks' samples stand in
_OUT_OF_STEP = (
    "All of this batch is bad. Dropping it would leave this rank a step short, and the others "
    "might wait for it for ever. If the ranks communicate only after the last batch, say so with "
    'ShardSampler(dataset, shuffle=False, tail="exact"). Otherwise leave out drop_errors.'
)


class DatasetIndex(int):
    """A stand-in's key that is an index of the dataset, and no position in this rank's order."""


class Replacement(NamedTuple):
    """A sample that failed to read, and the one that took its place."""

    key: Any
    substitute: Any  # None if it was dropped
    failure: Failure
    cause: str  # the error's type and message
    file: str | None
    shard: str | None = None  # if the whole of that is to blame


class Dropped(Enum):
    """What stands for a batch whose every sample was dropped, until the loader skips it."""

    BATCH = "batch"


class WithNotes(NamedTuple):
    """A batch, with what the training process has to know of how it was made."""

    batch: Any
    replacements: Sequence[Replacement] = ()
    refusal: str | None = None  # why a table did not make it, if a worker has still to say so


@stored_as("BadSample")
class BadSample(NamedTuple):
    """A sample that failed to read, and was replaced or dropped."""

    index: Any
    error: Exception


class Unreadable(NamedTuple):
    """What stands for a sample whose read has raised an error."""

    error: Exception


class Replacer(NamedTuple):
    """Puts other samples in the place of those that could not be read."""

    dataset: object  # which the keys are of
    read: Callable[[Any], Any]  # gives a key's sample, or an `Unreadable`
    candidates: Callable[[Any], Iterable[Any]]  # the keys that may stand in for one, in turn
    max_errors: int

    def replace(self, keys: list[Any], samples: list[Any]) -> list[Replacement]:
        """Change both lists wherever the sample is `Unreadable`, and say what has changed."""
        replacements = []
        for place, (key, sample) in enumerate(zip(keys, samples, strict=True)):
            if isinstance(sample, Unreadable):
                error = sample.error
                keys[place], samples[place] = self._stand_in(key, error)
                replacements.append(note_of(self.dataset, key, error, keys[place]))
        return replacements

    def _stand_in(self, key: object, error: Exception) -> tuple[Any, Any]:
        # If this many fail as well, the limit is passed anyway.
        tries = self.max_errors + 1 + _TRIES_TO_LEAVE_A_SHARD * bool(blamed_shard(error))
        for other in islice(self.candidates(key), tries):
            if not isinstance(sample := self.read(other), Unreadable):
                return other, sample
        add_note(error, f"No sample could stand in for it within max_errors={self.max_errors}.")
        raise error


def stand_ins(
    sequence: Any,
    keys: list[Any],
    samples: list[Any],
    spares: Iterator[Any],
    population: int,
    are_positions: bool,
) -> Callable[[Any], Iterable[Any]]:
    """A batch stage's `Replacer.candidates`.

    They come from the same batch if any of it is good: the sampler chose those, so they are never
    another rank's or another split's. Otherwise they come from `spares`, and from the `population`
    of all ranks only if this one seems to have nothing but a bad shard.
    """
    good = [key for key, its in zip(keys, samples, strict=True) if type(its) is not Unreadable]
    candidates = cycle(good or spares)
    if good or not blamed_shard(samples[0].error):
        return lambda key: candidates

    def beyond_the_shard(key: Any) -> Iterable[Any]:
        ours: Iterable[Any] = candidates
        if are_positions:  # the next few are in a shuffle's other lanes
            length = len(sequence)
            near = ((key + step) % length for step in range(1, 1 + LANES))
            ours = chain(near, _far_from(key, length))
        if not population:
            return ours
        [index] = indices_of(sequence, [key])
        as_key = DatasetIndex if type(sequence) is SamplerGather else int
        others = map(as_key, _far_from(index, population))
        return chain(islice(ours, _TRIES_WITHIN_THE_RANK), others)

    return beyond_the_shard


def _far_from(start: int, length: int) -> Iterator[int]:
    """Golden steps, which reach every part of a range soon. Neighbours stay neighbours."""
    return ((start + int(length * step * (5**0.5 - 1) / 2)) % length for step in count(1))


def drop_unreadable(sequence: object, keys: list[Any], samples: list[Any]) -> list[Replacement]:
    """Take what is `Unreadable` out of both lists, and say what that was."""
    bad = [place for place, sample in enumerate(samples) if type(sample) is Unreadable]
    notes = [note_of(sequence, keys[place], samples[place].error, None) for place in bad]
    for place in reversed(bad):
        del keys[place], samples[place]
    return notes


def indices_of(sequence: Any, keys: Any) -> Any:
    """The dataset's indices for a batch stage's keys, as a user knows samples by those."""
    if type(sequence) is not SamplerGather:
        return keys
    if type(keys) is range or DatasetIndex not in map(type, keys):
        return sequence.indices_at(keys)
    return [int(key if type(key) is DatasetIndex else sequence.indexes[key]) for key in keys]


def by_index(sequence: object, note: Replacement) -> Replacement:
    """A note with the dataset's indices in place of its keys."""
    key, substitute = (None if k is None else indices_of(sequence, [k])[0] for k in note[:2])
    return note._replace(key=key, substitute=substitute)


def note_of(dataset: object, key: object, error: Exception, substitute: object) -> Replacement:
    """What the training process is told of a bad sample."""
    shard = blamed_shard(error)
    file = shard or note_file(error, dataset, key)
    failure = Failure.capture(error, "in the dataset")
    return Replacement(key, substitute, failure, _cause(error), file, shard)


def _cause(error: Exception) -> str:
    text = type(error).__name__
    with suppress(Exception):  # its `__str__` may be at fault too
        text = f"{text}: {error}".removesuffix(": ")
    return text


def _summary(cause: str) -> str:
    text = " ".join(cause.split())
    return text if len(text) <= _MAX_SUMMARY else f"{text[:_MAX_SUMMARY]}..."


class ErrorBudget:
    """Counts an epoch's bad samples against `max_errors`.

    It counts them as their batches are delivered, so that every run counts alike.
    """

    def __init__(self, max_errors: int, keeps_step: bool) -> None:
        self.max_errors = max_errors
        self._keeps_step = keeps_step  # whether other ranks count on each of this one's batches
        self.errors: list[BadSample] = []
        self._shards: set[str | None] = set()

    def record(self, item: Any) -> Any:
        """The batch, once its bad samples are listed. The first beyond the limit is raised."""
        if not isinstance(item, WithNotes):
            return item
        for index, substitute, failure, cause, file, shard in item.replacements:
            if shard and shard in self._shards:
                continue
            named = f" ({file})" if file else ""
            if len(self.errors) >= self.max_errors:
                excess = (
                    f"This is one bad sample{named} more than max_errors={self.max_errors} allows."
                )
                failure._replace(message=f"{failure.message}\n{excess}").reraise()
            self.errors.append(BadSample(index, failure.rebuild()))
            self._shards.add(shard)
            _logger.warning(
                "%s %s", _what_was_done(index, substitute, named, shard), _summary(cause)
            )
        if item.batch is Dropped.BATCH and self._keeps_step:
            failure = item.replacements[0].failure
            failure._replace(message=f"{failure.message}\n{_OUT_OF_STEP}").reraise()
        return item.batch


def _what_was_done(index: object, substitute: object, named: str, shard: str | None) -> str:
    if substitute is None and shard:
        return f"All samples that cannot be read from {shard} are dropped."
    if substitute is None:
        return f"The bad sample at index {index}{named} is dropped."
    if shard:
        return f"Other samples stand in for all that cannot be read from {shard}."
    return f"Sample {substitute} stands in for the bad one at index {index}{named}."


@stored_as("without_replacements")
def without_replacements(item: Any) -> Any:
    """The batch alone, for a look at an epoch whose bad samples have been counted already."""
    batch = item.batch if isinstance(item, WithNotes) else item
    return None if batch is Dropped.BATCH else batch


def note_file(error: Exception, dataset: Any, index: Any) -> str | None:
    """Add to a sample's error where that sample is from, which an index may not tell. Return it."""
    if file := file_of(dataset, index):
        add_note(error, f"The sample is from {file}.")
    return file
