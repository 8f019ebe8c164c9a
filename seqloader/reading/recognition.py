"""Finding the fastest way to read a dataset that still gives torch's batches.

A batch stage makes a `Recognition` of its sequence at its first read. That asks singledispatch
functions: `table_of` for a dataset, and `batched_form` for a transform. A dataset that has no
`Table` of its own is traced, as is a map's function. There are two outcomes.

- It is read by the batch, from a `Table`. Any random numbers are drawn first, for all the rows.
- It is read by sample, perhaps from a quicker copy. If some transform is unknown, the known ones
  after it are deferred to the collate. Image transforms run on the image kernels, in any dataset.
"""

import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import singledispatch
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from seqloader.base.dispatch import import_plugin, why_no_plugin
from seqloader.base.seqtools_views import MapView
from seqloader.batches.collate import default_collate, follows_stock_rules, is_default_collate
from seqloader.reading.composites import (
    MANY_PARTS,
    Gathered,
    Joined,
    Mapped,
    Node,
    Regrouped,
    Routed,
    Wrapper,
    label_of,
    structure_of,
    types_in,
    unwrapped,
    with_sources,
)
from seqloader.reading.deferred import Deferring
from seqloader.reading.loans import Holdings, Loan, loan_for
from seqloader.reading.padded import padded_table
from seqloader.reading.tables import NotATable, Rows, Table
from seqloader.reading.take import TableBuilder, has_registered_reader
from seqloader.reading.tracing.reuse import Attempt, KeptTraces
from seqloader.reading.transforms import flattened, is_users, why_unknown
from seqloader.reading.verification import SAMPLES_COMPARED, Watcher

# With more parts, each has too few rows of a batch to gain, and tracing them delays the epoch.
_MAX_PARTS = 16
_ROWS_FOR_A_PART = 4
USUAL_BATCH = 64  # is assumed where a sampler decides each batch's size


