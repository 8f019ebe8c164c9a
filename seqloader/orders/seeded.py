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
# The multipliers are SplitMix64's. As arrays, they need no converting at each use.
_FIRST_MULTIPLIER = np.array(0xBF58476D1CE4E5B9, np.uint64)
_SECOND_MULTIPLIER = np.array(0x94D049BB133111EB, np.uint64)
_FOLD = np.array(31, np.uint64)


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
    bits, salted = _bits_for(lengths).astype(np.uint64), _salted(keys, salts)
    values = _encrypt(positions.astype(np.uint64), bits, salted).astype(np.int64)
    outside = np.flatnonzero(values >= lengths)
    while len(outside):
        again = values[outside].astype(np.uint64)
        values[outside] = _encrypt(again, bits[outside], salted[:, outside])
        outside = outside[values[outside] >= lengths[outside]]
    return values


class Permutations:
    """What `permute_each` computes, for many positions in a few permutations.

    A round depends only on one half of a number, so it is a table of about the square root of the
    length. Both halves carry their permutation's number above their own bits, and so index one
    table that holds all the permutations.
    """

    def __init__(self, lengths: Integers, keys: NDArray[np.uint64], salts: Integers) -> None:
        bits, self._half = _bits_for(lengths), self.half_bits(lengths)
        self._right_bits = bits - bits // 2
        halves, salted = np.arange(1 << self._half), _salted(keys, salts)
        widths = np.resize([bits // 2, self._right_bits], salted.shape)
        rounds = _mixed(halves.astype(np.uint64), salted[..., None])
        rounds >>= (64 - widths).astype(np.uint64)[..., None]
        self._rounds = list(rounds.view(np.int64).reshape(_ROUNDS, -1))
        # For each left half: what to add to a right half to get the number, and where that ends.
        numbers = np.arange(len(lengths))[:, None] << self._half
        bases = (halves << self._right_bits[:, None]) - numbers
        self._bases, self._limits = bases.ravel(), (lengths[:, None] - bases).ravel()

    @staticmethod
    def half_bits(lengths: Integers) -> int:
        """The bits of the longest half. The tables have a row of that many for each length."""
        return (max(2, (int(lengths.max()) - 1).bit_length()) + 1) // 2

    def __call__(self, positions: Integers, numbers: Integers) -> Integers:
        """Each position through the permutation of that number."""
        left = (positions >> self._right_bits.take(numbers)) + (numbers << self._half)
        right = positions - self._bases.take(left)
        outside = self._encrypt(left, right)
        while len(outside):
            its_left, its_right = left.take(outside), right.take(outside)
            still = self._encrypt(its_left, its_right)
            left[outside], right[outside] = its_left, its_right
            outside = outside.take(still)
        right += self._bases.take(left)
        return right

    def _encrypt(self, left: Integers, right: Integers) -> Integers:
        """Change the halves in place, and say which numbers are now out of range."""
        for table in self._rounds:
            left ^= table.take(right, None, None, "wrap")  # the mode that checks least
            left, right = right, left
        return (right >= self._limits.take(left, None, None, "wrap")).nonzero()[0]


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
    shift, next_shift = 64 - left_bits, 64 - right_bits
    for key in keys:
        mixed = _mixed(right, key)
        mixed >>= shift
        left ^= mixed
        left, right, shift, next_shift = right, left, next_shift, shift
    return np.asarray((left << right_bits) | right)


def _mixed(halves: NDArray[np.uint64], keys: Any) -> NDArray[np.uint64]:
    """One round's function, whose top bits are used."""
    mixed: NDArray[np.uint64] = halves + keys
    mixed *= _FIRST_MULTIPLIER
    mixed ^= mixed >> _FOLD
    mixed *= _SECOND_MULTIPLIER
    return mixed


def _bits_for(lengths: Integers) -> Integers:
    return np.asarray(np.maximum(2, np.frexp(lengths - 1)[1]), np.int64)


def _salted(keys: NDArray[np.uint64], salts: Integers) -> NDArray[np.uint64]:
    return keys[:, None] + salts.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def _bits(stream: SeedStream, seed: int, counters: tuple[int, ...]) -> np.random.PCG64:
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(int(stream), *counters)))
