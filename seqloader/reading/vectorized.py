"""`vectorized`: a dataset whose own `__getitem__` lets it be read by the batch.

The mark is the user's promise, and is checked on a few samples. A broken promise is an error and
not a refusal, since nothing else would tell them that the mark is wrong.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.base.generators import global_states, random_state_kept
from seqloader.batches.collate import default_collate
from seqloader.batches.containers import children, path_step, rebuild
from seqloader.batches.convert import into_tensors
from seqloader.batches.memory import HEAP, NUMPY_DTYPES, Memory
from seqloader.reading.recognition import Recognition, spread_rows
from seqloader.reading.tables import (
    OBJECTS,
    Column,
    Drawn,
    Layout,
    NotATable,
    Rows,
    Table,
    WrongBatchError,
    assemble,
    check_collates,
    is_flat,
)
from seqloader.reading.take import table_of
from seqloader.reading.transforms import as_row
from seqloader.reading.verification import describe, difference_between

Class = TypeVar("Class", bound=type)

# The attribute of a marked class that holds its `__getitem__`, so that an override shows.
_MARK = "_seqloader_vectorized"


def vectorized(cls: Class) -> Class:
    """Mark a dataset class whose `__getitem__` also takes a numpy array of indices.

    A loader then makes one call for each batch. The result must be like a sample, with one more
    axis in front of each field. It is checked against single reads at the start of each epoch.

    >>> import numpy as np, seqloader
    >>> @vectorized
    ... class Squares:
    ...     def __len__(self):
    ...         return 4
    ...     def __getitem__(self, index):
    ...         return np.arange(4)[index] ** 2
    >>> list(seqloader.DataLoader(Squares(), batch_size=4))
    [tensor([0, 1, 4, 9])]
    """
    if not (isinstance(cls, type) and hasattr(cls, "__getitem__") and hasattr(cls, "__len__")):
        raise TypeError(
            f"vectorized goes on a dataset class that has __getitem__ and __len__, not on {cls!r}."
        )
    setattr(cls, _MARK, cls.__getitem__)
    return cls


@table_of.register(object)
def _table_of_marked(dataset: Any, found: Recognition) -> Table | None:
    cls = type(dataset)
    if getattr(cls, _MARK, None) is not getattr(cls, "__getitem__", cls) or not len(dataset):
        return None
    if getattr(dataset, "__getitems__", None):
        return None
    found.marked.append(cls.__name__)
    return _checked_table(dataset)


def _checked_table(dataset: Any) -> Table:
    """A dataset as a table that reads with arrays. It raises `WrongBatchError` if that differs."""
    with random_state_kept():
        before = global_states()
        rows, samples = _readable_samples(dataset)
        if global_states() != before:
            raise _wrong_batch(
                dataset, "draws random numbers, which would not be the same by the batch"
            )
        expected = default_collate(samples)
        table = _VectorizedTable(dataset, _layout_of(samples[0], expected))
        check_collates(table.layout)
        try:
            batch = table.batch(rows, HEAP)
            table.gives_new_arrays = not _share_memory(dataset[rows.copy()], dataset[rows.copy()])
        except WrongBatchError:
            raise
        except Exception as caught:
            error = caught.__cause__ if isinstance(caught, NotATable) else caught
            raise _wrong_batch(dataset, f"raised {error!r} for an array of indices") from error
    if difference := difference_between(batch, expected):
        raise _wrong_batch(dataset, f"gave {difference}")
    return table


class _VectorizedTable(Table):
    """A dataset that is indexed with an array of rows."""

    is_cheap = False
    gives_new_arrays = False  # rather than fill the same ones again, which have to be copied

    def __init__(self, dataset: Any, layout: Layout) -> None:
        self._dataset = dataset
        self.layout = layout
        self.length = len(dataset)
        self._flat = list((children(layout) or {}).items()) if is_flat(layout) else []

    def batch(self, rows: Rows, memory: Memory) -> Any:
        """The same as through `read`, but sooner for the usual flat tuple or dict of arrays."""
        result, tensors = self._index(rows), []
        may_keep = self.gives_new_arrays and memory is HEAP and len(rows) < self.length
        if type(result) is type(self.layout) and self._flat and len(result) == len(self._flat):
            for key, column in self._flat:
                value = result[key] if type(result) is tuple else result.get(key)
                if type(value) is torch.Tensor and value.is_cpu and value.dtype in NUMPY_DTYPES:
                    value = value.numpy(force=True)
                shape = (len(rows), *column.row_shape)
                if type(value) is not np.ndarray or (value.shape, value.dtype) != (
                    shape,
                    column.dtype,
                ):
                    break
                if not (may_keep and value.flags.owndata and value.flags.carray):
                    value, given = memory.array(shape, column.dtype), value
                    value[...] = given
                tensors.append(torch.from_numpy(value))
            else:
                return (
                    tensors
                    if type(result) is tuple
                    else dict(zip(self.layout, tensors, strict=True))
                )
        return assemble(
            self.layout, self._columns(self.layout, result, len(rows), memory, ""), memory
        )

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        return list(self._columns(self.layout, self._index(rows), len(rows), memory, ""))

    def _index(self, rows: Rows) -> Any:
        try:
            return self._dataset[rows.copy()]  # a copy, as the dataset may change it
        except Exception as error:
            raise NotATable.after(type(self._dataset).__name__, error) from error

    def _columns(
        self, layout: Layout, value: Any, count: int, memory: Memory, path: str
    ) -> Iterator[Any]:
        if isinstance(layout, Column):
            yield self._column(layout, value, count, memory, path)
            return
        parts, found = children(layout) or {}, children(value)
        if found is None or list(found) != list(parts):
            raise self._mismatch(value, path, describe(layout))
        for key, part in parts.items():
            yield from self._columns(part, found[key], count, memory, path + path_step(layout, key))

    def _column(self, column: Column, value: Any, count: int, memory: Memory, path: str) -> Any:
        shape = (count, *column.row_shape)
        if column.dtype is OBJECTS:
            if isinstance(value, list | tuple | np.ndarray) and len(value) == count:
                return np.fromiter(value, OBJECTS, count)
            raise self._mismatch(value, path, f"{count} of {column.row_type.__name__}")
        found = as_row(into_tensors(value) if isinstance(value, np.ndarray) else value)
        if found is None or found[0] != Column(
            torch.Tensor, shape, column.dtype, column.view_dtype
        ):
            dtype = str(column.view_dtype or column.dtype).removeprefix("torch.")
            raise self._mismatch(value, path, f"shape {shape} and dtype {dtype}")
        out = memory.array(shape, column.dtype)  # it may be a view of the dataset's own data
        out[...] = found[1]
        return out

    def _mismatch(self, value: Any, path: str, expected: str) -> WrongBatchError:
        where = path and f" in field {path}"
        gave = f"gave {describe(value)}{where} for an array of indices"
        return _wrong_batch(self._dataset, f"{gave}, but single reads stack to {expected}")


def _share_memory(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray):
        return np.may_share_memory(one, other)
    parts = (children(each) or {} for each in (one, other))
    return any(map(_share_memory, *(each.values() for each in parts)))


def _readable_samples(dataset: Any) -> tuple[Rows, list[Any]]:
    """A few rows and their samples. One that fails will raise its error when its turn comes."""
    samples = {}
    for row in spread_rows(len(dataset)).tolist():
        with suppress(Exception):
            samples[row] = dataset[row]
    if not samples:
        raise NotATable(f"no sample of {type(dataset).__name__} could be read")
    return np.array(list(samples)), list(samples.values())


def _layout_of(sample: Any, batch: Any) -> Layout:
    """The layout of a sample, given a batch of such samples."""
    if (parts := children(sample)) is not None:
        fields = children(batch) or {}
        return rebuild(sample, {key: _layout_of(part, fields[key]) for key, part in parts.items()})
    if (found := as_row(batch)) is None:
        if isinstance(batch, torch.Tensor):
            raise NotATable("a field needs gradients, or is not a plain tensor in CPU memory")
        return Column(type(sample), (), OBJECTS)
    return Column(type(sample), found[0].row_shape[1:], found[0].dtype, found[0].view_dtype)


def _wrong_batch(dataset: Any, fault: str) -> WrongBatchError:
    name = type(dataset).__name__
    return WrongBatchError(
        f"{name} is marked @seqloader.vectorized, but its __getitem__ {fault}. Make it treat each "
        "index on its own, or take the mark off."
    )
