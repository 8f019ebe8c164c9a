"""The files behind other libraries' handles, which keep no path that a fingerprint would see."""

import os
from contextlib import suppress
from typing import Any

_NETCDF_CLASSES = ("Dataset", "Group", "Variable")


def flush(handle: Any) -> None:
    """Write out edits that a library holds back, which have not changed the file's time yet."""
    if is_in_hdf5_file(handle) and handle and handle.file.mode != "r":
        handle.file.flush()
    elif is_netcdf(handle):
        with suppress(RuntimeError, OSError):  # it is closed, or read-only
            _group_of(handle).sync()


def files_behind(handle: Any) -> list[str]:
    """The files of a netCDF object, an LMDB environment or a virtual HDF5 dataset."""
    cls = type(handle)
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


def is_in_hdf5_file(value: Any) -> bool:
    return str(type(value).__module__).startswith("h5py.") and hasattr(value, "file")


def is_netcdf(value: Any) -> bool:
    cls = type(value)
    return str(cls.__module__).startswith("netCDF4") and cls.__name__ in _NETCDF_CLASSES


def _group_of(handle: Any) -> Any:
    return handle.group() if type(handle).__name__ == "Variable" else handle
