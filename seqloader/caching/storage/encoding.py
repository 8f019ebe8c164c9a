"""From samples to flat arrays, and to the schema that describes those.

An `Encoder` turns one chunk of samples into a tree of `Field`s, and may run in a worker. A
`ChunkWriter` appends each such tree to a `Store`, on disk or in memory, and at the end gives the
schema of the whole.
"""

import json
import pickle
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.batches.containers import path_step, transpose
from seqloader.batches.memory import NUMPY_DTYPES, integers_like
from seqloader.caching.storage.kinds import (
    BY_TYPE,
    MAX_DEPTH,
    PICKLE,
    SCALARS,
    Kind,
    UnstorableError,
    kind_of,
)

MAX_KINDS = 64
_MAX_RECORD_LENGTH = 32

Json = dict[str, Any]


class Field(NamedTuple):
    """The values that lie at one path in some samples, sorted by kind."""

    path: str
    tags: NDArray[np.uint8]  # for each value, the number of its variant
    variants: list["Variant"]


class Variant(NamedTuple):
    """The values of a field that are of one kind."""

    kind: dict[str, Any]
    size: int
    values: NDArray[Any] | None = None  # end to end
    shapes: NDArray[np.int64] | None = None  # a row for each value
    fields: Sequence[Field] = ()


class Encoder:
    """Turns samples into a `Field`. With `may_pickle`, it pickles what has no other form."""

    def __init__(self, may_pickle: bool = False) -> None:
        self.classes: dict[str, type] = {}  # those that its kinds name
        self._may_pickle = may_pickle

    def encode(self, values: Sequence[Any], path: str = "", depth: int = 0) -> Field:
        try:
            groups = self._group(values, depth)
        except UnstorableError as error:
            raise unstorable_error(path, str(error)) from None
        tags, variants = np.zeros(len(values), np.uint8), []
        for tag, (kind, places) in enumerate(groups.items()):
            alike = values
            if len(groups) > 1:
                tags[places], alike = tag, [values[place] for place in places]
            variants.append(self._variant(kind, alike, path, depth + 1))
        return Field(path, tags, variants)

    def _group(self, values: Sequence[Any], depth: int) -> dict[Kind, Any]:
        types = set(map(type, values))
        try:
            if depth > MAX_DEPTH:
                raise UnstorableError("nested too deeply, or holds itself. Flatten it")
            if len(types) == 1 and (kind := BY_TYPE.get(types.pop())):
                return {kind: ...}
            groups = defaultdict(list)
            # Kinds with one description share their files, so their values must be one group.
            first_like: dict[Kind, Kind] = {}
            by_description: dict[str, Kind] = {}
            for place, kind in enumerate(map(kind_of, values)):
                if (first := first_like.get(kind)) is None:
                    description = json.dumps(self._describe(kind))
                    first = first_like[kind] = by_description.setdefault(description, kind)
                groups[first].append(place)
            if len(groups) > MAX_KINDS:
                raise UnstorableError(TOO_MANY_KINDS)
        except UnstorableError:
            if not self._may_pickle:
                raise
            return {PICKLE: ...}
        return groups

    def _describe(self, kind: Kind) -> dict[str, Any]:
        described = kind.as_json()
        if kind.cls is not None:
            # A file knows a class only by its name. In memory, two of one name can be told apart.
            while self._may_pickle and _differ(self.classes.get(described["class"]), kind.cls):
                described["class"] += "'"
            self.classes[described["class"]] = kind.cls
        return described

    def _variant(self, kind: Kind, values: Sequence[Any], path: str, depth: int) -> Variant:
        if kind.form == "sequence" and _is_record(values):
            kind = kind._replace(form="record", keys=tuple(range(len(values[0]))))
        variant = Variant(self._describe(kind), len(values))
        match kind.form:
            case "scalar":
                try:
                    return variant._replace(values=_scalars(values, kind))
                except OverflowError:
                    if self._may_pickle:
                        return self._variant(PICKLE, values, path, depth)
                    raise unstorable_error(
                        path, "an int beyond 64 bits. Return it as a string"
                    ) from None
            case "text" | "pickle":
                texts: Any = [_pickled(each, path) for each in values] if kind is PICKLE else values
                if isinstance(texts[0], str):
                    texts = [text.encode(errors="surrogatepass") for text in texts]
                flat = np.frombuffer(b"".join(texts), np.uint8)
                return variant._replace(values=flat, shapes=_lengths(texts))
            case "array":
                arrays = list(map(_as_numpy, values))
                shapes = np.array([array.shape for array in arrays], np.int64)
                flat = np.concatenate(arrays, axis=None, dtype=arrays[0].dtype)
                return variant._replace(values=flat, shapes=shapes)
            case "record":
                fields = [
                    self.encode(group, path + path_step(values[0], key), depth)
                    for key, group in (transpose(values) or {}).items()
                ]
                return variant._replace(fields=fields)
            case "sequence":
                items = self.encode(list(chain.from_iterable(values)), f"{path}[...]", depth)
                return variant._replace(shapes=_lengths(values), fields=[items])
            case "object":
                parts = self.encode([value.parts for value in values], path, depth)
                return variant._replace(fields=[parts])
        return variant


