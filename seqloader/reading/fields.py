"""One field of every sample, or its lengths, for the splits, the samplers and the packing.

Reading every sample takes long, so a dataset that stores the field apart registers with
`stored_column`, and composites route to that. Otherwise the samples are read.
"""

from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import singledispatch
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Subset

from seqloader.base.dispatch import import_plugin
from seqloader.base.messages import type_name
from seqloader.reading.composites import (
    PASSING,
    Joined,
    Wrapper,
    Zipped,
    may_be_composite,
    structure_of,
    types_in,
    unwrapped,
)
from seqloader.reading.take import has_registered_reader, stream_samples

_BLOCK = 256
_AS_THEY_ARE = (*PASSING, Zipped)  # the composites that change no field of a sample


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


def given_lengths(given: Any) -> NDArray[Any] | None:
    """The lengths that a user has passed, as an array, or None if they are not a row of numbers."""
    try:
        lengths = np.asarray(given.cpu() if isinstance(given, torch.Tensor) else given)
    except ValueError:  # sequences, rather than their lengths
        return None
    return lengths if lengths.ndim == 1 and lengths.dtype.kind in "iuf" else None


def samples_of(dataset: Any) -> Iterator[Any]:
    """All the samples in order, read many at a time where the dataset has a `__getitems__`."""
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


def has_length(value: object) -> bool:
    """Whether it is a sequence or text, rather than one number."""
    return isinstance(value, Sized) and getattr(value, "ndim", 1) > 0


def as_length(value: Any) -> Any:
    """A number as it is, and anything else's length."""
    if has_length(value):
        return len(value)
    return value.item() if isinstance(value, torch.Tensor) else value


def stored_field(dataset: Any, name: str | None, as_lengths: bool) -> Any:
    """A field or its lengths, or None if that takes a read. With no name, the whole sample's."""
    if has_registered_reader(dataset := unwrapped(dataset)):
        return None
    structure = structure_of(dataset)
    if isinstance(structure, Zipped) and structure.names and name in structure.names:
        return stored_field(structure.sources[structure.names.index(name)], None, as_lengths)
    if isinstance(structure, PASSING):
        columns = []
        for number, positions, places in structure.route_rows(None):
            if places is not None and not places:
                continue
            if hasattr(positions, "iloc"):  # which goes by label
                return None
            if (column := stored_field(structure.sources[number], name, as_lengths)) is None:
                return None
            columns.append(column if positions is None else _at(column, positions))
        return _end_to_end(columns) if isinstance(structure, Joined) else columns[0]
    import_plugin(type(dataset))
    return stored_column(dataset, name, as_lengths) if len(dataset) else None


@singledispatch
def stored_column(dataset: Any, name: str | None, as_lengths: bool) -> Any:
    """`stored_field` for a dataset that is neither empty nor a composite."""
    return None


def check_complete(dataset: Any) -> None:
    """Raise if a table that is collated as it is has missing values that no tensor can hold.

    That is found before the first batch, and not at whichever batch happens to meet one.
    """
    types = types_in(dataset)
    found: dict[type, list[object]] = {cls: [] for cls in types if keeps_columns(cls)}
    composites, unvisited = set(filter(may_be_composite, types)), [dataset] if found else []
    while unvisited:
        if (cls := type(part := unvisited.pop())) in found:
            found[cls].append(part)
        elif cls is Subset:  # which spares a description of each, as there may be thousands
            unvisited.append(part.dataset)
        elif cls in composites:
            structure = structure_of(part)
            if structure and (isinstance(part, Wrapper) or isinstance(structure, _AS_THEY_ARE)):
                unvisited += reversed(structure.sources)
    for parts in filter(None, found.values()):
        check_columns(*parts)


@singledispatch
def check_columns(*datasets: object) -> None:
    """`check_complete` for datasets of one class. Ours that may hold a table's columns register."""


def keeps_columns(cls: type) -> bool:
    """Whether it is a dataset of ours that may hold the columns of a table."""
    return check_columns.dispatch(cls) is not check_columns.registry[object]


@singledispatch
def stored_zone(dataset: object, name: str) -> str | None:
    """The time zone that a table gives a field, whose values we have in UTC."""
    return None


def _at(column: Any, positions: Any) -> Any:
    rows = np.asarray(positions, np.int64)
    return column[rows] if isinstance(column, np.ndarray) else [column[n] for n in rows.tolist()]


def _end_to_end(columns: list[Any]) -> Any:
    if columns and all(getattr(each, "dtype", None) == np.int64 for each in columns):
        return np.concatenate(columns)
    lists = (each.tolist() if isinstance(each, np.ndarray) else each for each in columns)
    return list(chain.from_iterable(lists))
