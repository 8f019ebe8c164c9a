"""The batch stage for a sampler that has to be pulled."""

from collections import deque
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.utils.data import BatchSampler

from seqloader.stages.batches import Batches
from seqloader.stages.fetching import Fetcher, locate
from seqloader.workers.jobs import WorkerContext, snapshot

_MAX_SPARES = 32


class _Detailed(NamedTuple):
    """A request for a loader with a seed or with `max_errors`. Any other's is just the keys."""

    keys: Any
    spares: list[Any]
    number: int


class SampledBatches(Batches):
    """Each request carries the keys that a sampler gave, so the sampler can be anything at all."""

    def __init__(self, fetcher: Fetcher, index_sampler: Any) -> None:
        self.fetcher = fetcher
        self.label = fetcher.label("by sampler")
        self.sampler = index_sampler
        self.sequence = fetcher.dataset

    def __len__(self) -> int:
        if not isinstance(self._key_source, Sized):
            self._refuse_indexing()
        return len(self.sampler)

    def compute(self, request: Any, context: WorkerContext) -> Any:
        keys, spares, number = request if type(request) is _Detailed else (request, (), 0)
        return self.fetcher.fetch(number, self._listed(keys), context, spares)

    def locate(self, request: Any, position: int) -> str:
        keys = request.keys if type(request) is _Detailed else request
        return locate(self._listed(keys), position)

    def epoch_state(self) -> tuple[None, int]:
        return None, self.fetcher.epoch

    def request_for(self, number: int) -> Any:
        if not self._is_indexable:
            self._refuse_indexing()
        return self.request_with(self._keys_of(number), self.keys_before(number), number)

    def keys_before(self, number: int) -> deque[Any]:
        """The keys that lead up to a batch, counting round from the end, as far as is known."""
        limit = min(self.fetcher.max_errors + 1, _MAX_SPARES)
        recent: deque[Any] = deque(maxlen=limit)
        if self.fetcher.max_errors and self._is_indexable and (count := len(self)):
            for earlier in range(number - limit, number):
                recent.extend(self._listed(self._keys_of(earlier % count)))
        return recent

    def request_with(self, keys: Any, recent: deque[Any], number: int) -> Any:
        """With `max_errors`, send along the sampler's latest keys, in case all of these are bad."""
        if not self.fetcher.max_errors:
            return keys if self.fetcher.seeds is None else _Detailed(keys, [], number)
        keys = snapshot(keys) if isinstance(keys, Sized) or not self.fetcher.batched else list(keys)
        request = _Detailed(keys, list(reversed(recent)), number)
        recent.extend(self._listed(keys))
        return request

    def _listed(self, keys: Any) -> Any:
        return keys if self.fetcher.batched else [keys]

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
            f"This pipeline cannot be indexed, because its {type(self._key_source).__name__} gives "
            "indices only by being iterated. Iterate the loader instead, or use shuffle= or a list "
            "as the sampler."
        )
