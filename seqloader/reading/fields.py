"""One field of every sample, taken from a column where the dataset has one."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import singledispatch
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.arrays.columns import Source, column_in, select_rows
from seqloader.base.dispatch import import_plugin
from seqloader.base.messages import type_name
from seqloader.reading.composites import (
    Forwarded,
    Gathered,
    Joined,
    Zipped,
    reads_like,
    structure_of,
    unwrapped,
)
from seqloader.reading.take import has_registered_reader, stream_samples

_BLOCK = 256


def values_of(dataset: Any, name: str) -> Any:
    """Each sample's field of that name, as a list or an array."""
    column = stored_field(dataset, name, False)
    return list(read_field(samples_of(dataset), name)) if column is None else column


def lengths_of(dataset: Any, name: str) -> Any:
    """Each sample's field of that name if it is a number, and otherwise that field's length."""
    column = stored_field(dataset, name, True)
    if column is None:
        return list(map(as_length, read_field(samples_of(dataset), name)))
    return column


def samples_of(dataset: Any) -> Iterator[Any]:
    """All the samples in order, read in bulk where the dataset can be."""
    everything = range(len(dataset))
    blocks = (everything[start : start + _BLOCK] for start in everything[::_BLOCK])
    return chain.from_iterable(stream_samples(dataset, block, in_bulk=True) for block in blocks)


def read_field(samples: Iterable[Any], name: str) -> Iterator[Any]:
    for index, sample in enumerate(samples):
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


def as_length(value: Any) -> Any:
    if _is_sequence(value):
        return len(value)
    return value.item() if isinstance(value, torch.Tensor) else value


def stored_field(dataset: Any, name: str | None, as_lengths: bool) -> Any:
    """A field or its lengths, or None if that takes a read. With no name, the whole sample's."""
    if has_registered_reader(dataset := unwrapped(dataset)):
        return None
    match structure_of(dataset):
        case Forwarded([inner]):
            return stored_field(inner, name, as_lengths)
        case Gathered([inner], _, indexes) if not hasattr(indexes, "iloc"):  # which goes by label
            column = stored_field(inner, name, as_lengths)
            return None if column is None else _at(column, np.asarray(indexes, np.int64))
        case Zipped(sources, _, names) if names and name in names:
            return stored_field(sources[names.index(name)], None, as_lengths)
        case Joined(parts):
            columns = [stored_field(part, name, as_lengths) for part in parts if len(part)]
            if any(column is None for column in columns):
                return None
            if columns and all(getattr(each, "dtype", None) == np.int64 for each in columns):
                return np.concatenate(columns)
            return [value for column in columns for value in _listed(column)]
    import_plugin(type(dataset))
    return stored_column(dataset, name, as_lengths) if len(dataset) else None


@singledispatch
def stored_column(dataset: Any, name: str | None, as_lengths: bool) -> Any:
    """`stored_field` for a dataset that is neither empty nor a composite."""
    return None


@stored_column.register(Source)
def _of_source(source: Source, name: str | None, as_lengths: bool) -> Any:
    if not reads_like(source, Source):
        return None
    if (column := source if name is None else column_in(source, name)) is None:
        return None
    if isinstance(first := column[0], Mapping):
        return None
    if not _is_sequence(first):
        values = select_rows(column, np.arange(len(column)))
        return values.numpy(force=True) if isinstance(values, torch.Tensor) else values
    if as_lengths and hasattr(source, "lengths"):  # a cache has them as offsets
        return source.lengths() if name is None else source.lengths(name)
    return list(map(as_length, samples_of(column)) if as_lengths else samples_of(column))


def _at(column: Any, rows: NDArray[np.int64]) -> Any:
    return column[rows] if isinstance(column, np.ndarray) else [column[n] for n in rows.tolist()]


def _listed(column: Any) -> Any:
    return column.tolist() if isinstance(column, np.ndarray) else column
