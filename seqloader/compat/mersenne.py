"""The states of Python's and numpy's global generators, saved as the bytes in which they lie.

Their own `getstate` makes a Python integer of each of 624 words, which takes longer than reading
a batch of small samples. Each layout is checked once, and one that differs is left to `getstate`.
"""

import ctypes
import random
import struct
import sys
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

Restore = Callable[[], object]

_WORDS = 624
_BYTES = 4 * (_WORDS + 1)  # with the position in them
_Memory = ctypes.c_char * _BYTES
_NORMAL = struct.Struct("id")  # whether there is one, and its value
_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
_NUMPY: Any = np.random  # whose stubs lack some of its functions


def save_python() -> Restore:
    """What puts `random` back as it is now."""
    if (memory := _memory_of_python()) is None:
        return partial(random.setstate, random.getstate())
    saved, gaussian = memory.raw, _PYTHON.gauss_next

    def restore() -> None:
        memory.raw, _PYTHON.gauss_next = saved, gaussian

    return restore


def save_numpy() -> Restore:
    """What puts `np.random` back as it is now."""
    bits = _NUMPY.get_bit_generator()
    if (memory := _memory_of_numpy(bits)) is None:
        return partial(np.random.set_state, np.random.get_state(legacy=False))
    words, normal = memory
    saved = words.raw, normal.raw

    def restore() -> None:
        if _NUMPY.get_bit_generator() is not bits:
            _NUMPY.set_bit_generator(bits)
        words.raw, normal.raw = saved

    return restore


@cache
def _memory_of_python() -> Any:
    if sys.implementation.name != "cpython":
        return None
    start = object.__basicsize__
    if random.Random.__mro__[1].__basicsize__ < start + _BYTES:
        return None
    memory = _Memory.from_address(id(_PYTHON) + start)
    *key, position = _PYTHON.getstate()[1]
    return memory if memoryview(memory.raw).cast("I").tolist() == [position, *key] else None


@lru_cache(1)
def _memory_of_numpy(bits: Any) -> tuple[Any, Any] | None:
    """The words of a bit generator, and the normal that `np.random` has left over from a pair."""
    if type(bits) is not np.random.MT19937 or (offset := _offset_of_normal()) is None:
        return None
    memory, state = _Memory.from_address(bits.ctypes.state_address), bits.state["state"]
    if memoryview(memory.raw).cast("I").tolist() != [*state["key"].tolist(), state["pos"]]:
        return None
    start = id(_NUMPY.random.__self__) + offset
    return memory, (ctypes.c_char * _NORMAL.size).from_address(start)


def _offset_of_normal() -> int | None:
    if sys.implementation.name != "cpython":
        return None
    probe: Any = np.random.RandomState(0)
    probe.standard_normal()
    body = ctypes.string_at(id(probe), type(probe).__basicsize__)
    offset = body.find(_NORMAL.pack(*probe.get_state()[3:]))
    return None if offset < 0 else offset
