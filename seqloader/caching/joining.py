"""Appending encoded chunks to a store's arrays, and at the end describing what those hold."""

import json
import re
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from seqloader.caching.encoding import MAX_KINDS, TOO_MANY_KINDS, Field, Variant, unstorable_error

Json = dict[str, Any]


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
