"""`open_array`: mapping a `.npy`, `.npz` or raw file, once it is known to be what it claims."""

import io
import math
import operator
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from tokenize import TokenError
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import DTypeLike, NDArray

from seqloader.base.stored import stored_as
from seqloader.reading.mapped_files import MAX_HEADER, MappedArray

_ZIP_ENTRY = struct.Struct("<26xHH")  # a member's header, up to the sizes of its name and extras


class _Contents(NamedTuple):
    """The layout of the array in a file."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int = 0
    is_fortran: bool = False


def open_array(
    path: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    shape: int | Sequence[int] | None = None,
) -> Any:
    """Map a file as a read-only numpy array, which is read on demand and is pickled by its path.

    A `.npz` archive gives a mapping of its arrays by name. A compressed one cannot be mapped, and
    is read into memory when it is first looked up.

    Args:
        path: a `.npy`, `.npz` or raw binary file. Its contents decide which, not its name.
        dtype: that of a raw file's elements.
        shape: that of a raw file, in C order. The first dimension may be -1, as it is by default.
    """
    path = os.path.expanduser(os.fsdecode(path))
    wanted_dtype = None if dtype is None else np.dtype(dtype)
    wanted_shape = None if shape is None else _as_shape(shape)
    with open(path, "rb") as file:
        size, magic = os.fstat(file.fileno()).st_size, file.read(len(npy.MAGIC_PREFIX))
        if magic == npy.MAGIC_PREFIX:
            contents = _read_header(file, path)
            _check_agrees(path, contents, wanted_dtype, wanted_shape)
        elif magic.startswith(b"PK") and (wanted_dtype is None or zipfile.is_zipfile(file)):
            if dtype is not None or shape is not None:
                raise ValueError(
                    f"{path} is a zip archive, such as a .npz file. Leave out dtype= and shape=, "
                    "which are for raw files."
                )
            return _Archive(os.path.abspath(path))
        else:
            contents = _raw_contents(path, size, wanted_dtype, wanted_shape or (-1,))
        _check_size(path, size, contents)
        return _mapped(file, contents)


@stored_as("Archive")
class _Archive(Mapping[str, NDArray[Any]]):
    """The arrays of a `.npz` file, each opened when it is first looked up."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._opened: dict[str, NDArray[Any]] = {}
        with _unzipping(path), zipfile.ZipFile(path) as archive:
            self._names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
        if not self._names:
            raise ValueError(f"{path} is a zip archive with no arrays. Write it with np.savez().")

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._opened:
            if name not in self:
                raise KeyError(f"{self._path} has no array {name!r}. Choose from {self._names}.")
            self._opened[name] = _open_member(self._path, f"{name}.npy")
        return self._opened[name]

    def __repr__(self) -> str:
        return f"<{', '.join(self)} in {self._path}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _Archive, (self._path,)


def _open_member(path: str, name: str) -> NDArray[Any]:
    with _unzipping(path), open(path, "rb") as file, zipfile.ZipFile(file) as archive:
        entry, label = archive.getinfo(name), f"{name} in {path}"
        with archive.open(entry) as member:
            contents = _read_header(member, label)
            _check_size(label, entry.file_size, contents)
            if entry.compress_type != zipfile.ZIP_STORED:
                member.seek(0)
                return _read_only(npy.read_array(member, max_header_size=MAX_HEADER))
        file.seek(entry.header_offset)
        start = sum(_ZIP_ENTRY.unpack(file.read(_ZIP_ENTRY.size))) + file.tell()
        return _mapped(file, contents._replace(offset=start + contents.offset))


