"""The batch stage: it reads a group of samples from the stage below, and collates them.

At its first read it finds whether its sequence can be read by the batch, which gives it a `Table`.
Each batch then comes from that, unless it refuses, or else from samples and the `collate_fn`.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from seqloader.base.generators import is_beside_the_loop
from seqloader.base.messages import add_note, name_of, name_stage
from seqloader.base.seeding import Seeds, SeedStream
from seqloader.base.seqtools_views import BatchesView, original_error
from seqloader.base.stored import Field, Fields, derived, fields, stored_as
from seqloader.batches.collate import is_default_collate
from seqloader.batches.memory import HEAP
from seqloader.batches.mismatch import name_keys
from seqloader.batches.pad_collate import is_ours
from seqloader.orders.order import Indices, Integers, Order, Plan
from seqloader.reading.bad_shards import Failures, is_remembering, remembering
from seqloader.reading.fields import check_complete
from seqloader.reading.loans import Holdings, prepare
from seqloader.reading.recognition import USUAL_BATCH, Recognition, first_key
from seqloader.reading.tables import NOT_INTEGERS, NotATable, as_rows
from seqloader.reading.take import NO_SAMPLE, Cursor, as_table, read_samples, reads_in_bulk
from seqloader.reading.tracing.reuse import KeptTraces
from seqloader.samplers.blocks import Runs
from seqloader.stages.base import Origin, SamplerGather, Stage, each, iterate, origin, reads_ahead
from seqloader.stages.collator import CollateFn, Collator
from seqloader.stages.fetching import FetchAhead
from seqloader.stages.generators import BatchGenerators, generators_in
from seqloader.stages.iterators import Applying, pull_each, stray_stop
from seqloader.stages.provenance import file_of
from seqloader.stages.replacement import (
    DatasetIndex,
    Dropped,
    Replacement,
    Replacer,
    Unreadable,
    WithNotes,
    by_index,
    drop_unreadable,
    indices_of,
    note_file,
    stand_ins,
)
from seqloader.workers.jobs import WorkerContext

_KEY_NAME = "dataset index"
_MAX_KEYS_NAMED = 256
# A dataset that keeps changing within an epoch takes longer to recognise than to read by sample.
_MAX_ATTEMPTS = 8


class BatchOptions(NamedTuple):
    """What a loader's batch stage does beyond reading and collating."""

    batched: bool = True  # if not, each sample goes to `collate_fn` alone
    max_errors: int = 0
    seeds: Seeds | None = None
    first: int = 0  # the number of its first batch, if it is the rest of an epoch
    vectorize: bool = True
    population: int = 0  # all ranks together read the indices below this, if that is known
    drop_errors: bool = False


def _plain_options(options: BatchOptions) -> Fields:
    return options._asdict() | {"seeds": options.seeds and tuple(options.seeds)}


def _options_from(stored: Fields) -> BatchOptions:
    return BatchOptions(**stored)._replace(seeds=stored["seeds"] and Seeds(*stored["seeds"]))


class Refusals:
    """The batches that a table has refused and that were read by sample, for `explain()`."""

    def __init__(self) -> None:
        self.count = 0
        self.first_reason = ""

    def add(self, reason: str) -> None:
        self.count += 1
        self.first_reason = self.first_reason or reason


class BatchStage(Stage):
    """A stage of batches. It is a `Producer`, so that a worker can compute them into its slot."""

    collate_fn: CollateFn
    first_worker = 0
    refusals: Refusals | None = None  # where they are counted, if anyone can ask for them
    traces: KeptTraces | None = None  # where they are kept, if there will be another epoch
    _derived = derived("refusals", "traces")

    @abstractmethod
    def compute(self, request: Any, context: WorkerContext) -> Any: ...

    @abstractmethod
    def locate(self, request: Any, position: int) -> str: ...

    def request_for(self, number: int) -> Any:
        return number

    def requests(self) -> Iterable[Any]:
        """The request for each batch in turn."""
        return map(self.request_for, range(len(self)))

    def begin(self, context: WorkerContext) -> None:
        pass

    def is_cheap(self) -> bool:
        return False

    def receive(self, item: Any) -> Any:
        """In the training process, what `compute` gave without its refusal, which is counted."""
        if type(item) is not WithNotes or item.refusal is None:
            return item
        if self.refusals is not None:
            self.refusals.add(item.refusal)
        return item if item.replacements else item.batch

    def item(self, position: int) -> Any:
        return self.compute(self.request_for(position), WorkerContext())


