"""Breaking an object into the parts that its samples could depend on.

Data counts by its contents, the user's code by its bytecode, and a library's code by its name. Any
other object counts by what pickle would store of it, unless a handler is registered on
`contents_of`. What these functions yield is hashed, so changing it rebuilds users' caches.
"""

import copyreg
import mmap
import os
import pickle
import pkgutil
import sqlite3
import struct
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, MappingView
from enum import Enum, auto
from functools import cached_property, lru_cache, partial, singledispatch
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.arrays.columns import Source
from seqloader.base.dispatch import FINGERPRINT_PLUGINS
from seqloader.base.file_stamps import FileStamp
from seqloader.base.generators import is_generator
from seqloader.base.messages import is_ours
from seqloader.base.seqtools_views import VIEW_TYPES, parameters_of_view
from seqloader.base.stored import Stored, tag_of
from seqloader.batches.containers import path_step
from seqloader.batches.memory import integers_like, is_dense, is_plain_array
from seqloader.caching.fingerprint import bytecode, handles, servers
from seqloader.caching.storage.columns import Texts
from seqloader.compat.released import hashed_name
from seqloader.orders.order import Order
from seqloader.reading.composites import Wrapper, label_of, sources_of
from seqloader.reading.mapped_files import mirrored_map, start_in_map
from seqloader.reading.reachable import LIBRARIES, PACKAGE, variables_used
from seqloader.stages.base import Stage
from seqloader.stages.prefetching import Prefetch
from seqloader.workers.pickling import is_importable

# A part, after its name: nothing, `.name` or `[key]` to go on the whole's name, or a new name.
# A part that is a `str` may be a path, so text that is not one is given as bytes.
Step = tuple[str, Any]
State = dict[str, Any]  # an object's attributes, as pickle would store them

PLAIN = {type(None), bool, int, float, complex, range, type(...), torch.dtype}
_METHODS = (FunctionType, staticmethod, classmethod, property, cached_property)
# Where pydantic moves the defaults in a class's body. Those of dataclasses are in `__init__`.
_FIELD_TABLES = ("__pydantic_fields__", "__fields__", "__private_attributes__")
_OF_A_FIELD = ("default", "default_factory", "annotation", "metadata")
_MAX_NAMED_ITEMS = 32
_HERE = (".", "./", f".{os.sep}", "..", "../", f"..{os.sep}")
_BLOCK_BYTES = 1 << 22


class Aliases(dict[str, str]):
    """Stable names for strings that are different in every run."""


class MappedFile(NamedTuple):
    """The file under a mapped array, which may be edited without its time changing."""

    path: str
    is_writable: bool


class HiddenFile(NamedTuple):
    """A file that a handle reads, and no string of the dataset need name."""

    path: str


class OpenedFile(NamedTuple):
    """A file that a dataset has opened, with the stamp that it had then."""

    path: str
    stamp: FileStamp


class Word(str):
    """A string that is known to be no path."""


class Keys(list[Any]):
    """The keys of a dict. Together they show whether they are words or the names of folders."""


class Uncovered(NamedTuple):
    """An object whose data the fingerprint cannot see."""

    cls: type
    is_remote: bool


class Rest(Enum):
    """A marker that says what is known of the rest of an object's parts, and of theirs in turn."""

    DATA = auto()  # a collection, whose strings may be words as well as names of folders
    WORDS = auto()  # none of its strings is a path
    ACCOUNTED_FOR = auto()  # an object that hides its state is no loss


def parts_of(value: Any) -> Iterator[Step]:
    """The named parts of a value, one level down."""
    cls = type(value)  # `isinstance` would ask the object, and a proxy may lie or raise
    if cls in (list, tuple, dict, MappingProxyType, Keys):
        return _container(value)
    if cls in (set, frozenset):
        return _unnamed([sorted(value, key=repr)])
    if is_plain_array(cls):
        return _array(value)
    if issubclass(cls, torch.Tensor) and is_dense(tensor := value.detach().cpu()):
        plain = tensor.as_subclass(torch.Tensor).resolve_conj().resolve_neg()
        bits = plain if plain.is_complex() else plain.view(integers_like(plain.dtype))
        return _unnamed([cls, value.dtype, np.from_dlpack(bits)])
    if issubclass(cls, type | FunctionType | CodeType | MethodType | ModuleType):
        return _definition(value)
    if issubclass(cls, Wrapper | Prefetch):
        return _unnamed(sources_of(value))
    if issubclass(cls, Stage) or cls in VIEW_TYPES:
        return _stage(value)
    return _object(value)


