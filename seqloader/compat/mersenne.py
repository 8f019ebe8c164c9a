"""The states of Python's and numpy's global generators, saved as the bytes in which they lie.

Their own `getstate` makes a Python integer of each of 624 words, which takes longer than reading
a batch of small samples. Each layout is checked once, and one that differs is left to `getstate`.
"""

import ctypes
import random
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

Restore = Callable[[], object]

_WORDS = 624
_BYTES = 4 * (_WORDS + 1)  # with the position in them
_Memory = ctypes.c_char * _BYTES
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
    if type(bits) is not np.random.MT19937 or not _numpy_is_as_known():
        return partial(np.random.set_state, np.random.get_state(legacy=False))
    memory = _Memory.from_address(bits.ctypes.state_address)
    saved = memory.raw
    # Normals are made in pairs. One that is left over lies elsewhere, and is given with no draw.
    normal = np.random.standard_normal()
    restore: Restore
    if memory.raw == saved:
        *key, position = memoryview(saved).cast("I").tolist()
        restore = partial(_NUMPY.set_state, ("MT19937", key, position, 1, normal))
    else:

        def restore() -> None:
            _NUMPY.set_bit_generator(bits)  # which drops any normal that is left over
            memory.raw = saved

    restore()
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


@cache
def _numpy_is_as_known() -> bool:
    bits = np.random.MT19937(0)
    state = bits.state["state"]
    words = memoryview(_Memory.from_address(bits.ctypes.state_address).raw).cast("I").tolist()
    return words == [*state["key"].tolist(), state["pos"]]