class _Reading(NamedTuple):
    """How a batch stage reads and collates, for one pass."""

    found: Recognition
    collator: Collator
    attempts: int  # how many times the sequence has been looked at
    refusal: str | None  # of every batch, if a table has been given up


class MapStyleBatch(BatchStage):
    """Batches that are asked for by keys, and are read by the batch if they can be."""

    options: BatchOptions
    batch_size = USUAL_BATCH
    has_positions = False  # whether its keys are positions in its sequence, and not a sampler's
    _reading: _Reading | None = None
    _generators: BatchGenerators | None = None
    _fetch_ahead: FetchAhead | None = None
    _failures: Failures | None = None
    _stored = fields("collate_fn", options=Field("options", _plain_options, _options_from))
    _derived = derived("_reading", "_generators", "_fetch_ahead", "_failures")

    def begin(self, context: WorkerContext) -> None:
        self._reading = self._generators = self._failures = None
        self._fetch_ahead = FetchAhead.of(self.sequence)

    def prepare_for_workers(self) -> None:
        """Load now what each forked worker would otherwise load for its transforms."""
        if self.options.batched and self.options.vectorize:
            prepare(Holdings.of(dataset=self.sequence, collate_fn=self.collate_fn))

    def is_cheap(self) -> bool:
        if not (self.options.batched and self.options.vectorize):
            return False
        table = as_table(self.sequence)
        return table is not None and table.is_cheap and is_default_collate(self.collate_fn)

    def __getstate__(self) -> dict[str, Any]:
        # A copy of a table would be a copy of the data, cut off from the dataset's.
        return vars(self) | dict.fromkeys(("_reading", "_generators", "_fetch_ahead", "_failures"))

    def make_batch(
        self, keys: Any, number: int, context: WorkerContext, spares: Sequence[Any] = ()
    ) -> Any:
        """Batch `number` of the epoch: from the table if that can make it, or else by sample.

        `keys` are a collection of keys, or a slice of the sequence's positions. `spares` may stand
        in for them under `max_errors`, if all of them are bad.
        """
        if self.options.max_errors and not is_remembering():
            self._failures = self._failures or {}
            return remembering(self._failures, self.make_batch, keys, number, context, spares)
        reading = self._reading
        if reading is None or (reading.found.is_watching and not reading.found.is_current()):
            reading = self._look(keys)
        found, _, _, refusal = reading
        if (table := found.table) is not None:
            try:
                if type(keys) is slice:
                    if not found.may_draw:
                        return table.batch_between(keys.start, keys.stop, context.memory)
                    return self._drawing(
                        number, context, table.batch_between, keys.start, keys.stop
                    )
                if (rows := as_rows(keys, found.key_type)) is None:
                    raise NotATable(NOT_INTEGERS)
                if not found.may_draw:
                    return table.batch(rows, context.memory)
                return self._drawing(number, context, table.batch, rows)
            except NotATable as error:
                refusal = str(error)
            except Exception as error:
                where = self._name(self._spelled_out(keys), NO_SAMPLE)
                add_note(error, f"Raised while reading {where} by the batch.")
                raise
        keys = self._spelled_out(keys)
        if self.options.seeds is None:
            batch = self._by_sample(reading, keys, context, spares)
        else:
            batch = self._seeded(number, context, self._by_sample, reading, keys, context, spares)
        return batch if refusal is None else self._refused(batch, refusal, context)

    def _refused(self, batch: Any, refusal: str, context: WorkerContext) -> Any:
        """A batch that the table has refused. A worker sends the refusal along, to be counted."""
        noted = (batch if type(batch) is WithNotes else WithNotes(batch))._replace(refusal=refusal)
        return noted if context.is_in_pool else self.receive(noted)

    def _spelled_out(self, keys: Any) -> Any:
        if type(keys) is not slice:
            return keys
        start, stop = keys.start, keys.stop  # a single position is known to be in range
        return range(start, stop if stop == start + 1 else min(stop, len(self.sequence)))

    def _look(self, keys: Any) -> _Reading:
        """Look at the sequence. That waits for the first read, which is after `worker_init_fn`."""
        attempts, options = 1 + (self._reading.attempts if self._reading else 0), self.options
        refusal = None
        if options.batched and is_ours(self.collate_fn):
            check_complete(self.sequence)
        if self._reading and attempts > _MAX_ATTEMPTS:
            options = options._replace(vectorize=False)
            if self._reading.found.table is not None:
                refusal = "the dataset keeps changing"
        found = recognise(
            self.sequence, self.collate_fn, options, self.batch_size, first_key(keys), self.traces
        )
        if attempts == 1:
            found.watch_for_second_chance()
        known_as, source_of = partial(indices_of, self.sequence), partial(_file_of, self.sequence)
        collator = Collator(self.collate_fn, _KEY_NAME, known_as, source_of)
        self._reading = reading = _Reading(found, collator, attempts, refusal)
        return reading

    def _drawing(
        self, number: int, context: WorkerContext, read: Callable[..., Any], *rows: object
    ) -> Any:
        """That number's batch from a table that draws. If it fails, torch's draws are undone."""
        if self.options.seeds is not None:
            return self._seeded(number, context, read, *rows, context.memory)
        state = torch.default_generator.get_state()
        try:
            return read(*rows, context.memory)
        except Exception:
            torch.default_generator.set_state(state)
            raise

    def _label(self, size: object) -> str:
        name = name_of(self.collate_fn)
        if not self.options.batched:
            return f"map({name})"
        return f"batch({size})" if is_default_collate(self.collate_fn) else f"batch({size}, {name})"

    def _seeded(
        self, number: int, context: WorkerContext, work: Callable[..., Any], *args: object
    ) -> Any:
        """Make that number's batch, with the global generators and the dataset's own seeded."""
        assert self.options.seeds is not None
        job: tuple[Any, ...] = (
            self.options.seeds,
            context.owner,
            (SeedStream.BATCH, number),
            work,
            *args,
        )
        if self._generators is not None:
            return self._generators.run(*job)
        before = self._find_generators()
        batch = before.run(*job)
        self._generators = self._find_generators()
        # A generator that the dataset made as it was read has missed its seed.
        is_new = set(map(id, self._generators.generators)) - set(map(id, before.generators))
        return self._generators.run(*job) if is_new else batch

    def _find_generators(self) -> BatchGenerators:
        return BatchGenerators(generators_in(dataset=self.sequence, collate_fn=self.collate_fn))

    def _by_sample(
        self, reading: _Reading, keys: Any, context: WorkerContext, spares: Sequence[Any]
    ) -> Any:
        """The batch of some keys. `spares` are others, in case all of these are bad."""
        # On one of our threads, the training loop would see the transforms while they are lent.
        if (loan := reading.found.loan) is None or is_beside_the_loop():
            return self._read_and_collate(reading, keys, context, spares)
        with loan:
            return self._read_and_collate(reading, keys, context, spares)

    def _read_and_collate(
        self, reading: _Reading, keys: Any, context: WorkerContext, spares: Sequence[Any]
    ) -> Any:
        found, collator, batched = reading.found, reading.collator, self.options.batched
        replaced = None
        try:
            samples = self._read(found.dataset, context.cursor, keys)
        except Exception as error:
            if not self.options.max_errors:
                raise
            others, keys = iter(spares) if spares else self._spares_for(keys), list(keys)
            samples, replaced = self._read_again(found.dataset, keys, error, others, context.cursor)
            if replaced and not keys:
                return WithNotes(Dropped.BATCH, replaced)
        batch = collator.collate(samples if batched else samples[0], keys, context.memory)
        return WithNotes(batch, replaced) if replaced else batch

    def _read_again(
        self,
        sequence: Any,
        keys: list[Any],
        error: Exception,
        spares: Iterator[Any],
        cursor: Cursor,
    ) -> tuple[Any, list[Replacement]]:
        """Read key by key what raised `error` at the cursor, and replace or drop the bad `keys`."""

        def read(key: Any) -> Any:
            try:
                return self._read(sequence, [NO_SAMPLE], [key])
            except Exception as its_error:
                return Unreadable(its_error)

        reads, failed_at = [], cursor[0]
        for place, key in enumerate(keys):
            cursor[0] = place
            reads.append(Unreadable(error) if place == failed_at else read(key))
        cursor[0] = NO_SAMPLE
        source, options = self.sequence, self.options
        if options.drop_errors:
            notes = drop_unreadable(source, keys, reads)
        else:
            others = stand_ins(source, keys, reads, spares, options.population, self.has_positions)
            notes = Replacer(source, read, others, options.max_errors).replace(keys, reads)
        notes = [by_index(source, note) for note in notes]
        dataset = source.sequence if type(source) is SamplerGather else source
        if keys and options.batched and reads_in_bulk(dataset):  # it cannot be pieced together
            return self._read(sequence, [NO_SAMPLE], keys), notes
        return [samples[0] for samples in reads], notes

    def _read(self, sequence: Any, cursor: Cursor, keys: Any) -> Any:
        """The samples. After an error, `cursor` is left at the one that raised it."""
        cursor[0] = NO_SAMPLE
        try:
            return self._take(sequence, keys, cursor)
        except Exception as caught:
            error = original_error(caught)
        # Raised out here, it does not appear to have happened while handling a wrapper of itself.
        try:
            where = self._name(keys, cursor[0])
            if stop := _stop_iteration_in(error):
                raise stray_stop(f"Reading {where}") from stop
            add_note(error, f"Raised while reading {where}.")
            if 0 <= cursor[0] < len(keys):
                note_file(error, self.sequence, list(keys)[cursor[0]])
            raise error
        finally:
            del error  # its traceback holds this frame

    @abstractmethod
    def _take(self, sequence: Any, keys: Any, cursor: Cursor) -> Any:
        """What torch's loader would hand to `collate_fn` for these keys."""

    @abstractmethod
    def _spares_for(self, keys: Any) -> Iterator[Any]:
        """Other keys, which may stand in for these if all of them are bad."""

    def _name(self, keys: Any, position: int) -> str:
        """Name the key at the cursor's position, or all of them if it is at no single sample."""
        indices = list(indices_of(self.sequence, keys))
        at_cursor = [indices[position]] if 0 <= position < len(indices) else indices
        return name_keys(_KEY_NAME, at_cursor, _MAX_KEYS_NAMED)


