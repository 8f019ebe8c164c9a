"""The lengths that the samplers go by: reading them, checking them, and making them integers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.base.arguments import check_sequence
from seqloader.base.messages import type_name
from seqloader.orders.order import Integers
from seqloader.reading.fields import lengths_of

Key = Callable[[Any], float] | str

# Durations are counted in whole parts of their unit: milliseconds, if they are in seconds.
PARTS_OF_A_UNIT = 1000
_ADVICE = (
    "Pass one number for each sample, or the dataset with key=, as a field's name or a function of "
    "a sample."
)


def checked_lengths(given: Any, key: Key | None) -> NDArray[Any]:
    """Each sample's length: as int64 if all are whole, and otherwise as float64."""
    if isinstance(key, str):
        check_sequence(given, f"key={key!r}")
        given = lengths_of(given, key)
    elif callable(key):
        given = [key(given[index]) for index in range(len(given))]
    elif key is not None:
        raise TypeError(f"key must be a field's name or a function of a sample, not {key!r}")
    try:
        lengths = np.asarray(given.cpu() if isinstance(given, torch.Tensor) else given)
    except ValueError:  # sequences, rather than their lengths
        lengths = np.asarray(None)
    if lengths.ndim != 1 or lengths.dtype.kind not in "iuf":
        what = f"lengths is a {type_name(given)} that is" if key is None else "The lengths are"
        raise ValueError(f"{what} not of numbers. {_ADVICE}")
    if not (is_valid := np.isfinite(lengths) & (lengths >= 0)).all():
        bad = is_valid.argmin()
        raise ValueError(f"lengths has {lengths[bad]} for sample {bad}. {_ADVICE}")
    return lengths.astype(np.int64 if (lengths == np.round(lengths)).all() else np.float64)


def as_integers(lengths: NDArray[Any]) -> Integers:
    """Whole lengths as they are, and durations in parts of their unit, rounded up."""
    if lengths.dtype.kind == "i":
        return lengths
    # The first rounding is of the error in a float, so that 0.1 s is not 101 ms.
    parts: Integers = np.ceil(np.round(lengths * PARTS_OF_A_UNIT, 3)).astype(np.int64)
    return parts


def bucketed(lengths: Integers, tolerance: float) -> Integers:
    """Each length raised to the longest of its bucket, which is at most `tolerance` of it more."""
    distinct, tops = np.unique(lengths), []
    end = len(distinct)
    while end:
        tops.append(distinct[end - 1])
        end = min(end - 1, int(distinct.searchsorted(tops[-1] / (1 + tolerance))))
    ascending = np.array(tops[::-1], np.int64)
    raised: Integers = ascending[ascending.searchsorted(lengths)]
    return raised
