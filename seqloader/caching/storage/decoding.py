"""Making the columns that a schema describes.

It imports no module that the schema names, as opening a cache must run none of its author's code. A
class is looked for among those that this process has already.
"""

import dataclasses
import functools
import sys
from collections import namedtuple
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.arrays.columns import Records, Source
from seqloader.base.dispatch import import_plugin_for
from seqloader.base.stored import fields, stored_as
from seqloader.caching.storage.columns import Fixed, Nones, Pickles, Ragged, Sequences, Texts, Union
from seqloader.caching.storage.conversions import from_storable
from seqloader.caching.storage.encoding import Json
from seqloader.caching.storage.kinds import MAPPINGS, SCALARS, SEQUENCES, TEXTS, name_class
from seqloader.reading.tables import Arrange, Rows, arrangement


class Decoder(NamedTuple):
    """Makes the columns of a schema, over the arrays that `array` opens by name."""

    array: Callable[[str], NDArray[Any]]
    classes: Mapping[str, type]
    may_unpickle: bool = False

    def decode(self, schema: Json) -> Source:
        column = self._column(schema)
        if len(column) != schema["size"]:
            raise ValueError(f"a field has {len(column)} values rather than {schema['size']}")
        return column

    def _column(self, schema: Json) -> Source:
        size, name = schema["size"], schema.get("type", "")
        values, offsets, shapes, tags, places = (
            self.array(schema[role]) if role in schema else None
            for role in ("values", "offsets", "shapes", "tags", "places")
        )
        fields = [
            self.decode(field) for field in schema.get("fields") or schema.get("variants", ())
        ]
        match schema["form"]:
            case "none":
                return Nones(size)
            case "scalar" if values is not None:
                return Fixed(values, values.dtype.type if name == "numpy" else SCALARS[name], None)
            case "array" if values is not None:
                dtype = _torch_dtype(schema["dtype"]) if name == "tensor" else None
                if offsets is not None:
                    return Ragged(values, offsets, shapes, dtype)
                return Fixed(values, np.ndarray if dtype is None else torch.Tensor, dtype)
            case "text":
                return Texts(values, offsets, TEXTS[name])
            case "pickle" if self.may_unpickle and values is not None and offsets is not None:
                return Pickles(values, offsets)
            case "record" if [len(field) for field in fields] == [size] * len(schema["keys"]):
                return Records(fields, self._arrangement(schema), size)
            case "sequence":
                extents = schema["length"] if offsets is None else offsets
                return Sequences(fields[0], extents, SEQUENCES[name], size)
            case "object":
                return _Objects(fields[0], schema["class"], self.classes)
            case "union":
                return Union(fields, tags, places)
        raise ValueError(f"a field of the form {schema['form']!r} cannot be read")

    def _arrangement(self, schema: Json) -> Arrange:
        name, keys = schema["type"], tuple(schema["keys"])
        if name in SEQUENCES:
            return SEQUENCES[name]
        if name in MAPPINGS:
            return arrangement(keys, MAPPINGS[name])
        cls = self.classes.get(schema["class"]) or _already_imported(schema["class"])
        if not (isinstance(cls, type) and _has_fields(cls, name, keys)):
            cls = _substitute_class(name, _short(schema["class"])[1], keys)
        if name == "namedtuple":
            return functools.partial(tuple.__new__, cls)
        return functools.partial(_new_dataclass, cls, keys)


@stored_as("Objects")
class _Objects(Source):
    """Values of a registered class, made from their parts.

    The class is looked for at the first read, as a spawned worker gets registrations late.
    """

    _stored = fields(parts="_parts", name="_name", classes="_classes", cls="_cls")

    def __init__(self, parts: Source, name: str, classes: Mapping[str, type]) -> None:
        self._parts = parts
        self._name = name
        self._classes = classes
        self._cls = classes.get(name)
        self._length = len(parts)

    def read_rows(self, rows: Rows) -> list[Any]:
        if self._cls is None:
            self._cls = _registered_class(self._name, self._classes.values())
        return [from_storable(self._cls, parts) for parts in self._parts.read_rows(rows)]


def _registered_class(name: str, known: Iterable[type]) -> type:
    module = name.partition(":")[0]
    import_plugin_for(module)
    local = {_short(name_class(cls)): cls for cls in (*from_storable.registry, *known)}
    if not isinstance(cls := _already_imported(name) or local.get(_short(name)), type):
        raise TypeError(
            f"This cache holds values of the class {name.replace(':', '.')}, which this process "
            f"has not defined. Import {module} before reading them."
        )
    return cls


def _short(name: str) -> tuple[str, str]:
    """A class's module and own name. One that cloudpickle has copied forgets what it lay in."""
    module, _, path = name.partition(":")
    return module, path.rpartition(".")[2]


def _torch_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this version of torch has no dtype {name}")
    return dtype


def _already_imported(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in path.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    return found


def _has_fields(cls: type, kind: str, keys: tuple[str, ...]) -> bool:
    if kind == "namedtuple":
        return issubclass(cls, tuple) and getattr(cls, "_fields", None) == keys
    return dataclasses.is_dataclass(cls) and {f.name for f in dataclasses.fields(cls)} >= set(keys)


@functools.cache
def _substitute_class(kind: str, name: str, keys: tuple[str, ...]) -> Any:
    """A class with the same name and fields, for one that this process has not imported."""
    if kind == "namedtuple":
        return namedtuple(name, keys, rename=True)
    return dataclasses.make_dataclass(name, keys)


@stored_as("make_dataclass")
def _new_dataclass(cls: type, keys: tuple[str, ...], values: Sequence[Any]) -> Any:
    # Its __init__ has run once already, and may have changed what it was given.
    instance: Any = object.__new__(cls)
    for key, value in zip(keys, values, strict=True):
        object.__setattr__(instance, key, value)
    return instance
