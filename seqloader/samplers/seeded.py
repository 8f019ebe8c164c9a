"""Randomness that depends on a seed and on nothing else."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray


class Purpose(IntEnum):
    """Keeps apart the streams of stages with one seed. Changing a value changes users' orders."""

    SHUFFLE = 0
    SPLIT = 1
    MIX = 2
    SAMPLE = 3
    CHUNKS = 4
    LENGTHS = 5


def generator_for(purpose: Purpose, seed: int, *counters: int) -> np.random.Generator:
    return np.random.Generator(_bits(purpose, seed, counters))


def permutation(length: int, purpose: Purpose, seed: int, *counters: int) -> NDArray[np.int64]:
    # numpy promises never to change what `RandomState` draws. It makes no such promise of others.
    order = np.random.RandomState(_bits(purpose, seed, counters)).permutation(length)
    return order.astype(np.int64, copy=False)


def _bits(purpose: Purpose, seed: int, counters: tuple[int, ...]) -> np.random.PCG64:
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(int(purpose), *counters)))
