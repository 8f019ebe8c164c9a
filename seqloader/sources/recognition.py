"""Recognising the datasets that can be read as tables, because no user code would run."""

from array import array as packed_array
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, cast

import numpy as np
import torch

from seqloader.batches.collate import follows_stock_rules
from seqloader.samplers.computed import MOST_STORED
from seqloader.samplers.orders import Order
from seqloader.sources.columns import Source
from seqloader.sources.composites import (
    COMPOSITE_DATASETS,
    Composed,
    Composite,
    Gathered,
    Joined,
    Zipped,
    dissect_dataset,
    reads_like,
    unwrapped,
)
from seqloader.sources.mapped_files import MappedArray
from seqloader.sources.seqtools_views import COMPOSITE_VIEWS, dissect_view
from seqloader.sources.tables import (
    Column,
    GatheredTable,
    JoinedTable,
    Rows,
    Table,
    ZippedTable,
    arrangement,
    array_table,
    is_same_layout,
    tensor_table,
    walk_layout,
)

_COMPOSITES = COMPOSITE_DATASETS + COMPOSITE_VIEWS
_POSITIONAL = (list, tuple, range, packed_array, np.ndarray, torch.Tensor, Order)


def dissect(source: Any) -> Composite | None:
    """What `source` is made of, if it is one of our stages, or seqtools' or torch's equivalent."""
    if isinstance(source, Composed):
        return source.parts()
    if not isinstance(source, _COMPOSITES):  # asked for every batch, so it has to be quick
        return None
    return dissect_dataset(source) or dissect_view(source)


def recognise_table(source: Any, has_own_reader: Callable[[Any], object]) -> Table | None:
    """`source` as a table, if a batch of it is just what the default collate would make."""
    table = _as_table(source, has_own_reader)
    if table is None:
        return None
    types = {p.row_type if isinstance(p, Column) else type(p) for p in walk_layout(table.layout)}
    if types & {np.ndarray, np.memmap, MappedArray}:
        types.add(torch.Tensor)
    return table if follows_stock_rules(types) else None


def as_rows(keys: Any) -> Rows | None:
    """Keys as row numbers, or None if there are none or they are not all integers."""
    if isinstance(keys, range):
        keys = np.arange(keys.start, keys.stop, keys.step)
    elif isinstance(keys, torch.Tensor) and keys.dtype is torch.uint8:
        return None  # torch reads these as masks
    try:
        rows = np.asarray(keys)
    except (TypeError, ValueError, RuntimeError):
        return None
    if rows.ndim != 1 or not len(rows) or rows.dtype.kind not in "iu":
        return None
    return rows.astype(np.intp, copy=False)


def _as_table(source: Any, has_own_reader: Callable[[Any], object]) -> Table | None:
    def all_tables(sources: Sequence[Any]) -> list[Table]:
        tables = [table for each in sources if (table := _as_table(each, has_own_reader))]
        return tables if len(tables) == len(sources) else []

    source = unwrapped(source)
    if has_own_reader(source):
        return None
    if type(source) in (np.ndarray, np.memmap, MappedArray):
        return array_table(source)
    if type(source) is torch.Tensor:
        return tensor_table(source)
    if reads_like(source, Source):
        return cast(Source, source)._table()
    match dissect(source):
        case Gathered(inner, indexes) if tables := all_tables([inner]):
            if isinstance(indexes, Order | range) and len(indexes) > MOST_STORED:
                return GatheredTable(
                    tables[0], indexes.select(None) if isinstance(indexes, Order) else indexes
                )
            # Others, such as a pandas Series, may be indexed by something else than position.
            index = as_rows(indexes) if isinstance(indexes, _POSITIONAL) else None
            return None if index is None else GatheredTable(tables[0], index)
        case Zipped(sources, names) if tables := all_tables(sources):
            if all(table.length == len(source) for table in tables):
                return ZippedTable(tables, arrangement(names))
        case Joined(sources, ends) if tables := all_tables(sources):
            alike = all(is_same_layout(table.layout, tables[0].layout) for table in tables)
            if alike and list(ends) == list(accumulate(table.length for table in tables)):
                return JoinedTable(tables)
    return None
