"""The calls that differ between Linux, macOS and Windows, and between builds of Python.

They cover private folders, file locks, shared memory, pipes and the ends of processes. A function
that only some systems can serve says what it does on the others, or exists only where it is used.
"""

import ctypes
import functools
import mmap
import multiprocessing.context
import multiprocessing.reduction
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")


def make_private_folder(path: Path) -> None:
    """Create a folder and its missing parents, for their owner alone.

    What is cached there may come from files that others cannot read. A folder that exists keeps
    its mode, which is how a user shares one.
    """
    for folder in [*reversed(path.parents), path]:
        if not folder.is_dir():
            folder.mkdir(0o700, exist_ok=True)


def mapped_for_writing() -> set[str]:
    """The real paths of the files that this process can edit through a map. Only Linux tells."""
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        lines = (line.rstrip(b"\n").split(maxsplit=5) for line in maps)
        return {os.fsdecode(line[-1]) for line in lines if line[1].startswith(b"rw-s")}
    return set()


def open_unnamed_memory() -> int:
    """The descriptor of some POSIX shared memory, which is empty and has lost its name."""
    # `SharedMemory` would take the resource tracker's lock, which a fork can inherit while held.
    import _posixshmem  # type: ignore[import-not-found]

    name = f"/psm_{os.urandom(8).hex()}"  # macOS allows 31 characters
    descriptor: int = _posixshmem.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    _posixshmem.shm_unlink(name)
    return descriptor


def remove_openmp_files(process_id: int) -> None:
    """Delete the file by which LLVM's and Intel's OpenMP mark a process until its full exit."""
    if sys.platform == "linux":
        for ending in ("", f"_{os.getuid()}"):
            with suppress(OSError):
                os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{process_id}{ending}")


def try_lock(file: Any, shared: bool) -> bool:
    """Lock an open file until it is closed and unmapped. Windows guards such a file by itself."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def when_not_in_use(action: Callable[[], Result]) -> Result:
    """Read, replace or delete a file, which Windows refuses while another process is at it."""
    for _ in range(100 if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            return action()
        time.sleep(0.02)
    return action()


if sys.platform == "win32":
    import _winapi
    import msvcrt

    def map_named_memory(
        token: bytes, size: int, exists: bool, access: int = mmap.ACCESS_WRITE
    ) -> mmap.mmap:
        """Map memory that lasts, and has its name, for as long as any process has it mapped."""
        name = f"seqloader-{token.hex()}"
        if not exists:
            return mmap.mmap(-1, size, name)
        # By itself, `mmap` would make new memory full of zeros if the old had gone.
        handle = _winapi.OpenFileMapping(_winapi.FILE_MAP_READ, False, name)
        try:
            return mmap.mmap(-1, size, name, access)
        finally:
            _winapi.CloseHandle(handle)

    class InheritedSocket:
        """A socket that pickles for the process being started, without multiprocessing's server."""

        def __init__(self, connection: socket.socket) -> None:
            self._connection = connection

        def __reduce__(self) -> tuple[Any, ...]:
            child: Any = multiprocessing.context.get_spawning_popen()
            return socket.fromshare, (self._connection.share(child.pid),)

    def nonblocking_descriptor(pipe: Any) -> int:
        """A descriptor that writes to a pipe of multiprocessing's, and drops what does not fit."""
        no_wait = 1
        _winapi.SetNamedPipeHandleState(pipe.fileno(), no_wait, None, None)
        handle = multiprocessing.reduction.duplicate(pipe.fileno())
        return msvcrt.open_osfhandle(handle, os.O_WRONLY | os.O_NOINHERIT)

    def read_pipe(pipe: Any) -> bytes:
        """Some of what was written through `nonblocking_descriptor`."""
        chunk: bytes = pipe.recv_bytes()
        return chunk

    def kill_at_our_end(process: Any) -> None:
        """Have Windows kill a process when this one ends, however it ends."""
        _kernel32().AssignProcessToJobObject(_job(), ctypes.c_void_p(process.sentinel))

    @functools.cache
    def _job() -> ctypes.c_void_p:
        """A job object whose one handle is never closed, and which takes in no grandchildren."""
        kill_on_close, silent_breakaway, extended_limits = 0x2000, 0x1000, 9
        job = ctypes.c_void_p(_kernel32().CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * 36)()  # a JOBOBJECT_EXTENDED_LIMIT_INFORMATION, on 64 bits
        limits[4] = kill_on_close | silent_breakaway
        _kernel32().SetInformationJobObject(job, extended_limits, limits, ctypes.sizeof(limits))
        return job

    @functools.cache
    def _kernel32() -> Any:
        library = ctypes.WinDLL("kernel32")
        library.CreateJobObjectW.restype = ctypes.c_void_p
        return library

else:

    def nonblocking_descriptor(pipe: Any) -> int:
        """A descriptor that writes to a pipe of multiprocessing's, and drops what does not fit."""
        descriptor: int = pipe.fileno()
        os.set_blocking(descriptor, False)
        return descriptor

    def read_pipe(pipe: Any) -> bytes:
        """Some of what was written through `nonblocking_descriptor`."""
        return os.read(pipe.fileno(), 1 << 16)
