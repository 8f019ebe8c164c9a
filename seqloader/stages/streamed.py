"""The batch stage for an iterable dataset."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any, NoReturn

from seqloader.reports import add_note
from seqloader.sources.take import NO_SAMPLE
from seqloader.stages.batches import Batches
from seqloader.stages.collating import collate
from seqloader.workers.producers import Exhausted, Workspace
from seqloader.workers.seeding import seed_datapipe


class StreamedBatches(Batches):
    """Each request takes the next samples of an iterable dataset."""

    def __init__(
        self, dataset: Any, size: int | None, drop_last: bool, collate_fn: Any, seed: int | None
    ) -> None:
        self.label = f"batch({size})"
        self.sequence = dataset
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
            seed_datapipe(self.sequence, self._seed)
        self._samples, self._read = iter(self.sequence), 0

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
            add_note(error, f"Raised while reading {self.locate(None, self._read)}.")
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
