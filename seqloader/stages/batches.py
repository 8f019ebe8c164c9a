"""The stages that group samples into batches by their position in an order."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any, Self

import numpy as np

from seqloader.compat.tags import stored_as
from seqloader.reports import add_note, name_stage
from seqloader.samplers.computed import Indices
from seqloader.samplers.orders import Order, Plan
from seqloader.sources.seqtools_views import BatchesView
from seqloader.stages.base import Gather, Origin, Stage, each, iterate, origin, reads_ahead
from seqloader.stages.collating import collate
from seqloader.stages.fetching import Fetcher, locate
from seqloader.stages.iterators import Applying, pull_each
from seqloader.workers.jobs import WorkerContext


class Batches(Stage):
    """A stage that is also a `Producer`, so that workers can compute its items."""

    first_worker = 0

    @abstractmethod
    def compute(self, request: Any, context: WorkerContext) -> Any: ...

    @abstractmethod
    def locate(self, request: Any, position: int) -> str: ...

    @abstractmethod
    def epoch_state(self) -> Any: ...

    def with_sources(self, sources: Sequence[Any]) -> Self:
        return self  # a loader's pipeline is one epoch, which only the loader can move on

    def request_for(self, number: int) -> Any:
        return number

    def requests(self) -> Iterable[Any]:
        return map(self.request_for, range(len(self)))

    def begin(self, context: WorkerContext) -> None:
        pass

    def item(self, position: int) -> Any:
        return self.compute(self.request_for(position), WorkerContext())


class PlannedBatches(Batches, BatchesView):
    """Batch k is the next `batch_size` samples of the dataset, gathered in the plan's order.

    order:    4 0 2 1 3
    batches:  (4 0) (2 1) (3)
    """

    def __init__(self, fetcher: Fetcher, plan: Plan) -> None:
        gathered = Gather(fetcher.dataset, plan.order, "gather(order)")
        BatchesView.__init__(self, gathered, plan.batch_size, plan.drop_last, fetcher.collate_fn)
        self.fetcher = fetcher
        self.label = fetcher.label(plan.batch_size)
        self._plan = plan

    def __len__(self) -> int:
        return int(BatchesView.__len__(self))

    def compute(self, request: int, context: WorkerContext) -> Any:
        start = request * self.batch_size
        rows = self._plan.order.block(start, start + self.batch_size)
        number = self._plan.first + request
        return self.fetcher.fetch_rows(number, rows, context, self._plan.order, start)

    def locate(self, request: int, position: int) -> str:
        start = request * self.batch_size
        return locate(self._plan.order.block(start, start + self.batch_size), position)

    def epoch_state(self) -> tuple[Plan, int]:
        return self._plan._replace(order=self._plan.order.published()), self.fetcher.epoch


@stored_as("Batch")
class Batch(PlannedBatches):
    """The batches of any sequence in its own order, as a person asks for them by hand."""

    def __init__(
        self, sequence: Any, size: int, drop_last: bool, collate_fn: Any, made_at: str
    ) -> None:
        plan = Plan(Order.of(range(len(sequence))), size, drop_last)
        super().__init__(Fetcher(sequence, collate_fn, batched=True, max_errors=0), plan)
        self.sequence = sequence
        self._made_at = made_at

    def with_sources(self, sources: Sequence[Any]) -> Self:
        [source] = sources
        return type(self)(source, self.batch_size, self.drop_last, self.collate_fn, self._made_at)

    def parameters(self) -> Sequence[Any]:
        return self.batch_size, self.drop_last, self.pad, self.collate_fn, self.label, self._plan

    def compute(self, request: int, context: WorkerContext) -> Any:
        try:
            return super().compute(request, context)
        except Exception as error:
            self._blame(error, request)
            raise

    def iterate(self, positions: Indices | None) -> Iterator[Any]:
        if not reads_ahead(self.sequence):
            return Applying(partial(self.compute, context=WorkerContext()), each(positions, self))
        numbers = list(each(positions, self))
        wanted = np.fromiter(chain.from_iterable(map(self._places, numbers)), np.int64)
        samples = iterate(self.sequence, None if positions is None else wanted)
        return Applying(partial(self._collate_next, samples), iter(numbers))

    def origin(self, position: int) -> Origin:
        return origin(self.sequence, position * self.batch_size)

    def _places(self, number: int) -> range:
        return range(len(self.sequence))[number * self.batch_size : (number + 1) * self.batch_size]

    def _collate_next(self, samples: Iterator[Any], number: int) -> Any:
        places = self._places(number)
        try:
            group = pull_each(repeat(samples, len(places)))
            return collate(group, self.collate_fn, None, places, "dataset index")
        except Exception as error:
            self._blame(error, number)
            raise

    def _blame(self, error: Exception, number: int) -> None:
        stage = name_stage(self.label, self._made_at)
        add_note(error, f"Raised while computing item {number} of {stage}")
