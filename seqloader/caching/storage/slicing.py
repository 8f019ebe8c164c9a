"""From stored arrays back to the chunk that was written, without making its samples."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloader.caching.storage.encoding import Field, Json, Variant

Arrays = Callable[[str], NDArray[Any]]


def sliced(schema: Json, array: Arrays, rows: range, path: str = "") -> Field:
    """Some consecutive values of a stored field. Its arrays are views where they can be."""
    if not rows:
        return Field(path, np.zeros(0, np.uint8), [])
    if schema["form"] != "union":
        return Field(path, np.zeros(len(rows), np.uint8), [_variant(schema, array, rows, path)])
    stored, places = (array(schema[role])[rows.start : rows.stop] for role in ("tags", "places"))
    tags, variants = np.empty(len(rows), np.uint8), []
    for tag, first in enumerate(np.sort(np.unique(stored, return_index=True)[1])):
        tags[are_alike := stored == stored[first]] = tag
        own = range(int(places[first]), int(places[first] + are_alike.sum()))
        variants.append(_variant(schema["variants"][stored[first]], array, own, path))
    return Field(path, tags, variants)


def _variant(schema: Json, array: Arrays, rows: range, path: str) -> Variant:
    kind = dict(takewhile(lambda item: item[0] != "size", schema.items()))
    form, inner, values, shapes = schema["form"], rows, None, None
    if "offsets" in schema:
        offsets = np.asarray(array(schema["offsets"])[rows.start : rows.stop + 1])
        inner, shapes = range(int(offsets[0]), int(offsets[-1])), np.diff(offsets)[:, None]
        if "shapes" in schema:
            shapes = array(schema["shapes"])[rows.start : rows.stop]
    elif form == "sequence":
        length = schema["length"]
        inner = range(rows.start * length, rows.stop * length)
        shapes = np.full((len(rows), 1), length, np.int64)
    elif form == "array":
        shapes = np.tile(np.array(array(schema["values"]).shape[1:], np.int64), (len(rows), 1))
    if "values" in schema:
        values = np.asarray(array(schema["values"])[inner.start : inner.stop]).reshape(-1)
    steps = [f"[{key!r}]" for key in schema["keys"]] if form == "record" else [""]
    parts = zip(schema.get("fields", ()), steps, strict=False)
    fields = [sliced(field, array, inner, path + step) for field, step in parts]
    return Variant(kind, len(rows), values, shapes, fields)