@stored_as("Batch")
class Batch(MapStyleBatch, BatchesView, Runs):
    """Batch k is the next `batch_size` items of the sequence, collated.

    sequence:  a b c d e
    batches:   (a b) (c d) (e)
    """

    has_positions = True
    _stored = fields("batch_size", "drop_last", "pad", made_at="_made_at")

    def __init__(
        self,
        sequence: Any,
        size: int,
        drop_last: bool,
        collate_fn: CollateFn,
        options: BatchOptions = BatchOptions(),  # noqa: B008  # it is immutable
        made_at: str = "",
    ) -> None:
        BatchesView.__init__(self, sequence, size, drop_last, None, collate_fn)
        self.options = options
        self.refusals, self.traces = Refusals(), KeptTraces()  # its copies for epochs share them
        self._made_at = made_at

    def _from_fields(self, fields: Fields) -> None:
        super()._from_fields(fields)
        self.refusals, self.traces = Refusals(), KeptTraces()

    def __len__(self) -> int:
        return int(BatchesView.__len__(self))

    @property
    def label(self) -> str:  # type: ignore[override]
        return self._label(self.batch_size)

    def parameters(self) -> Sequence[Any]:
        plan = Plan(Order.of(range(len(self.sequence))), self.batch_size, self.drop_last)
        return self.batch_size, self.drop_last, self.pad, self.collate_fn, self.label, plan

    def requests(self) -> Iterator[int]:
        full, remainder = divmod(len(self.sequence), self.batch_size)
        yield from range(full)
        if isinstance(self.sequence, SamplerGather):
            self.sequence.indexes.run_out()  # at the pull at which torch's sampler would
        if remainder and not self.drop_last:
            yield full

    def compute(self, request: int, context: WorkerContext) -> Any:
        start = request * (size := self.batch_size)
        try:
            if self._fetch_ahead is not None:
                self._fetch_ahead.reading(start, size)
            return self.make_batch(
                slice(start, start + size), self.options.first + request, context
            )
        except Exception as error:
            self._add_note(error, request)
            raise

    def locate(self, request: int, position: int) -> str:
        return self._name(self._positions(request), position)

    def iterate(self, positions: Indices | None) -> Iterator[Any]:
        if not reads_ahead(self.sequence):
            self.begin(context := WorkerContext())
            return Applying(partial(self.compute, context=context), each(positions, self))
        numbers = list(each(positions, self))
        wanted = np.fromiter(chain.from_iterable(map(self._positions, numbers)), np.int64)
        samples = iterate(self.sequence, None if positions is None else wanted)
        return Applying(partial(self._collate_next, samples), iter(numbers))

    def origin(self, position: int) -> Origin:
        return origin(self.sequence, position * self.batch_size)

    def runs(self, positions: Integers) -> tuple[Integers, Integers]:
        starts = positions * self.batch_size
        return starts, np.minimum(self.batch_size, len(self.sequence) - starts)

    def count_before(self, positions: Integers) -> Integers:
        return np.minimum(-(-positions // self.batch_size), len(self))

    def _positions(self, number: int) -> range:
        start = number * self.batch_size
        return range(start, min(start + self.batch_size, len(self.sequence)))

    def _spares_for(self, keys: range) -> Iterator[int]:
        return chain(range(keys.stop, len(self.sequence)), range(keys.start))

    def _take(self, sequence: Any, keys: Any, cursor: Cursor) -> Any:
        if not self.options.batched:
            is_index = type(key := keys[0]) is DatasetIndex
            return [sequence.sequence[int(key)] if is_index else sequence.item(key)]
        if type(sequence) is SamplerGather and type(keys) is range:
            return sequence.take(keys, cursor)
        if type(sequence) is SamplerGather:  # stand-ins
            return read_samples(sequence.sequence, indices_of(sequence, keys), cursor)
        return read_samples(sequence, list(keys), cursor, in_bulk=True)

    def _collate_next(self, samples: Iterator[Any], number: int) -> Any:
        positions = self._positions(number)
        try:
            group = pull_each(repeat(samples, len(positions)))
            return Collator(self.collate_fn, _KEY_NAME).collate(group, positions, HEAP)
        except Exception as error:
            self._add_note(error, number)
            raise

    def _add_note(self, error: Exception, number: int) -> None:
        if self._made_at:
            stage = name_stage(self.label, self._made_at)
            add_note(error, f"Raised while computing item {number} of {stage}")


def recognise(
    sequence: Any,
    collate_fn: CollateFn,
    options: BatchOptions,
    batch_size: int = USUAL_BATCH,
    key: object = 0,
    kept: KeptTraces | None = None,
) -> Recognition:
    """How a batch stage is to read a sequence, by indices like `key`."""
    why = None if options.vectorize else "vectorize is False"
    obstacle = why if options.batched else "batch_size is None"
    return Recognition(sequence, collate_fn, obstacle, key, batch_size, kept)


def _file_of(sequence: Any, key: Any) -> str | None:
    return file_of(sequence.sequence if type(key) is DatasetIndex else sequence, key)


def _stop_iteration_in(error: BaseException) -> BaseException | None:
    if type(error) is RuntimeError and error.args == ("generator raised StopIteration",):
        return error.__cause__
    return error if isinstance(error, StopIteration) else None
