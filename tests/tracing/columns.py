"""The data of generated datasets. Their source text calls these functions."""

import itertools
import tempfile
from collections import namedtuple

import h5py
import numpy as np

LENGTH = 96
ROWS = LENGTH + 8  # so that short windows fit
Pair = namedtuple("Pair", "first second")
_names = itertools.count()


def awkward_values(dtype):
    if dtype.kind == "b":
        return [True, False]
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        rounded = [value for value in (2**24 + 1, 2**53 + 1, 2**60 + 2**36 + 1) if value < high]
        return [0, low, low + 1, high, high - 1, high // 2 + 1, *([-1] if low else []), *rounded]
    limits = np.finfo(dtype)
    near_ties = [0.5, 2.5, -0.5, 255.5, 1 + 2**-11 + 2**-30, 1 + 2**-8 + 2**-30]
    extremes = [limits.max, limits.min, limits.tiny, limits.smallest_subnormal]
    return [np.nan, np.inf, -np.inf, 0.0, -0.0, *extremes, *near_ties]


def numbers(seed, dtype, shape=(), awkward=()):
    """An array of ordinary values other than 0, with awkward ones in the rows `awkward`."""
    rng, dtype, shape = np.random.default_rng(seed), np.dtype(dtype), (ROWS, *shape)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    values = rng.uniform(1, 100, shape)
    if dtype.kind != "u":
        values *= rng.choice([-1, 1, 1], shape)
    values, rows = values.astype(dtype), list(awkward)
    values[rows] = rng.choice(np.array(awkward_values(dtype), dtype), values[rows].shape)
    return values


def order(seed):
    return np.random.default_rng(seed).permutation(LENGTH)


def words(seed):
    return [f"word {number % 7}" for number in np.random.default_rng(seed).permutation(ROWS)]


def records(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def rare(items, row, change):
    """The items, with `change` applied to one of them."""
    items[row] = change(items[row])
    return items


def mapped(array):
    with tempfile.TemporaryFile() as file:
        result = np.memmap(file, array.dtype, "w+", shape=array.shape)
    result[...] = array
    return result


def hdf5(array):
    file = h5py.File(f"generated {next(_names)}", "w", driver="core", backing_store=False)
    return file.create_dataset("values", data=array)
