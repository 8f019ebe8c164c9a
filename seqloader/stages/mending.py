"""Replacing the samples of a batch that fail to read, for `max_errors`."""

from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from itertools import chain, cycle, islice
from numbers import Integral
from typing import Any, NamedTuple

from seqloader.samplers.orders import Order
from seqloader.workers.failures import Failure

Failures = list[tuple[Any, Failure]]


class Mended(NamedTuple):
    """A batch in which other samples stand in for the ones at these keys."""

    batch: Any
    failures: Failures


class Mender(NamedTuple):
    read: Callable[[list[Any]], Any]
    max_errors: int

    def mend(
        self, keys: list[Any], error: Exception, position: int, spares: Iterator[Any], bulk: bool
    ) -> tuple[list[Any], Any, Failures]:
        """New keys, their samples and what failed, for a read that raised `error` at `position`.

        Stand-ins come from the same batch if any of it is good: the sampler chose those, so they
        are never another rank's or another split's. Otherwise they come from `spares`.
        """
        reads: dict[int, Any] = {}
        errors = {position: error} if 0 <= position < len(keys) else {}
        for place, key in enumerate(keys):
            try:
                if place not in errors:
                    reads[place] = self.read([key])
            except Exception as its_error:
                errors[place] = its_error
        if not errors:
            raise error  # no one sample is to blame
        failures = [(keys[p], Failure.capture(errors[p], "in the dataset")) for p in sorted(errors)]
        good = [keys[place] for place in reads]
        candidates = cycle(good) if good else spares
        for place in sorted(errors):
            keys[place], reads[place] = self._first_readable(candidates, error)
        if bulk:
            return keys, self.read(keys), failures
        return keys, [reads[place][0] for place in range(len(keys))], failures

    def _first_readable(self, candidates: Iterator[Any], error: Exception) -> tuple[Any, Any]:
        # If this many fail as well, the epoch is over its limit anyway.
        for key in islice(candidates, self.max_errors):
            with suppress(Exception):
                return key, self.read([key])
        error.add_note(f"No sample could stand in for it within max_errors={self.max_errors}.")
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
