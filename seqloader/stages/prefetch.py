"""The stage that reads ahead."""

from collections.abc import Iterable, Iterator
from typing import Any

from seqloader.stages.base import Stage
from seqloader.stages.batches import Batches
from seqloader.workers.executors import Executor


class Prefetch(Stage):
    """The same items as `sequence`. Iterating computes them on the executor; indexing, here.

    `requests` drive the iteration, where a sampler decides what is read and when.
    """

    def __init__(
        self, sequence: Batches, executor: Executor, requests: Iterable[Any] | None = None
    ) -> None:
        self.sequence = sequence
        self.executor = executor
        self._requests = requests

    def __len__(self) -> int:
        return len(self.sequence)

    def item(self, position: int) -> Any:
        return self.sequence.item(position)

    def __iter__(self) -> Iterator[Any]:
        requests = self.sequence.requests() if self._requests is None else self._requests
        return self.executor.run(self.sequence, requests)
