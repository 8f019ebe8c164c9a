"""The columns that read stored arrays back as the values they were made from.

There is one for each form in a schema, and they nest as the samples do. A read gives copies, so
that editing a sample cannot reach the stored arrays.
"""

import pickle
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.arrays.columns import Records, Source
from seqloader.base.stored import Fields, derived, fields, stored_as
from seqloader.batches.memory import NUMPY_DTYPES, TORCH_DTYPES
from seqloader.orders.order import spans
from seqloader.reading.mapped_files import Adviser, is_mapped
from seqloader.reading.tables import (
    OBJECTS,
    ArrayTable,
    Column,
    FetchedTable,
    NotATable,
    Rows,
    Table,
)


@stored_as("Nones")
class Nones(Source):
    """A column in which every value is None."""

    def __init__(self, length: int) -> None:
        self._length = length

    def _item(self, position: int) -> None:
        return None


@stored_as("Fixed")
class Fixed(Source):
    """Scalars, arrays or tensors of one shape: the rows of one array."""

    _stored = fields("values", "row_type", "disguised")
    _derived = derived("_adviser")

    def __init__(self, values: NDArray[Any], row_type: type, dtype: torch.dtype | None) -> None:
        self.values = values
        self.row_type = row_type
        # A torch dtype that numpy lacks, stored as integers.
        self.disguised = None if dtype in NUMPY_DTYPES else dtype
        self._length = len(values)
        self._adviser = Adviser.of(values)

    def read_rows(self, rows: Rows) -> list[Any]:
        if self._adviser is not None:
            self._adviser.expect(rows)
        block = self.values[rows]
        if self.row_type is torch.Tensor:
            return [_as_tensor(block[n, ...], self.disguised) for n in range(len(rows))]
        if self.row_type is np.ndarray:
            return [block[n, ...] for n in range(len(rows))]
        return list(block) if issubclass(self.row_type, np.generic) else block.tolist()

    def view_row(self, position: int) -> Any:
        if self.row_type is np.ndarray:
            return np.asarray(self.values)[position, ...]
        is_builtin = self.row_type in (bool, int, float)
        return self.values.item(position) if is_builtin else self._item(position)

    def as_table(self) -> Table | None:
        values = np.asarray(self.values)
        if values.dtype not in TORCH_DTYPES or self.row_type is complex:
            return None
        column = Column(self.row_type, values.shape[1:], values.dtype)
        return ArrayTable(values, replace(column, view_dtype=self.disguised), not is_mapped(values))

    def _from_fields(self, fields: Fields) -> None:
        super()._from_fields(fields)
        self._adviser = Adviser.of(self.values)


class _Spans(Source):
    """Values that lie end to end in one flat array."""

    _stored = fields(values="_values", offsets="_offsets")

    def __init__(self, values: NDArray[Any], offsets: NDArray[np.int64]) -> None:
        # Plain arrays are several times quicker to slice.
        self._values, self._offsets = np.asarray(values), np.asarray(offsets)
        self._length = len(offsets) - 1

    def _span(self, position: int) -> NDArray[Any]:
        return self._values[self._offsets.item(position) : self._offsets.item(position + 1)]


@stored_as("Ragged")
class Ragged(_Spans):
    """Arrays or tensors that differ in shape."""

    _stored = fields(shapes="_shapes", dtype="_dtype")

    def __init__(
        self,
        values: NDArray[Any],
        offsets: NDArray[np.int64],
        shapes: NDArray[np.int64] | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(values, offsets)
        self._shapes = shapes
        self._dtype = dtype  # None for numpy arrays

    def _item(self, position: int) -> Any:
        array = self._array(position).copy()
        return array if self._dtype is None else _as_tensor(array, self._dtype)

    def view_row(self, position: int) -> Any:
        return self._array(position) if self._dtype is None else self._item(position)

    def _array(self, position: int) -> NDArray[Any]:
        span = self._span(position)
        return span if self._shapes is None else span.reshape(np.asarray(self._shapes)[position])


@stored_as("Texts")
class Texts(_Spans):
    """Strings or bytes."""

    _stored = fields("row_type")

    def __init__(self, values: Any, offsets: Any, row_type: type) -> None:
        super().__init__(values, offsets)
        self.row_type = row_type

    def _item(self, position: int) -> Any:
        data = self._span(position).tobytes()
        is_str = issubclass(self.row_type, str)
        return self.row_type(data.decode(errors="surrogatepass") if is_str else data)

    def as_table(self) -> Table:
        column = Column(self.row_type, (), OBJECTS)
        return FetchedTable(self._read_objects, column, self._length, not is_mapped(self._values))

    def _read_objects(self, rows: Rows) -> NDArray[Any]:
        try:
            return np.fromiter(self.read_rows(rows), OBJECTS, len(rows))
        except UnicodeDecodeError as error:  # in a damaged file
            raise NotATable.after("decoding some text", error) from error


@stored_as("Pickles")
class Pickles(_Spans):
    """Objects of any other type, each unpickled when it is read."""

    def _item(self, position: int) -> Any:
        return pickle.loads(self._span(position).data)


@stored_as("Sequences")
class Sequences(Source):
    """Lists or tuples. `extents` are their offsets in `items`, or the length that all have."""

    _stored = fields("items", "extents", cls="_cls")

    def __init__(self, items: Source, extents: int | NDArray[np.int64], cls: Any, length: int):
        self.items = items
        self.extents = extents
        self._cls = cls
        self._length = length

    def read_rows(self, rows: Rows) -> list[Any]:
        if isinstance(self.extents, int):
            starts, lengths = rows * self.extents, np.full(len(rows), self.extents)
        else:
            starts = self.extents[rows]
            lengths = self.extents[rows + 1] - starts
        items = iter(self.items.read_rows(spans(starts, lengths)))
        return [self._cls(islice(items, length)) for length in lengths.tolist()]

    def as_table(self) -> Table | None:
        items, step = self.items, self.extents
        if not (isinstance(step, int) and isinstance(items, Fixed)):
            return None
        columns = [
            Fixed(items.values[n::step], items.row_type, items.disguised) for n in range(step)
        ]
        return Records(columns, self._cls, self._length).as_table()


@stored_as("Union")
class Union(Source):
    """Values of several kinds: value i is value `places[i]` of variant `tags[i]`."""

    _stored = fields(variants="_variants", tags="_tags", places="_places")

    def __init__(self, variants: Sequence[Source], tags: Any, places: Any) -> None:
        self._variants = variants
        self._tags = tags
        self._places = places
        self._length = len(tags)

    def read_rows(self, rows: Rows) -> list[Any]:
        tags, places = self._tags[rows], self._places[rows]
        found = {
            t: iter(self._variants[t].read_rows(places[tags == t])) for t in set(tags.tolist())
        }
        return [next(found[tag]) for tag in tags.tolist()]


def _as_tensor(array: NDArray[Any], dtype: torch.dtype | None) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor if dtype is None or dtype is tensor.dtype else tensor.view(dtype)
