"""The private names of the standard library that we use.

They are kept together so that there is one file to check against a new version of Python.
"""

import ctypes
import functools
import marshal
import multiprocessing.process
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from operator import attrgetter
from types import FrameType
from typing import Any

current_frame = sys._getframe
# What multiprocessing signals a started process through, and keeps its `returncode` in.
popen_of = attrgetter("_popen")


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's own attributes, without asking a `__getattr__` that may raise anything."""
    return vars(value) if type(value).__dictoffset__ else {}


def frame_of_thread(identity: int) -> FrameType | None:
    return sys._current_frames().get(identity)


def arguments_of_thread(thread: threading.Thread) -> tuple[Any, ...]:
    """What a running thread's target was called with. One that has ended has none."""
    return tuple(getattr(thread, "_args", ()))


def reset_after_fork(lock: Any) -> None:
    lock._at_fork_reinit()


def forget_child(process: Any) -> None:
    """Keep multiprocessing from terminating a process when this one exits."""
    getattr(multiprocessing.process, "_children", set()).discard(process)


def registered_reducer(cls: type) -> Callable[[Any], Any] | None:
    """What has been registered for `cls` with multiprocessing's pickler."""
    return ForkingPickler._extra_reducers.get(cls)  # type: ignore[attr-defined,no-any-return]


def is_shared_ctype(value: Any) -> bool:
    """Whether a value is a `RawValue` or a `RawArray` of multiprocessing's."""
    is_ctype = isinstance(value, ctypes.Array | ctypes.Structure | ctypes._SimpleCData)
    return is_ctype and hasattr(value, "_wrapper")


@functools.cache
def twin_of(number: int) -> int:
    """A plain int of that value, which `is` tells from any that a program has come by itself.

    Python shares its small ints, but not one that marshal has read in the format for long ones.
    Since 3.14 it shares those too, and only two functions of its C API make another.
    """
    if sys.version_info >= (3, 14) and number < 1 << sys.int_info.bits_per_digit:
        with suppress(AttributeError):
            return _int_from_c(number)
    digits = [number >> shift & 0x7FFF for shift in range(0, number.bit_length(), 15)]
    twin: int = marshal.loads(struct.pack(f"<ci{len(digits)}H", b"l", len(digits), *digits))
    return twin


def _int_from_c(digit: int) -> int:
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_ssize_t)(("_PyLong_New", ctypes.pythonapi))
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_int, ctypes.c_ssize_t, ctypes.c_char_p)
    from_digits = signature(("_PyLong_FromDigits", ctypes.pythonapi))
    digits = digit.to_bytes(sys.int_info.sizeof_digit, sys.byteorder)
    made: int = from_digits(False, 1, digits) if digit else new(0)
    return made
