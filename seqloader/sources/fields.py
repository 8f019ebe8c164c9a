"""One field of every sample, taken from a column where the dataset has one."""

from collections.abc import Iterator, Mapping, Sized
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.compat.library_internals import row_numbers_of
from seqloader.reports import type_name
from seqloader.sources.columns import Source, column_in, select_rows
from seqloader.sources.composites import (
    Forwarded,
    Gathered,
    Joined,
    reads_like,
    structure_of,
    unwrapped,
)
from seqloader.sources.take import stream_samples

_BLOCK = 256
_HUGGING_FACE = "datasets.arrow_dataset", "Dataset"


def values_of(dataset: Any, name: str) -> Any:
    """Each sample's field of that name, as a list or an array."""
    column = _column(dataset, name, False)
    return list(_fields(dataset, name)) if column is None else column


def lengths_of(dataset: Any, name: str) -> Any:
    """Each sample's field of that name if it is a number, and otherwise that field's length."""
    column = _column(dataset, name, True)
    return list(map(_as_length, _fields(dataset, name))) if column is None else column


def samples_of(dataset: Any) -> Iterator[Any]:
    """All the samples in order, read in bulk where the dataset can be."""
    everything = range(len(dataset))
    blocks = (everything[start : start + _BLOCK] for start in everything[::_BLOCK])
    return chain.from_iterable(stream_samples(dataset, block, in_bulk=True) for block in blocks)


def _fields(dataset: Any, name: str) -> Iterator[Any]:
    for index, sample in enumerate(samples_of(dataset)):
        is_mapping = isinstance(sample, Mapping)
        names = list(sample) if is_mapping else getattr(sample, "__match_args__", ())
        if name not in names:
            found = f"Its fields are {list(names)}" if names else f"It is a {type_name(sample)}"
            raise ValueError(
                f"Sample {index} has no field {name!r}. {found}. Name a field that all samples "
                "have, or pass a function of a sample."
            )
        yield sample[name] if is_mapping else getattr(sample, name)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sized) and getattr(value, "ndim", 1) > 0


def _as_length(value: Any) -> Any:
    if _is_sequence(value):
        return len(value)
    return value.item() if isinstance(value, torch.Tensor) else value


def _column(dataset: Any, name: str, as_lengths: bool) -> Any:
    """The field or its lengths, or None if that takes reading the samples."""
    match structure_of(dataset := unwrapped(dataset)):
        case Forwarded([inner]):
            return _column(inner, name, as_lengths)
        case Gathered([inner], _, indexes):
            column = _column(inner, name, as_lengths)
            return None if column is None else _at(column, np.asarray(indexes, np.int64))
        case Joined(parts):
            columns = [_column(part, name, as_lengths) for part in parts if len(part)]
            if any(column is None for column in columns):
                return None
            return [value for column in columns for value in _listed(column)]
    if reads_like(dataset, Source) and len(dataset):
        return _of_source(dataset, name, as_lengths)
    is_arrow = (type(dataset).__module__, type(dataset).__name__) == _HUGGING_FACE
    return _of_arrow(dataset, name, as_lengths) if is_arrow and len(dataset) else None


def _of_source(source: Source, name: str, as_lengths: bool) -> Any:
    if (column := column_in(source, name)) is None:
        return None
    if not _is_sequence(column[0]):
        values = select_rows(column, np.arange(len(column)))
        return values.numpy(force=True) if isinstance(values, torch.Tensor) else values
    if as_lengths and hasattr(source, "lengths"):  # a cache has them as offsets
        return source.lengths(name)
    return list(map(_as_length, samples_of(column)) if as_lengths else samples_of(column))


def _of_arrow(dataset: Any, name: str, as_lengths: bool) -> NDArray[Any] | None:
    import pyarrow as pa  # which the dataset has imported already
    import pyarrow.compute as pc

    is_transformed = dataset.format["type"] == "custom" and name in dataset[0]
    if name not in dataset.column_names or is_transformed:
        return None
    column = dataset.data.column(name)
    is_list = isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    is_text = column.type in (pa.string(), pa.large_string())
    if column.null_count or not (is_list or is_text or pa.types.is_primitive(column.type)):
        return None
    if as_lengths and (is_list or is_text):
        column = pc.call_function("list_value_length" if is_list else "utf8_length", [column])
    values: NDArray[Any] = column.to_numpy()
    numbers = row_numbers_of(dataset)
    return values if numbers is None else values[numbers.to_numpy()]


def _at(column: Any, rows: NDArray[np.int64]) -> Any:
    return column[rows] if isinstance(column, np.ndarray) else [column[n] for n in rows.tolist()]


def _listed(column: Any) -> Any:
    return column.tolist() if isinstance(column, np.ndarray) else column