TOO_MANY_KINDS = (
    f"of more than {MAX_KINDS} kinds, counting each dtype and each set of dict keys. Give all "
    "samples the same structure"
)


def unstorable_error(path: str, reason: str) -> UnstorableError:
    return UnstorableError(
        f"Cannot store {f'field {path}' if path else 'a sample'}: it is {reason}."
    )


def variants_in(field: Field) -> Iterator[tuple[str, Variant]]:
    """The variants at every depth, each with its path."""
    for variant in field.variants:
        yield field.path, variant
        for inner in variant.fields:
            yield from variants_in(inner)


def _differ(known: Any, cls: Any) -> bool:
    """Whether one class cannot stand for another. Each `itertuples()` makes a bare namedtuple."""
    if known is None or known is cls:
        return False
    return not (known.__bases__ == cls.__bases__ == (tuple,) and known._fields == cls._fields)


def _is_record(sequences: Sequence[Any]) -> bool:
    """Whether each position means something of its own, as in `(image, label)`."""
    first = sequences[0]
    if not 0 < len(first) <= _MAX_RECORD_LENGTH or len(set(map(len, sequences))) > 1:
        return False
    is_alike = type(first) is list and len(set(map(type, first))) == 1
    return not is_alike or isinstance(first[0], np.ndarray | torch.Tensor)


def _scalars(values: Sequence[Any], kind: Kind) -> NDArray[Any]:
    return np.array(values, SCALARS[kind.type] if kind.dtype is None else kind.dtype)


def _lengths(values: Sequence[Any]) -> NDArray[np.int64]:
    return np.fromiter(map(len, values), np.int64, len(values))[:, None]


def _as_numpy(array: Any) -> Any:
    if not isinstance(array, torch.Tensor):
        return array
    known = array if array.dtype in NUMPY_DTYPES else array.view(integers_like(array.dtype))
    return known.numpy(force=True)


def _pickled(value: Any, path: str) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        name = type(value).__qualname__
        raise unstorable_error(path, f"a {name} that will not pickle ({error})") from error


class Store(Protocol):
    """Named arrays that start flat and only grow."""

    def append(self, name: str, values: NDArray[Any]) -> None: ...

    def blocks(self, name: str, multiple_of: int) -> Iterator[NDArray[Any]]:
        """The array so far, a bounded piece at a time."""

    def finish(self, name: str, shape: tuple[int, ...]) -> str:
        """Keep the array, with this shape, and return its name."""