def _unnamed(parts: Iterable[Any]) -> Iterator[Step]:
    return (("", part) for part in parts)


def _container(value: Any) -> Iterator[Step]:
    kind = list if type(value) is Keys else type(value)
    yield "", f"{kind.__name__} of {len(value)}".encode()
    is_sequence = isinstance(value, list | tuple)
    if not is_sequence:
        if set(map(type, value.values())) == {int}:  # as a vocabulary is, however small
            yield "", Rest.DATA
        yield "", Keys(value)
    items = value if is_sequence else list(value.values())
    if len(items) > _MAX_NAMED_ITEMS:
        yield "", Rest.DATA
    if set(map(type, items)) <= PLAIN and is_sequence:
        yield "", repr(items).encode()
    elif len(items) > _MAX_NAMED_ITEMS or not (is_sequence or set(map(type, value)) <= {str}):
        yield from _unnamed(items)
    else:
        keys = range(len(items)) if is_sequence else list(value)
        yield from zip((path_step(value, key) for key in keys), items, strict=True)


def _array(array: NDArray[Any]) -> Iterator[Step]:
    yield "", f"{array.dtype} {array.shape}".encode()
    if (root := mirrored_map(array)) is not None:
        yield from _unnamed([str(root.filename), root.offset, start_in_map(array, root)])
        yield "", array.strides
        yield "", MappedFile(os.path.realpath(str(root.filename)), root.mode != "r")
        return
    rows = np.atleast_1d(np.asarray(array))
    if len(rows) > _MAX_NAMED_ITEMS:
        yield "", Rest.DATA
    step = max(1, _BLOCK_BYTES // max(1, rows[:1].nbytes))
    for start in range(0, len(rows), step):
        block = rows[start : start + step]
        if block.dtype.hasobject or block.dtype.kind in "SU":
            # These may be paths.
            yield from _unnamed((block if block.dtype.kind != "S" else _decoded(block)).tolist())
        elif block.dtype.names:
            yield from _unnamed(block[name] for name in block.dtype.names)  # not their padding
        else:
            yield "", block.tobytes()


def _decoded(block: NDArray[np.bytes_]) -> NDArray[np.str_]:
    return np.char.decode(block, "utf-8", "surrogateescape")


def _definition(value: Any) -> Iterator[Step]:
    """The parts of a module, a class, a function or a code object.

    A library's code counts by its name alone. Line numbers and comments never count.
    """
    if isinstance(value, ModuleType):
        yield "", value.__name__.encode()
        if bytecode.is_users_module(value):
            yield from bytecode.contents_of(value.__name__, vars(value))
    elif isinstance(value, MethodType):
        yield from _unnamed([value.__func__, value.__self__])
    elif isinstance(value, CodeType):
        keys = bytecode.subscripts_in(value)
        constants = (Word(c) if type(c) is str and c in keys else c for c in value.co_consts)
        yield from _unnamed([value.co_code, " ".join(value.co_names).encode(), *constants])
    elif isinstance(value, type):
        yield "", _name_of(value)[1].encode()
        yield from _class(value)
    elif value.__code__.co_filename.startswith(LIBRARIES) and is_importable(value):
        yield "", ".".join(_name_of(value)).encode()
        yield "", getattr(value, "__wrapped__", None)
        yield from _registered_with(value)
    else:
        name = value.__qualname__.rpartition("<locals>.")[2]
        yield "", name.encode()
        if not value.__code__.co_filename.startswith(PACKAGE):
            yield f"the code of {name}", value.__code__
            yield f"a default of {name}", (value.__defaults__, value.__kwdefaults__)
        is_library = value.__code__.co_filename.startswith(LIBRARIES)
        if not is_library:
            yield from bytecode.other_reads(value)  # first, as its imports may add to a package
            yield from bytecode.contents_of(name, vars(value))
        for variable, part in variables_used(value, with_globals=not is_library).items():
            yield from bytecode.reads_through(
                value, variable, f"{name}'s variable {variable}", part
            )


def _registered_with(function: FunctionType) -> Iterator[Step]:
    """What the user has registered with a `singledispatch` function.

    Not with ours, whose rules serve the whole program, and mostly other datasets.
    """
    registry, package = vars(function).get("registry"), function.__module__.partition(".")[0]
    if isinstance(registry, MappingProxyType) and package != "seqloader":
        is_own = bytecode.is_users_module(sys.modules.get(function.__module__))
        for cls, each in registry.items():
            if is_own or bytecode.is_users_module(sys.modules.get(getattr(each, "__module__", ""))):
                yield f"what is registered with {function.__name__}", (cls, each)


def _name_of(definition: Any) -> tuple[str, str]:
    """The module and name of a class or function. Ours stay the same wherever the code moves."""
    module, name = definition.__module__, definition.__qualname__
    if str(module).partition(".")[0] != "seqloader":
        return module, name
    return hashed_name(tag_of(definition) or name)


def _class(cls: type) -> Iterator[Step]:
    module = sys.modules.get(cls.__module__)
    is_builtin = cls.__module__ in sys.builtin_module_names
    if is_builtin or str(getattr(module, "__file__", "")).startswith(LIBRARIES):
        yield "", _name_of(cls)[0].encode()
        return
    yield from _unnamed(cls.__bases__)
    for name, part in list(vars(cls).items()):
        if name.startswith("__annotate"):  # Python 3.14's function for annotations
            continue
        if callable(part) or isinstance(part, _METHODS) or not name.startswith(("__", "_abc_")):
            yield f"{cls.__name__}.{name}", part
        elif name in _FIELD_TABLES and isinstance(part, dict):
            for key, field in part.items():
                yield f"{cls.__name__}.{key}", [getattr(field, each, None) for each in _OF_A_FIELD]


def _stage(stage: Any) -> Iterator[Step]:
    name = f"the stage {label_of(stage)}"
    yield "", name.encode()
    parameters = stage.parameters() if isinstance(stage, Stage) else parameters_of_view(stage)
    yield from ((name, parameter) for parameter in parameters)
    for source in stage.sources if isinstance(stage, Stage) else sources_of(stage):
        is_stage = isinstance(source, Stage | Wrapper) or type(source) in VIEW_TYPES
        yield name if is_stage else "dataset", source


def _object(value: Any) -> Iterator[Step]:
    cls = type(value)
    yield "", cls
    held = list(vars(value).values()) if issubclass(cls, Source) else [value]
    for each in held:
        handles.flush(each)
        yield from _unnamed(map(HiddenFile, handles.files_behind(each)))
    if is_generator(value):
        return  # its state is different in every run, and a cache freezes its draws anyway
    if servers.is_remote(value):
        yield "", Uncovered(cls, is_remote=True)
    else:
        _register_plugins(cls.__mro__)
        yield from contents_of.dispatch(cls)(value)


@lru_cache(maxsize=1024)
def _register_plugins(bases: tuple[type, ...]) -> None:
    for base in bases:  # a user's subclass is in a module of the user's
        name = f"{str(base.__module__).partition('.')[0]}.{base.__name__}"
        if name in FINGERPRINT_PLUGINS:
            pkgutil.resolve_name(FINGERPRINT_PLUGINS[name])()


@singledispatch
def contents_of(value: Any) -> Iterator[Step]:
    """The parts of an object besides its class. For most, that is what pickle would store.

    Register a class whose pickle says too much, such as where it was loaded from, or too little.
    """
    cls = type(value)
    if issubclass(cls, sqlite3.Connection | sqlite3.Cursor):
        for name, database in handles.databases_of(value):
            yield "", name.encode()
            yield "", HiddenFile(database) if isinstance(database, str) else database
        yield from _unnamed([value.row_factory, getattr(value, "__dict__", None)])
    elif issubclass(cls, PurePath):
        is_only_dots = not (value.name.strip(".") or value.is_absolute())
        yield "", os.path.abspath(value) if is_only_dots else str(value)
    elif issubclass(cls, Order):
        yield "", value.select(None)
    elif issubclass(cls, Texts) and issubclass(value.row_type, str):
        yield from _unnamed([Rest.DATA] if len(value) > _MAX_NAMED_ITEMS else [])
        yield from _unnamed(map(str, map(value.__getitem__, range(len(value)))))
    elif issubclass(cls, pickle.PickleBuffer):
        yield "", value.raw()
    elif issubclass(cls, _METHODS):
        yield from _unnamed(getattr(value, name, None) for name in ("__func__", "fget", "func"))
    elif handles.is_in_hdf5_file(value):
        yield from _unnamed([value.file.filename, value.name.encode()] if value else [])
    elif hasattr(cls, "__dask_graph__") and hasattr(value, "dask"):
        # Dask's own names leave out the files that a graph reads, and some are random.
        graph = dict(value.dask)
        names = dict.fromkeys(key[0] if isinstance(key, tuple) else key for key in graph)
        yield "", Aliases({name: f"task {number}" for number, name in enumerate(names)})
        yield from (("a Dask array", part) for part in (value.chunks, *graph.values()))
    else:
        # A column over netCDF pickles by path, which version 1 does not have.
        is_netcdf = issubclass(cls, Source) and any(map(handles.is_netcdf, vars(value).values()))
        yield from as_pickled(value, by_attributes=is_netcdf)


def as_pickled(
    value: Any, select: Callable[[State], State] = dict, by_attributes: bool = False
) -> Iterator[Step]:
    """The parts that pickle would store of an object, with the attributes that `select` keeps."""
    if handles.is_accounted_for(value):
        yield "", Rest.ACCOUNTED_FOR
    try:
        reducer = None if tag_of(type(value)) else copyreg.dispatch_table.get(type(value))
        by_attributes |= _is_pickled_as_fields(type(value))
        reduce = partial(object.__reduce_ex__, value) if by_attributes else value.__reduce_ex__
        reduced: Any = reduce(4) if reducer is None else reducer(value)
    except Exception:  # an open file, a connection, a lock
        path = getattr(value, "name", None)
        yield from _unnamed(_in_place_of_pickle(value, path))
        reduced = None, (path if isinstance(path, str) else None,), getattr(value, "__dict__", None)
    if isinstance(reduced, str):
        yield from _unnamed([reduced.encode(), getattr(value, "__wrapped__", None)])
        return
    function, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    yield from _unnamed([function, *(arguments or ()), *(items or ()), *(pairs or ())])
    if type(state) is dict and set(map(type, state)) <= {str}:
        state = select(state)
        yield "", " ".join(sorted(state)).encode()
        has_names = not is_ours(type(value))  # those of our attributes mean nothing
        for name, part in sorted(state.items()):
            # As an attribute, unlike as a token or a separator, a dot is a directory.
            is_here = type(part) is str and part in _HERE
            yield f".{name}" if has_names else "", Path(part) if is_here else part
    else:
        yield "", state


def _is_pickled_as_fields(cls: Any) -> bool:
    """Such an object counts by its attributes, as it does in the caches that users already have."""
    return cls.__reduce_ex__ is Stored.__reduce_ex__


def _in_place_of_pickle(value: Any, name: Any) -> list[Any]:
    """What there is to know of an object that cannot be pickled, besides its attributes."""
    cls = type(value)
    if isinstance(name, str) and os.path.isfile(name):
        return [Rest.ACCOUNTED_FOR]
    if issubclass(cls, MappingView):
        return [list(value)]
    if issubclass(cls, struct.Struct):
        return [value.format.encode()]
    if issubclass(cls, torch.finfo | torch.iinfo):
        return [repr(value).encode()]
    if issubclass(cls, weakref.ref):
        is_memo = isinstance(value(), type | None) or handles.is_accounted_for(value())
        return [] if is_memo else [value()]
    if issubclass(cls, mmap.mmap):
        return [] if value.closed or handles.files_behind(value) else [memoryview(value)]
    return [Uncovered(cls, is_remote=False)] if handles.is_opaque(value) else []
