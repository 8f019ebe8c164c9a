"""The private names of the standard library that we use."""

import ctypes
import multiprocessing.process
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from multiprocessing.shared_memory import SharedMemory
from types import FrameType
from typing import Any

current_frame = sys._getframe


def frame_of_thread(identity: int) -> FrameType | None:
    return sys._current_frames().get(identity)


def reset_after_fork(lock: Any) -> None:
    lock._at_fork_reinit()


def forget_child(process: Any) -> None:
    """Keep multiprocessing from terminating a process when this one exits."""
    getattr(multiprocessing.process, "_children", set()).discard(process)


def terminate_by_killing(process: Any) -> None:
    """Have `terminate()` kill a started process. multiprocessing calls it at exit, then waits."""
    process._popen.terminate = process.kill


def set_exit_code(process: Any, code: int) -> None:
    """Tell multiprocessing that a process has ended, when it cannot find out for itself."""
    process._popen.returncode = code


def descriptor_of(memory: SharedMemory) -> int:
    return memory._fd  # type: ignore[attr-defined,no-any-return]


def registered_reducer(cls: type) -> Callable[[Any], Any] | None:
    """What has been registered for `cls` with multiprocessing's pickler."""
    return ForkingPickler._extra_reducers.get(cls)  # type: ignore[attr-defined,no-any-return]


def is_shared_ctype(value: Any) -> bool:
    """Whether a value is a `RawValue` or a `RawArray` of multiprocessing's."""
    is_ctype = isinstance(value, ctypes.Array | ctypes.Structure | ctypes._SimpleCData)
    return is_ctype and hasattr(value, "_wrapper")
