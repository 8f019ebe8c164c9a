"""What lies behind other libraries' handles: a file, a server, or nothing that matters.

An open database or a memory map keeps no path that a fingerprint would see, so this asks it for its
file. A client of a server reads data that no fingerprint can cover, so it is found in order to be
refused. Libraries are known by their names, and none is imported.
"""

import io
import mmap
import os
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import numpy as np

_NETCDF_CLASSES = ("Dataset", "Group", "Variable")
# The packages whose objects hold no data of their own, such as locks, pools and progress bars.
_PLUMBING = {"threading", "concurrent", "logging", "tqdm", "filelock", "weakref"}
_STATELESS = {
    "_thread",
    "_queue",
    "_contextvars",
    "_multiprocessing",
    "_abc",
    "_json",
    "pybind11_builtins",
}
_STATELESS_BUILTINS = ("PyCapsule", "_descriptor", "instancemethod", "frame", "traceback")


def flush(handle: Any) -> None:
    """Write out edits that a library holds back, which have not changed the file's time yet."""
    if is_in_hdf5_file(handle) and handle and handle.file.mode != "r":
        handle.file.flush()
    elif is_netcdf(handle):
        with suppress(RuntimeError, OSError):  # it is closed, or read-only
            _group_of(handle).sync()


def files_behind(handle: Any) -> list[str]:
    """The files of a netCDF object, an LMDB environment, a virtual HDF5 dataset or a map."""
    cls = type(handle)
    if issubclass(cls, mmap.mmap) and not handle.closed:
        return _files_mapped_at(np.frombuffer(handle, np.uint8).ctypes.data)
    if is_netcdf(handle):
        return [_group_of(handle).filepath()] if _group_of(handle).isopen() else []
    if cls.__name__ == "Environment" and hasattr(cls, "reader_check"):  # it names no module
        with suppress(Exception):  # it is closed
            path = handle.path()
            return [os.path.join(path, "data.mdb") if os.path.isdir(path) else path]
    if is_in_hdf5_file(handle) and handle and getattr(handle, "is_virtual", False):
        folder = os.path.dirname(handle.file.filename)
        names = sorted({source.file_name for source in handle.virtual_sources()} - {"."})
        return [path for name in names for path in (os.path.join(folder, name), name)]
    return []


def databases_of(handle: sqlite3.Connection | sqlite3.Cursor) -> Iterator[tuple[str, str | bytes]]:
    """Each database of a connection by name: its file's path, or the contents that no file has."""
    connection = handle.connection if isinstance(handle, sqlite3.Cursor) else handle
    try:
        is_unsaved = connection.in_transaction
    except sqlite3.ProgrammingError:  # it is closed
        return
    with closing(sqlite3.Cursor(connection)) as cursor:  # without the user's row factory
        for _, *texts in cursor.execute("pragma database_list").fetchall():
            name, path = map(os.fsdecode, texts)
            if path and not is_unsaved:
                yield name, path
            elif cursor.execute(f'pragma "{name}".page_count').fetchone()[0]:
                yield name, connection.serialize(name=name)


def is_accounted_for(value: Any) -> bool:
    """Whether nothing that it hides can change a sample, unless a file that it names changes."""
    cls = type(value)
    if str(cls.__module__).partition(".")[0] in _PLUMBING or files_behind(value):
        return True
    return is_netcdf(value) or (
        issubclass(cls, io.IOBase)
        and (value.closed or value in (sys.stdout, sys.stderr) or not value.readable())
    )


def is_opaque(value: Any) -> bool:
    """Whether an object that cannot be pickled has state that its attributes do not show."""
    cls = type(value)
    if cls.__module__ in _STATELESS or cls.__name__.endswith(_STATELESS_BUILTINS):
        return False
    constructors = [vars(base).get("__new__") for base in cls.__mro__[:-1]]
    is_native = any(each and not isinstance(each, staticmethod) for each in constructors)
    return is_native or not cls.__dictoffset__


def is_within_lmdb(cls: type) -> bool:
    """Whether it is a class of LMDB's whose objects do not lead back to their environment."""
    is_lmdbs = cls.__module__ in ("builtins", "lmdb", "lmdb.cffi")
    return is_lmdbs and cls.__name__ in ("Transaction", "Cursor", "_Database", "Environment")


def is_in_hdf5_file(value: Any) -> bool:
    return str(type(value).__module__).startswith("h5py.") and hasattr(value, "file")


def is_netcdf(value: Any) -> bool:
    cls = type(value)
    return str(cls.__module__).startswith("netCDF4") and cls.__name__ in _NETCDF_CLASSES


def _group_of(handle: Any) -> Any:
    return handle.group() if type(handle).__name__ == "Variable" else handle


def _files_mapped_at(address: int) -> list[str]:
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:  # only Linux tells
        for span, *_, path in (line.rstrip(b"\n").split(maxsplit=5) for line in maps):
            start, stop = (int(each, 16) for each in span.split(b"-"))
            if start <= address < stop and path.startswith(b"/") and os.path.isfile(path):
                return [os.fsdecode(path)]
    return []
