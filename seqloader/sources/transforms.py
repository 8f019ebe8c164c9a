"""Transforms by the batch, which let a read by column go on through a map."""

from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

from seqloader.batches.containers import children
from seqloader.batches.dispatch import import_plugin
from seqloader.batches.memory import HEAP, Memory
from seqloader.reports import name_of
from seqloader.sources.tables import Column, NotATable, Rows, Table

_SAMPLES_COMPARED = 2


class Step(NamedTuple):
    """One operation on a whole batch of a column."""

    name: str  # of the transform
    column: Column  # what a row is afterwards
    apply: Callable[[NDArray[Any], Memory], NDArray[Any]]
    in_place: bool = False  # whether it returns the memory that it was given


@singledispatch
def batched_form(transform: Any, column: Column) -> list[Step]:
    """The steps that do to a batch of `column` exactly what `transform` does to each row.

    It raises `NotATable` for a transform that has none.
    """
    raise NotATable(f"{name_of(transform)} runs on each sample")


class TransformedTable(Table):
    """One column, with some steps applied to each batch of it."""

    is_cheap = False

    def __init__(self, table: Table, steps: Sequence[Step]) -> None:
        self._table = table
        self._steps = steps
        self.layout = steps[-1].column
        self.length = table.length
        self.transforms = [*table.transforms, *(step.name for step in steps)]
        # Only the last step that makes a new array needs the batch's own memory.
        self._last_copy = max((n for n, step in enumerate(steps) if not step.in_place), default=-1)

    def read(self, rows: Rows, memory: Memory) -> list[NDArray[Any]]:
        [batch] = self._table.read(rows, memory if self._last_copy < 0 else HEAP)
        for number, step in enumerate(self._steps):
            batch = step.apply(batch, memory if number == self._last_copy else HEAP)
        return [batch]


def steps_of(transform: Any, column: Column) -> list[Step]:
    """`batched_form`, once the handlers for the transform's library have been registered."""
    import_plugin(type(transform))
    return batched_form(transform, column)


def transformed_table(table: Table, transform: Any) -> Table:
    steps = [] if transform is None else steps_of(transform, table.layout)
    return TransformedTable(table, steps) if steps else table


def mapped_table(tables: Sequence[Table], function: Any, dataset: Any, label: str) -> Table:
    """The table of `dataset`, which maps `function` over the rows of `tables`."""
    import_plugin(type(function))
    is_known = batched_form.dispatch(type(function)) is not batched_form.registry[object]
    if not (is_known and len(tables) == 1 and isinstance(tables[0].layout, Column)):
        raise NotATable(f"{label} runs on each sample")
    return verified(transformed_table(tables[0], function), dataset, label)


def verified(table: Table, dataset: Any, label: str) -> Table:
    """`table`, once a few of its rows have proved to be what `dataset` gives.

    That guards against a version of a library that computes something else.
    """
    rows = np.linspace(0, table.length - 1, min(table.length, _SAMPLES_COMPARED), dtype=np.intp)
    try:
        expected = default_collate([dataset[row] for row in rows.tolist()])
        is_same = _is_same(table.batch(rows, HEAP), expected)
    except Exception as error:  # reading by sample will raise it, at the right time
        raise NotATable(f"reading and stacking samples of {label} raised {error!r}") from None
    if not is_same:
        raise NotATable(f"a batch of {label} came out other than its samples do one by one")
    return table


def _is_same(ours: Any, theirs: Any) -> bool:
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, torch.Tensor):
        is_alike = (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        return is_alike and torch.equal(ours, theirs)
    parts, their_parts = children(ours), children(theirs)
    if parts is None or their_parts is None:
        return bool(ours == theirs)
    return list(parts) == list(their_parts) and all(
        map(_is_same, parts.values(), their_parts.values())
    )
