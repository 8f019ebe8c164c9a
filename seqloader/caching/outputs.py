"""Turning what a batched function returns into samples, with its token lists as arrays."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch

from seqloader.base.messages import type_name
from seqloader.batches.memory import NUMPY_DTYPES
from seqloader.caching.conversions import snapshot

Dtypes = dict[Any, np.dtype[Any]]  # by field, and under None for all the others

# A mask needs only a byte, and torch's losses refuse any narrower labels.
_USUAL = {None: "int32", "attention_mask": "int8", "special_tokens_mask": "int8", "labels": "int64"}
_ADVICE = "Return a list of samples, or a dict with a list for each field."


def dtypes_from(given: Any) -> Dtypes:
    """The dtype for each field's lists of integers, from one dtype or a dict of them."""
    chosen = given if isinstance(given, Mapping) else {} if given is None else {None: given}
    return {name: _integer_dtype(each) for name, each in {**_USUAL, **chosen}.items()}


def samples_in(result: Any, dtypes: Dtypes) -> list[Any]:
    """Copies of the samples in a list, an iterator, an array or a mapping of columns."""
    if isinstance(result, Mapping):
        result = _rows(result)
    elif not (isinstance(result, list | Iterator) or _is_array(result)):
        # A tuple might be of samples or of columns, and a data frame iterates its names.
        raise TypeError(f"The function returned a {type_name(result)}. {_ADVICE}")
    return _compact([snapshot(_plain(sample)) for sample in result], None, dtypes)


def _integer_dtype(given: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(NUMPY_DTYPES.get(given, given))
        if dtype.kind in "iu":
            return dtype
    except TypeError:
        pass
    raise TypeError(f"dtype must be an integer dtype, or a dict of them by field, not {given!r}")


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 0


def _plain(sample: Any) -> Any:
    """A tokenizer's result for one text as a dict, and any other sample as it is."""
    return dict(sample) if type(sample).__name__ in ("BatchEncoding", "BatchFeature") else sample


def _rows(columns: Mapping[Any, Any]) -> Iterator[dict[Any, Any]]:
    names = list(columns)
    values = [columns[name] for name in names]
    for name, column in zip(names, values, strict=True):
        if not (isinstance(column, list | tuple | range) or _is_array(column)):
            raise TypeError(
                f"The function returned a {type_name(column)} as the column {name!r}. {_ADVICE}"
            )
    if len(set(map(len, values))) > 1:
        found = ", ".join(f"{name!r} has {len(columns[name])}" for name in names)
        raise ValueError(
            f"The function returned columns of different lengths: {found}. Give each column one "
            "value for each sample that comes out, or leave it out."
        )
    return (dict(zip(names, row, strict=True)) for row in zip(*values, strict=True))


def _compact(values: Sequence[Any], name: Any, dtypes: Dtypes) -> list[Any]:
    """One field's values, with arrays for its lists if those hold nothing but integers."""
    values, types = list(values), set(map(type, values))
    if types == {tuple} and len(set(map(len, values))) == 1 and values[0]:
        fields = [_compact(field, name, dtypes) for field in zip(*values, strict=True)]
        return list(zip(*fields, strict=True))
    records = [value for value in values if type(value) is dict]
    for key in dict.fromkeys(chain.from_iterable(records)):
        holders = [record for record in records if key in record]
        field = _compact([record[key] for record in holders], key, dtypes)
        for record, value in zip(holders, field, strict=True):
            record[key] = value
    lists = [value for value in values if type(value) is list]
    if not lists or not set(map(type, chain.from_iterable(lists))) <= {int}:
        return values
    arrays = _as_arrays(lists, name, dtypes.get(name, dtypes[None]))
    return [next(arrays) if type(value) is list else value for value in values]


def _as_arrays(lists: list[list[int]], name: Any, dtype: np.dtype[Any]) -> Iterator[Any]:
    offsets, limits = list(accumulate(map(len, lists), initial=0)), np.iinfo(dtype)
    try:
        flat = np.fromiter(chain.from_iterable(lists), np.int64, offsets[-1])
    except OverflowError:
        flat = np.fromiter(chain.from_iterable(lists), object, offsets[-1])
    for extreme in (flat.min(initial=0), flat.max(initial=0)):
        if not limits.min <= int(extreme) <= limits.max:
            where, cure = (
                ("A sample", "np.int64")
                if name is None
                else (f"The field {name!r}", f"{{{name!r}: np.int64}}")
            )
            raise OverflowError(
                f"{where} holds {extreme}, which does not fit {dtype}. Pass a dtype that it fits, "
                f"as in dtype={cure}."
            )
    flat = flat.astype(dtype)
    return (flat[start:stop] for start, stop in pairwise(offsets))
