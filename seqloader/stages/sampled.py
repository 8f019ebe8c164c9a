"""The batch stage for a sampler that has to be pulled."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from itertools import count
from numbers import Integral
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.utils.data import BatchSampler

from seqloader.base.messages import type_name
from seqloader.compat.tags import stored_as
from seqloader.reading.take import Cursor, read_samples
from seqloader.stages.batching import BatchOptions, MapStyleBatch
from seqloader.workers.jobs import WorkerContext, snapshot

_MAX_SPARES = 32

# Starts pulling an epoch's keys. It passes its argument those that it skips in order to resume.
Pulls = Callable[[Callable[[Any], object]], Iterator[Any]]


class _NumberedRequest(NamedTuple):
    """A request for a loader with a seed or with `max_errors`. Any other's is just the keys."""

    keys: Any
    spares: list[Any]
    number: int


@stored_as("SampledBatch")
class SampledBatch(MapStyleBatch):
    """Gather and batch in one. Each request carries a sampler's keys, which can be anything."""

    def __init__(
        self,
        dataset: Any,
        collate_fn: Any,
        options: BatchOptions,
        sampler: Any = None,
        pulls: Pulls | None = None,
    ) -> None:
        self.sequence = dataset
        self.collate_fn = collate_fn
        self.options = options
        self.sampler = sampler
        self._pulls = pulls

    def __len__(self) -> int:
        if not isinstance(self._key_source, Sized):
            self._refuse_indexing()
        return len(self.sampler)

    @property
    def label(self) -> str:  # type: ignore[override]
        return self._label("by sampler")

    def compute(self, request: Any, context: WorkerContext) -> Any:
        keys, spares, number = request if type(request) is _NumberedRequest else (request, (), 0)
        if not self.options.batched:
            keys = [keys]
        elif type(keys) is not list and not isinstance(keys, Sized):
            keys = list(keys)
        return self.make_batch(keys, number, context, spares)

    def locate(self, request: Any, position: int) -> str:
        keys = request.keys if type(request) is _NumberedRequest else request
        return self._name(self._listed(keys), position)

    def requests(self) -> Iterable[Any]:
        return super().requests() if self._pulls is None else _Deferred(self._pulled_requests)

    def request_for(self, number: int) -> Any:
        if not self._is_indexable:
            self._refuse_indexing()
        return self._request(self._keys_before(number), self._keys_of(number), number)

    def _pulled_requests(self) -> Iterator[Any]:
        assert self._pulls is not None
        recent = self._keys_before(0)
        pulled = self._pulls(lambda skipped: self._request(recent, skipped, 0))
        if not self.options.max_errors and self.options.seeds is None:
            return pulled
        return map(
            lambda keys, n: self._request(recent, keys, n), pulled, count(self.options.first)
        )

    def _request(self, recent: deque[Any], keys: Any, number: int) -> Any:
        """With `max_errors`, it carries the sampler's latest keys, in case all of these are bad."""
        if not self.options.max_errors:
            return keys if self.options.seeds is None else _NumberedRequest(keys, [], number)
        keys = snapshot(keys) if isinstance(keys, Sized) or not self.options.batched else list(keys)
        request = _NumberedRequest(keys, list(reversed(recent)), number)
        recent.extend(self._listed(keys))
        return request

    def _keys_before(self, number: int) -> deque[Any]:
        """The keys that lead up to a batch, counting round from the end, as far as is known."""
        limit = min(self.options.max_errors + 1, _MAX_SPARES)
        recent: deque[Any] = deque(maxlen=limit)
        if self.options.max_errors and self._is_indexable and (length := len(self)):
            for earlier in range(number - limit, number):
                recent.extend(self._listed(self._keys_of(earlier % length)))
        return recent

    def _spares_for(self, keys: Any) -> Iterator[int]:
        """The indices after the first key, for a sampler that cannot be asked for more."""
        first, dataset = next(iter(keys)), self.sequence
        if isinstance(first, Integral) and isinstance(dataset, Sized):
            for step in range(1, len(dataset)):
                if (index := (int(first) + step) % len(dataset)) not in keys:
                    yield index

    def _take(self, sequence: Any, keys: Any, cursor: Cursor) -> Any:
        if self.options.batched:
            return read_samples(sequence, keys, cursor)
        return [sequence[keys[0]]]

    def _listed(self, keys: Any) -> Any:
        return keys if self.options.batched else [keys]

    def _keys_of(self, number: int) -> Any:
        keys = self._key_source
        if keys is self.sampler:
            return keys[number]
        size = self.sampler.batch_size
        return [keys[i] for i in range(len(keys))[number * size : (number + 1) * size]]

    @property
    def _is_indexable(self) -> bool:
        return isinstance(self._key_source, Sequence | np.ndarray | torch.Tensor)

    @property
    def _key_source(self) -> Any:
        return self.sampler.sampler if type(self.sampler) is BatchSampler else self.sampler

    def _refuse_indexing(self) -> NoReturn:
        raise TypeError(
            f"This pipeline cannot be indexed, because its {type_name(self._key_source)} gives "
            "indices only by being iterated. Iterate the loader instead, or use shuffle= or a list "
            "as the sampler."
        )


class _Deferred:
    """An iterable that starts only when iterated, which is after the workers have, as in torch."""

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Any]:
        return self._start()
