"""A cache's fields of fixed shape as Dask arrays, for `CachedDataset.to_dask`."""

from itertools import count
from typing import Any

import dask.array
import numpy as np
from numpy.typing import NDArray

from seqloader.arrays.columns import Records, Source
from seqloader.caching.cached import fields_as
from seqloader.caching.storage.columns import Fixed, Sequences


@fields_as.register(dask.array.Array)
def _as_dask(root: Source, token: str) -> Any:
    numbers = count()

    def convert(column: Source) -> Any:
        if isinstance(column, Records):
            record = column.map_columns(convert)
            if isinstance(record, dict):
                return {key: field for key, field in record.items() if field is not None}
            return record
        if (values := _fixed_values(column)) is None:
            return None
        chunks = ("auto" if values.size else -1, *[-1] * (values.ndim - 1))
        return dask.array.from_array(_LazyArray(values), chunks, name=f"{token}-{next(numbers)}")

    return convert(root)


def _fixed_values(column: Source) -> NDArray[Any] | None:
    if isinstance(column, Sequences) and isinstance(column.extents, int):
        items = _fixed_values(column.items)
        shape = () if items is None else (len(column), column.extents, *items.shape[1:])
        return None if items is None else items.reshape(shape)
    return column.values if isinstance(column, Fixed) and column.disguised is None else None


class _LazyArray:
    """An array behind a plain object, since Dask would copy a numpy array into its graph."""

    def __init__(self, values: NDArray[Any]) -> None:
        self._values = values
        self.shape, self.dtype, self.ndim = values.shape, values.dtype, values.ndim

    def __getitem__(self, key: Any) -> NDArray[Any]:
        return np.array(self._values[key])
