"""Turning a map-style dataset's keys into one batch."""

from collections.abc import Iterator, Sequence, Sized
from functools import partial
from typing import Any

from seqloader.batches.collate import is_default_collate
from seqloader.batches.mismatch import name_keys
from seqloader.reports import add_note, name_of
from seqloader.samplers.orders import Order
from seqloader.seeding import Seeds, SeedStream
from seqloader.sources.recognition import as_rows
from seqloader.sources.seqtools_views import original_error
from seqloader.sources.tables import Rows, Table
from seqloader.sources.take import NO_SAMPLE, Cursor, as_table, read_samples, reads_in_bulk
from seqloader.stages.collating import collate
from seqloader.stages.iterators import stray_stop
from seqloader.stages.mending import Mended, Mender, Replacement, following, neighbours
from seqloader.workers.jobs import WorkerContext

_KEY_NAME = "dataset index"
_MAX_KEYS_NAMED = 256
_UNKNOWN: Any = ...


class Fetcher:
    """Reads and collates. Unless `batched`, the one sample goes to `collate_fn` alone."""

    def __init__(
        self,
        dataset: Any,
        collate_fn: Any,
        batched: bool,
        max_errors: int,
        epoch: int = 0,
        seeds: Seeds | None = None,
    ) -> None:
        self.dataset = dataset
        self.epoch = epoch  # the one that `dataset` is set to
        self.collate_fn = collate_fn
        self.batched = batched
        self.max_errors = max_errors
        self.seeds = seeds
        self._table: Table | None = _UNKNOWN

    @property
    def table(self) -> Table | None:
        """Looked for at the first read, since a worker_init_fn may change the dataset."""
        if self._table is _UNKNOWN:
            eligible = self.batched and is_default_collate(self.collate_fn)
            self._table = as_table(self.dataset) if eligible else None
        return self._table

    def is_trivial(self) -> bool:
        """Whether a batch takes less time to make than to send, and no user code can tell where."""
        return self.table is not None and self.table.in_memory

    def label(self, size: object) -> str:
        if not self.batched:
            return f"map({name_of(self.collate_fn)})"
        custom = "" if is_default_collate(self.collate_fn) else f", {name_of(self.collate_fn)}"
        return f"batch({size}{custom})"

    def fetch_rows(
        self, number: int, rows: Rows, context: WorkerContext, order: Order, start: int
    ) -> Any:
        """That number's batch, of `rows`, which lie at `start` in `order`."""
        if (batch := self._from_table(rows, context)) is not None:
            return batch
        return self._seeded(number, rows.tolist(), context, following(order, start, len(rows)))

    def fetch(
        self, number: int, keys: Any, context: WorkerContext, spares: Sequence[Any] = ()
    ) -> Any:
        """The batch of a sampler's keys. `spares` are others of its keys, for `max_errors`."""
        keys = keys if isinstance(keys, Sized) else list(keys)
        rows = None if self.table is None else as_rows(keys)
        if rows is not None and (batch := self._from_table(rows, context)) is not None:
            return batch
        stand_ins = iter(spares) if spares else neighbours(self.dataset, keys)
        return self._seeded(number, keys, context, stand_ins)

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the table would be a copy of the data, cut off from the dataset's.
        return {**vars(self), "_table": _UNKNOWN}

    def _from_table(self, rows: Rows, context: WorkerContext) -> Any:
        try:
            table = self.table if self._table is _UNKNOWN else self._table
            return None if table is None else table.batch(rows, context.memory)
        except IndexError:
            return None  # reading one by one will raise the dataset's own error for that index

    def _seeded(self, number: int, keys: Any, context: WorkerContext, spares: Iterator[Any]) -> Any:
        if self.seeds is None:
            return self._from_samples(keys, context, spares)
        step = SeedStream.BATCH, number
        return self.seeds.run(context.owner, step, self._from_samples, keys, context, spares)

    def _from_samples(self, keys: Any, context: WorkerContext, spares: Iterator[Any]) -> Any:
        cursor = context.cursor
        failures: list[Replacement] = []
        try:
            samples = self._read(keys, cursor)
        except Exception as error:
            if not self.max_errors:
                raise
            mender = Mender(partial(self._read, cursor=[NO_SAMPLE]), cursor, self.max_errors)
            bulk = self.batched and reads_in_bulk(self.dataset)
            keys, samples, failures = mender.mend(list(keys), error, spares, bulk)
        batch = collate(
            samples if self.batched else samples[0],
            self.collate_fn,
            context.memory,
            keys,
            _KEY_NAME,
        )
        return Mended(batch, failures) if failures else batch

    def _read(self, keys: Any, cursor: Cursor) -> Any:
        """The samples. After an error, `cursor` is left at the one that raised it."""
        cursor[0] = NO_SAMPLE
        try:
            if self.batched:
                return read_samples(self.dataset, keys, cursor)
            return [self.dataset[keys[0]]]
        except Exception as caught:
            error = original_error(caught)
        # Raised out here, it does not appear to have happened while handling a wrapper of itself.
        try:
            where = locate(keys, cursor[0])
            if stop := _stop_iteration_in(error):
                raise stray_stop(f"Reading {where}") from stop
            add_note(error, f"Raised while reading {where}.")
            raise error
        finally:
            del error  # its traceback holds this frame


def locate(keys: Any, position: int) -> str:
    """Name the key at the cursor's position, or all of them if it is at no single sample."""
    keys = list(keys)
    return name_keys(
        _KEY_NAME, [keys[position]] if 0 <= position < len(keys) else keys, _MAX_KEYS_NAMED
    )


def _stop_iteration_in(error: BaseException) -> BaseException | None:
    if type(error) is RuntimeError and error.args == ("generator raised StopIteration",):
        return error.__cause__
    return error if isinstance(error, StopIteration) else None