class ChunkWriter:
    """Appends encoded chunks to a store, and at the end gives the schema of the whole.

    A later chunk may bring a new kind or shape, so tags and shapes are kept until the end.
    """

    def __init__(self, store: Store, state: Json | None = None) -> None:
        self._store = store
        self.state = state or {"names": 0, "root": None}  # enough to go on from, in another process

    @property
    def length(self) -> int:
        return sum(each["size"] for each in (self.state["root"] or {"variants": []})["variants"])

    def add(self, chunk: Field) -> None:
        self.state["root"] = self._add_field(self.state["root"], chunk)

    def finish(self) -> Json:
        """The schema, which names the arrays that are needed."""
        return self._finish_field(self.state["root"] or {"variants": []})

    def write_apart(self, field: Field) -> Json:
        """Write values that are no part of the samples to the same store, and give their schema."""
        return self._finish_field(self._add_field(None, field))

    def _new_name(self, path: str) -> str:
        self.state["names"] += 1
        return "-".join([str(self.state["names"]), *re.findall("[A-Za-z0-9_]+", path)])[:60]

    def _add_field(self, known: Json | None, field: Field) -> Json:
        known = known or {"name": self._new_name(field.path), "variants": []}
        tags = [self._add_variant(known["variants"], each, field.path) for each in field.variants]
        self._store.append(f"{known['name']}.tags", np.array(tags, np.uint8)[field.tags])
        return known

    def _add_variant(self, variants: list[Json], variant: Variant, path: str) -> int:
        kinds = [json.dumps(each["kind"]) for each in variants]  # as text, 1 is not True
        kind = json.dumps(variant.kind)
        tag = kinds.index(kind) if kind in kinds else len(variants)
        if tag == MAX_KINDS:
            raise unstorable_error(path, TOO_MANY_KINDS)
        if tag == len(variants):
            name, fields = self._new_name(path), [None] * len(variant.fields)
            variants.append({"kind": variant.kind, "name": name, "size": 0, "fields": fields})
        known = variants[tag]
        known["size"] += variant.size
        if variant.values is not None:
            self._store.append(f"{known['name']}.values", variant.values)
        if (shapes := variant.shapes) is not None:
            self._store.append(f"{known['name']}.shapes", shapes.ravel())
            first = shapes[0].tolist()
            is_fixed = known.get("shape", first) == first and bool((shapes == shapes[0]).all())
            known["shape"] = first if is_fixed else None
        known["fields"] = list(map(self._add_field, known["fields"], variant.fields))
        return tag

    def _finish_field(self, field: Json) -> Json:
        variants = [self._finish_variant(variant) for variant in field["variants"]]
        if len(variants) < 2:
            return variants[0] if variants else {"form": "none", "type": "None", "size": 0}
        name, seen = field["name"], np.zeros(len(variants), np.int64)
        for tags in self._store.blocks(f"{name}.tags", 1):
            places = np.empty(len(tags), np.int64)
            for tag, count in enumerate(np.bincount(tags)):
                places[tags == tag] = np.arange(seen[tag], seen[tag] + count)
                seen[tag] += count
            self._store.append(f"{name}.places", places)
        size = int(seen.sum())
        arrays = {
            role: self._store.finish(f"{name}.{role}", (size,)) for role in ("tags", "places")
        }
        return {"form": "union", "size": size, **arrays, "variants": variants}

    def _finish_variant(self, variant: Json) -> Json:
        name, size, form = variant["name"], variant["size"], variant["kind"]["form"]
        schema: Json = {**variant["kind"], "size": size}
        shape = variant.get("shape", [])
        if shape is None or form in ("text", "pickle"):
            ndim = schema.get("ndim", 1)
            values_shape: tuple[int, ...] = (self._write_offsets(name, ndim),)
            schema["offsets"] = self._store.finish(f"{name}.offsets", (size + 1,))
            if ndim > 1:
                schema["shapes"] = self._store.finish(f"{name}.shapes", (size, ndim))
        else:
            values_shape = (size, *shape)
            if form == "sequence":
                [schema["length"]] = shape
        if form in ("record", "sequence", "object"):
            schema["fields"] = [self._finish_field(field) for field in variant["fields"]]
        elif form != "none":
            schema["values"] = self._store.finish(f"{name}.values", values_shape)
        return schema

    def _write_offsets(self, name: str, ndim: int) -> int:
        ends = np.zeros(1, np.int64)
        self._store.append(f"{name}.offsets", ends)
        for shapes in self._store.blocks(f"{name}.shapes", ndim):
            ends = ends[-1] + shapes.reshape(-1, ndim).prod(axis=1).cumsum()
            self._store.append(f"{name}.offsets", ends)
        return int(ends[-1])