@contextmanager
def _unzipping(path: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(
            f"{path} is a zip archive that is truncated or damaged ({error}). Copy or save the "
            "file again."
        ) from None


def _mapped(file: BinaryIO, contents: _Contents) -> NDArray[Any]:
    if not math.prod(contents.shape) * contents.dtype.itemsize:  # nothing to map
        return _read_only(np.empty(contents.shape, contents.dtype))
    order: Any = "F" if contents.is_fortran else "C"
    return MappedArray(file, contents.dtype, "r", contents.offset, contents.shape, order)


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    array.flags.writeable = False
    return array


def _as_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if np.ndim(shape) else [shape]))
    except TypeError:
        sizes = ()
    if not sizes or sizes[0] < -1 or any(size < 0 for size in sizes[1:]):
        raise ValueError(
            f"shape must be integers, of which only the first may be -1, not {shape!r}"
        )
    return sizes


def _read_header(file: IO[bytes], path: str) -> _Contents:
    try:
        file.seek(0)
        major, minor = npy.read_magic(file)
        if major not in (1, 2, 3):
            raise ValueError(f"it is of version {major}.{minor}, which this reader does not know")
        read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(_as_version_2(file) if major == 3 else file, MAX_HEADER)
    except (ValueError, SyntaxError, TokenError, struct.error) as error:
        raise ValueError(
            f"{path} has a .npy header that is truncated or damaged ({error}). Copy or save the "
            "file again."
        ) from None
    if dtype.hasobject:
        raise ValueError(
            f"{path} is an object array, whose pickled items cannot be mapped. Save it with a "
            "numeric or string dtype, or load it and pass the items to seqloader.pack()."
        )
    return _Contents(shape, dtype, file.tell(), is_fortran)


def _as_version_2(file: IO[bytes]) -> IO[bytes]:
    """Read a version 3 header, and return it in the form of version 2.

    numpy has no public reader for version 3, which differs only in being UTF-8.
    """
    [length] = struct.unpack("<I", file.read(4))
    header = file.read(min(length, MAX_HEADER)).decode().encode("ascii", "backslashreplace")
    return io.BytesIO(struct.pack("<I", len(header)) + header)


def _check_agrees(
    path: str, contents: _Contents, dtype: np.dtype[Any] | None, shape: tuple[int, ...] | None
) -> None:
    fitting_shapes = (None, contents.shape, (-1, *contents.shape[1:]))
    if (dtype is not None and dtype != contents.dtype) or shape not in fitting_shapes:
        raise ValueError(
            f"{path} is a .npy file of dtype {contents.dtype} and shape {contents.shape}, which "
            "is not what was asked for. Leave out dtype= and shape=, which are for raw files."
        )


def _raw_contents(
    path: str, size: int, dtype: np.dtype[Any] | None, shape: tuple[int, ...]
) -> _Contents:
    if dtype is None:
        raise ValueError(
            f"{path} {'has no .npy header' if size else 'is empty'}. If it is raw binary data, as "
            "np.memmap and tofile() write, pass its dtype= and shape=."
        )
    if dtype.hasobject or not dtype.itemsize:
        raise ValueError(f"A file cannot be mapped as dtype {dtype}. Pass one of a fixed size.")
    if shape[0] == -1:
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        if not row_bytes or size % row_bytes:
            raise ValueError(
                f"{path} has a size of {size:,} bytes, which is not a whole number of rows: with "
                f"shape {shape} and dtype {dtype}, each takes {row_bytes:,}. Check dtype= and "
                "shape=, and whether the file is truncated."
            )
        shape = (size // row_bytes, *shape[1:])
    return _Contents(shape, dtype)


def _check_size(path: str, size: int, contents: _Contents) -> None:
    needed = contents.offset + math.prod(contents.shape) * contents.dtype.itemsize
    if size == needed:
        return
    if not contents.offset:
        advice = "Check dtype= and shape=, and whether the file is truncated. -1 counts the rows."
    elif size < needed:
        advice = "It is truncated: copy or save it again."
    else:
        advice = "If several arrays were saved to it, give each a file of its own."
    raise ValueError(
        f"{path} has a size of {size:,} bytes, but shape {contents.shape} and dtype "
        f"{contents.dtype} take {needed:,}. {advice}"
    )
