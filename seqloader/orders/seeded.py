"""Randomness that depends on a seed and on nothing else. Users rely on it never changing.

A short order is a stored permutation. A long one is a keyed bijection that gives the index at any
position by itself, so it takes no memory, and resuming in the middle is a jump.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloader.base.seeding import SeedStream
from seqloader.base.stored import stored_as
from seqloader.orders.order import MAX_STORED, ComputedIndices, Indices, Integers

_ROUNDS = 8


def generator_for(stream: SeedStream, seed: int, *counters: int) -> np.random.Generator:
    """A numpy generator for one use of a seed, such as one sample in one epoch."""
    return np.random.Generator(_bits(stream, seed, counters))


def permutation(length: int, stream: SeedStream, seed: int, *counters: int) -> Integers:
    # numpy promises never to change what `RandomState` draws. It makes no such promise of others.
    order = np.random.RandomState(_bits(stream, seed, counters)).permutation(length)
    return order.astype(np.int64, copy=False)


def shuffled(length: int, seed: int, epoch: int) -> Indices:
    """The order of a seeded loader, of a `ShardSampler` and of a pipeline's shuffle."""
    if length <= MAX_STORED:
        return permutation(length, SeedStream.SHUFFLE, seed, epoch)
    return keyed_permutation(length, seed, epoch)


def keyed_permutation(length: int, seed: int, epoch: int, *counters: int) -> ComputedIndices:
    """A permutation that is computed index by index, and so takes no memory."""
    keys = keys_for(SeedStream.SHUFFLE, seed, epoch, *counters)
    return ComputedIndices(partial(_permute, length, keys), range(length))


def keys_for(stream: SeedStream, seed: int, *counters: int) -> NDArray[np.uint64]:
    """The keys for the rounds of a computed permutation."""
    return _bits(stream, seed, counters).random_raw(_ROUNDS)


def permute_each(
    positions: Integers, lengths: Integers, keys: NDArray[np.uint64], salts: Integers
) -> Integers:
    """Each position through a permutation of its length, which the keys and its salt choose."""
    bits = np.maximum(2, np.frexp(lengths - 1)[1]).astype(np.uint64)
    salted = keys[:, None] + salts.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    values = _encrypt(positions.astype(np.uint64), bits, salted).astype(np.int64)
    outside = np.flatnonzero(values >= lengths)
    while len(outside):
        again = values[outside].astype(np.uint64)
        values[outside] = _encrypt(again, bits[outside], salted[:, outside])
        outside = outside[values[outside] >= lengths[outside]]
    return values


def hashed(values: Integers, key: np.uint64) -> NDArray[np.uint64]:
    """A random number for each value, and never the same for two. It is SplitMix64's."""
    mixed = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + key
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB
    return np.asarray(mixed ^ (mixed >> 31))


@stored_as("keyed_permutation")
def _permute(length: int, keys: NDArray[np.uint64], positions: Integers) -> Integers:
    """Encrypt each position, again and again if need be, until it is in range."""
    bits = max(2, (length - 1).bit_length())
    values = _encrypt(positions.astype(np.uint64), bits, keys)
    outside = np.flatnonzero(values >= length)
    while len(outside):
        values[outside] = _encrypt(values[outside], bits, keys)
        outside = outside[values[outside] >= length]
    return values.astype(np.int64)


def _encrypt(values: NDArray[np.uint64], bits: Any, keys: NDArray[np.uint64]) -> NDArray[Any]:
    """A Feistel network, which is a bijection on numbers of that many bits whatever it mixes in."""
    left_bits, right_bits = bits // 2, bits - bits // 2
    left, right = values >> right_bits, values & ((1 << right_bits) - 1)
    for key in keys:
        mixed = (right + key) * 0xBF58476D1CE4E5B9  # the multipliers are SplitMix64's
        mixed = (mixed ^ (mixed >> 31)) * 0x94D049BB133111EB
        left, right = right, left ^ (mixed >> (64 - left_bits))
        left_bits, right_bits = right_bits, left_bits
    return np.asarray((left << right_bits) | right)


def _bits(stream: SeedStream, seed: int, counters: tuple[int, ...]) -> np.random.PCG64:
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(int(stream), *counters)))
