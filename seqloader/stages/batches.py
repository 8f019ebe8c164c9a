"""The stages that group samples into batches: by position, by a sampler's keys, or as they come."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import repeat
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.data import BatchSampler
from torch.utils.data.graph_settings import apply_random_seed

from seqloader.samplers.orders import Plan
from seqloader.sources.seqtools_views import BatchesView
from seqloader.sources.take import NO_SAMPLE
from seqloader.stages.base import Gather, Stage
from seqloader.stages.collating import collate
from seqloader.stages.fetching import Fetcher, locate
from seqloader.workers.producers import Exhausted, Workspace


class Batches(Stage):
    """A stage that is also a `Producer`, so that workers can compute its items."""

    @abstractmethod
    def compute(self, request: Any, workspace: Workspace) -> Any: ...

    @abstractmethod
    def locate(self, request: Any, position: int) -> str: ...

    @abstractmethod
    def epoch_state(self) -> Any: ...

    def request_for(self, number: int) -> Any:
        return number

    def requests(self) -> Iterable[Any]:
        return map(self.request_for, range(len(self)))

    def begin(self) -> None:
        pass

    def item(self, position: int) -> Any:
        return self.compute(self.request_for(position), Workspace())


class PlannedBatches(Batches, BatchesView):
    """Batch k is the next `batch_size` samples of the dataset, gathered in the plan's order.

    order:    4 0 2 1 3
    batches:  (4 0) (2 1) (3)
    """

    def __init__(self, fetcher: Fetcher, plan: Plan) -> None:
        gathered = Gather(fetcher.dataset, plan.order)
        BatchesView.__init__(self, gathered, plan.batch_size, plan.drop_last, fetcher.collate_fn)
        self._fetcher = fetcher
        self._plan = plan

    def __len__(self) -> int:
        return int(BatchesView.__len__(self))

    def compute(self, request: int, workspace: Workspace) -> Any:
        start = request * self.batch_size
        rows = self._plan.order.block(start, start + self.batch_size)
        return self._fetcher.fetch_rows(rows, workspace, self._plan.order, start)

    def locate(self, request: int, position: int) -> str:
        start = request * self.batch_size
        return locate(self._plan.order.block(start, start + self.batch_size), position)

    def epoch_state(self) -> Plan:
        self._plan.order.publish()
        return self._plan


class SampledBatches(Batches):
    """Each request carries the keys that a sampler gave, so the sampler can be anything at all."""

    def __init__(self, fetcher: Fetcher, index_sampler: Any) -> None:
        self._fetcher = fetcher
        self._sampler = index_sampler

    def __len__(self) -> int:
        if not isinstance(self._key_source, Sized):
            self._refuse_indexing()
        return len(self._sampler)

    def compute(self, request: Any, workspace: Workspace) -> Any:
        return self._fetcher.fetch(request if self._fetcher.batched else [request], workspace)

    def locate(self, request: Any, position: int) -> str:
        return locate(request if self._fetcher.batched else [request], position)

    def epoch_state(self) -> None:
        return None

    def request_for(self, number: int) -> Any:
        keys = self._key_source
        if not isinstance(keys, Sequence | np.ndarray | torch.Tensor):
            self._refuse_indexing()
        if keys is self._sampler:
            return keys[number]
        size = self._sampler.batch_size
        return [keys[i] for i in range(len(keys))[number * size : (number + 1) * size]]

    @property
    def _key_source(self) -> Any:
        return self._sampler.sampler if type(self._sampler) is BatchSampler else self._sampler

    def _refuse_indexing(self) -> NoReturn:
        raise TypeError(
            f"This pipeline cannot be indexed, because its {type(self._key_source).__name__} gives "
            "indices only by being iterated. Iterate the loader instead, or use shuffle= or a list "
            "as the sampler."
        )


class StreamedBatches(Batches):
    """Each request takes the next samples of an iterable dataset."""

    def __init__(
        self, dataset: Any, size: int | None, drop_last: bool, collate_fn: Any, seed: int | None
    ) -> None:
        self._dataset = dataset
        self._size = size
        self._drop_last = drop_last
        self._collate_fn = collate_fn
        self._seed = seed  # for a DataPipe that has to be seeded again
        self._samples: Iterator[Any] = iter(())
        self._read = 0

    def __len__(self) -> NoReturn:
        raise TypeError(
            "This pipeline cannot be indexed, because its dataset is an IterableDataset. "
            "Iterate it instead."
        )

    def requests(self) -> Iterable[None]:
        return repeat(None)

    def begin(self) -> None:
        if self._seed is not None:
            apply_random_seed(self._dataset, torch.Generator().manual_seed(self._seed))
        self._samples, self._read = iter(self._dataset), 0

    def compute(self, request: None, workspace: Workspace) -> Any:
        samples, first, wanted = [], self._read, self._size or 1
        workspace.cursor[0] = first
        try:
            # Not `islice`, whose call to `iter()` would rewind a dataset that is its own iterator.
            for _ in range(wanted):
                samples.append(next(self._samples))
                self._read = workspace.cursor[0] = first + len(samples)
        except StopIteration:
            self._samples = iter(())  # an iterator that has ended may start over if asked again
        except Exception as error:
            error.add_note(f"Raised while reading {self.locate(None, self._read)}.")
            raise
        finally:
            workspace.cursor[0] = NO_SAMPLE
        if not samples or (self._drop_last and len(samples) < wanted):
            raise Exhausted
        return collate(
            samples if self._size is not None else samples[0],
            self._collate_fn,
            workspace.memory,
            range(first, self._read),
            "stream position",
        )

    def locate(self, request: None, position: int) -> str:
        return "the stream" if position == NO_SAMPLE else f"stream position {position}"

    def epoch_state(self) -> int | None:
        return self._seed
