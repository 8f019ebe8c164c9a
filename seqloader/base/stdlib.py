"""The private names of the standard library that we use.

They are kept together so that there is one file to check against a new version of Python.
"""

import ctypes
import multiprocessing.process
import sys
import threading
from collections.abc import Callable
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
