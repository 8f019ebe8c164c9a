"""Replacing the samples of a batch that fail to read, for `max_errors`."""

from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from itertools import chain, cycle, islice
from numbers import Integral
from typing import Any, NamedTuple

from seqloader.reports import add_note
from seqloader.samplers.orders import Order
from seqloader.sources.take import NO_SAMPLE, Cursor
from seqloader.workers.failures import Failure


class Replacement(NamedTuple):
    key: Any
    stand_in: Any
    failure: Failure


class Mended(NamedTuple):
    """A batch in which some samples stand in for others."""

    batch: Any
    replacements: list[Replacement]


class Mender(NamedTuple):
    read: Callable[[list[Any]], Any]
    cursor: Cursor
    max_errors: int

    def mend(
        self, keys: list[Any], error: Exception, spares: Iterator[Any], bulk: bool
    ) -> tuple[list[Any], Any, list[Replacement]]:
        """New keys, their samples and what changed, for a read that raised `error` at the cursor.

        Stand-ins come from the same batch if any of it is good: the sampler chose those, so they
        are never another rank's or another split's. Otherwise they come from `spares`.
        """
        reads: dict[int, Any] = {}
        errors = {self.cursor[0]: error} if 0 <= self.cursor[0] < len(keys) else {}
        for place, key in enumerate(keys):
            self.cursor[0] = place
            try:
                if place not in errors:
                    reads[place] = self.read([key])
            except Exception as its_error:
                errors[place] = its_error
        self.cursor[0] = NO_SAMPLE
        good = [keys[place] for place in reads]
        candidates = cycle(good or spares)
        replacements = []
        for place in sorted(errors):
            stand_in, reads[place] = self._first_readable(candidates, error)
            failure = Failure.capture(errors[place], "in the dataset")
            replacements.append(Replacement(keys[place], stand_in, failure))
            keys[place] = stand_in
        samples = self.read(keys) if bulk else [reads[place][0] for place in range(len(keys))]
        return keys, samples, replacements

    def _first_readable(self, candidates: Iterator[Any], error: Exception) -> tuple[Any, Any]:
        # If this many fail as well, the epoch is over its limit anyway.
        for key in islice(candidates, self.max_errors + 1):
            with suppress(Exception):
                return key, self.read([key])
        add_note(error, f"No sample could stand in for it within max_errors={self.max_errors}.")
        raise error


def following(order: Order, start: int, count: int) -> Iterator[int]:
    """The rest of the epoch's indices, for the batch of `count` that lies at `start`."""
    for position in chain(range(start + count, len(order)), range(start)):
        yield order[position]


def neighbours(dataset: Any, keys: Any) -> Iterator[int]:
    """The indices after the first key, for a sampler that cannot be asked for more."""
    first = next(iter(keys))
    if isinstance(first, Integral) and isinstance(dataset, Sized):
        for step in range(1, len(dataset)):
            if (index := (int(first) + step) % len(dataset)) not in keys:
                yield index