class Recognition(TableBuilder):
    """How one dataset is to be read, for as long as nobody changes what that relies on.

    It is read as `table` if there is one. Otherwise it is read by sample from `dataset`, which
    gives the same batches as the original but may be quicker.
    """

    def __init__(
        self,
        dataset: Any,
        collate_fn: object = default_collate,
        obstacle: str | None = None,
        key: object = 0,
        batch_size: int = USUAL_BATCH,
        kept: KeptTraces | None = None,
    ) -> None:
        """With an `obstacle`, the dataset is read as it is.

        `key` is like the indices that the dataset will be given. `kept` are earlier traces.
        """
        super().__init__()
        self.table: Table | None = None
        self.obstacle = obstacle  # why there is no table
        self.traced: list[str] = []  # the names of the datasets whose traces the table runs
        self.marked: list[str] = []  # the names of those that are `@vectorized`
        self.batched: list[str] = []  # the names of the transforms that the table applies
        self.may_draw = False  # whether reading the table may use the global generators
        self.key_type: type | None = None  # if the table holds only for indices of one type
        self.deferrals: list[Deferring] = []
        self.remarks: dict[str, tuple[bool, str]] = {}  # by fast path: whether it applies, and why
        self.dataset = dataset
        self.loan: Loan | None = None  # speeds its transforms up while a batch is read by sample
        self._left_alone: set[int] = set()  # the ids of transforms that the loan leaves out
        self._read_in_vain: Watcher | None = None  # what a trace had read before it stopped
        self._key, self._kept = key, kept or KeptTraces()
        self._batch_size, self._parts = batch_size, 1  # among which a batch's rows are shared
        self._attempts: dict[tuple[int, type], Attempt] = {}
        if obstacle is not None:
            return
        is_default = is_default_collate(collate_fn)
        try:
            table = self.build(dataset) if is_default else padded_table(dataset, collate_fn, self)
            self.table, self.may_draw = table, bool(table.ranges)
            return
        except NotATable as found:
            self.obstacle, self.traced, self.batched = str(found), [], []
            self._read_in_vain = self.take_watched() if is_default else None
        finally:
            self._kept.keep(self._attempts)
        self.dataset = self._quicker(dataset, may_defer=is_default)
        held = Holdings.of(dataset=dataset, collate_fn=None if is_default else collate_fn)
        if transforms := [each for each in held.transforms if not self.is_left_alone(each)]:
            self.loan = loan_for(held._replace(transforms=transforms), self)

    def watch_for_second_chance(self) -> None:
        """Look again if the first batch changes what had stopped a trace, as by opening a file."""
        if (watcher := self._read_in_vain) is None:
            return
        before, self._read_in_vain = self.take_watched(), None
        found = weakref.proxy(self)  # as a cycle would keep the dataset

        def is_unchanged() -> bool:
            found.take_watched()  # so that this is asked only once
            found.watch_also(before)
            return watcher.is_current() and before.is_current()

        self.watch_result(is_unchanged, True)

    def watch(self, *objects: object, live: Sequence[object] = ()) -> None:
        # A user's batched form reads its transform's attributes each time.
        super().watch(*(each for each in objects if not is_users(each)), live=live)

    def part(self, dataset: Any, key: object) -> Table | None:
        if not isinstance(structure := structure_of(dataset), Joined | Regrouped):
            is_leaf = structure is None and not has_registered_reader(dataset)
            return self._registered(dataset) if is_leaf else None
        with self._given(key):
            return self._of(dataset)

    def may_defer(self) -> bool:
        """Whether the default collate is as we know it, and so can finish what is left to it."""
        return follows_stock_rules([tuple, dict, torch.Tensor])

    def leave_alone(self, *transforms: object) -> None:
        """Lend no other class to some transforms, as the quicker copy has its own way with them."""
        self._left_alone.update(map(id, transforms))

    def is_left_alone(self, transform: object) -> bool:
        return id(transform) in self._left_alone

    def deferring(self, transforms: Sequence[Any]) -> Deferring | None:
        """Some transforms in turn as one that defers the last of them, if those are known."""
        if not self.may_defer():
            return None
        found = [flattened(transform) for transform in transforms]
        singles = [single for part, _ in found for single in part]
        deferring = Deferring(singles)
        self.deferrals.append(deferring)
        if deferring.first == len(singles):
            return None
        deferred = *singles[deferring.first :], *(each for _, part in found for each in part)
        self.watch(*deferred)
        self.leave_alone(*deferred)
        return deferring

    def _may_be_table(self, dataset: object) -> bool:
        return True

    def _of_sources(self, dataset: Any, structure: Routed) -> tuple[list[Table], type | None]:
        outer = self._parts
        self._parts *= len(structure.sources) if isinstance(structure, Joined) else 1
        try:
            if isinstance(dataset, Dataset) and not isinstance(structure, Gathered):
                return super()._of_sources(dataset, structure)  # torch's pass their index on
            key = first_key(structure.indexes) if isinstance(structure, Gathered) else 0
            with self._given(key):
                return super()._of_sources(dataset, structure)[0], self.key_type
        finally:
            self._parts = outer

    @contextmanager
    def _given(self, key: object) -> Iterator[None]:
        """Look at inner datasets, which get indices like `key` whatever the loader's are."""
        outer, self._key, self.key_type = (self._key, self.key_type), key, None
        try:
            yield
        finally:
            self._key, self.key_type = outer

    def _of_other(self, dataset: Any) -> Table:
        if type(getattr(type(dataset), "__getitem__", None)) is not FunctionType:
            return super()._of_other(dataset)
        return self._of_map(dataset)

    def _of_map(self, dataset: Any) -> Table:
        if isinstance(structure := structure_of(dataset), Mapped) and structure.function is None:
            return super()._of_map(dataset)
        if self._parts > _MAX_PARTS:
            raise NotATable(f"it is joined from more than {_MAX_PARTS} datasets")
        attempt = self._kept.find(dataset, self._key) or self._attempt(dataset)
        self._attempts[id(dataset), type(self._key)] = attempt
        self.watch_also(attempt.for_each_batch)
        if isinstance(table := attempt.outcome, str):
            raise NotATable(table)
        # A transform takes so long on each sample that even a part's single row gains.
        least = table.least_rows if self._parts <= 2 or table.transforms else _ROWS_FOR_A_PART
        if self._batch_size < (wanted := least * self._parts) and least > 1:
            raise NotATable(f"batches of fewer than {wanted} are quicker to read by sample")
        self.key_type, table.refusals = type(self._key), 0
        self.traced.append(label_of(dataset))
        self.batched += table.transforms
        return table

    def _attempt(self, dataset: Any) -> Attempt:
        was_tracing, self.is_tracing = self.is_tracing, True
        try:
            return Attempt.make(dataset, self._key, self)
        finally:
            self.is_tracing = was_tracing

    def _quicker(self, dataset: Any, may_defer: bool) -> Any:
        if has_registered_reader(dataset):
            return dataset
        structure = structure_of(dataset)
        if not (isinstance(structure, Routed) or isinstance(dataset, Wrapper)):
            if reason := why_no_plugin(type(dataset)):
                self.remarks["this library's fast paths"] = False, reason
            return quicker_copy(dataset, self, may_defer)
        assert structure is not None
        if len(structure.sources) > MANY_PARTS and not any(map(_has_quicker, types_in(dataset))):
            return dataset
        if isinstance(structure, Mapped):
            if may_defer and (deferred := self._with_deferred_maps(dataset)) is not None:
                return deferred
            may_defer = False  # the function must get finished samples
        sources = [self._quicker(source, may_defer) for source in structure.sources]
        quicker = with_sources(dataset, sources)
        if quicker is not dataset:
            # Its copy would not follow a change, except to the indexes, which the two share.
            self.watch(dataset, live=[structure.indexes] if isinstance(structure, Gathered) else [])
        return quicker

    def _with_deferred_maps(self, dataset: Any) -> Any:
        """A run of maps of known transforms as one map that defers them, or None."""
        functions: list[Any] = []
        source = dataset
        while isinstance(structure := structure_of(source), Mapped) and len(structure.sources) == 1:
            if not _is_known(structure.function):
                break
            functions.insert(0, structure.function)
            source = unwrapped(structure.sources[0])
        if functions:
            deferring: object = self.deferring(functions)
        elif isinstance(structure, Mapped) and len(structure.sources) == 1 and self.may_defer():
            deferring, source = deferring_form(structure.function), unwrapped(structure.sources[0])
        else:
            deferring = None
        if deferring is None:
            return None
        clone = copy.copy(with_sources(dataset, [self._quicker(source, may_defer=False)]))
        clone.f = deferring
        return clone


@singledispatch
def quicker_copy(dataset: Any, found: Recognition, may_defer: bool) -> Any:
    """A dataset that gives the same samples, or with `may_defer` the same batches, sooner."""
    return dataset


@singledispatch
def deferring_form(function: object) -> Callable[[Any], Any] | None:
    """A function that gives the same batches, as it leaves the end of its work to the collate."""
    return None


def first_key(keys: Any) -> object:
    """The first of some indices, for its type. Those that are not listed come as Python's."""
    is_listed = isinstance(keys, list | tuple | np.ndarray | torch.Tensor) and len(keys)
    return keys[0] if is_listed else 0


def spread_rows(length: int) -> Rows:
    """A few rows from all over a dataset, to compare a fast path on."""
    return np.linspace(0, length - 1, min(length, SAMPLES_COMPARED), dtype=np.intp)


def _has_quicker(cls: type) -> bool:
    import_plugin(cls)
    is_registered = quicker_copy.dispatch(cls) is not quicker_copy.registry[object]
    return is_registered or issubclass(cls, MapView | Node)


def _is_known(function: object) -> bool:
    """Whether a transform, or the last part of one, has a batched form."""
    singles, _ = flattened(function)
    return bool(singles) and why_unknown(singles[-1]) is None
