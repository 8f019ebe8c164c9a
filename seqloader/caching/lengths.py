"""The length of one field in every sample, worked out from offsets and shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloader.caching.storage.decoding import Decoder
from seqloader.caching.storage.encoding import Json
from seqloader.caching.storage.kinds import MAPPINGS
from seqloader.reading.tables import Rows

_ROWS_AT_A_TIME = 256


def lengths_in(decoder: Decoder, schema: Json, path: Sequence[Any], rows: Rows) -> NDArray[Any]:
    """For these rows of a column, `len()` of what the keys in `path` lead to."""
    form, name = schema["form"], schema.get("type")
    if form == "union":
        tags, places = decoder.array(schema["tags"])[rows], decoder.array(schema["places"])[rows]
        lengths = np.empty(len(rows), np.int64)
        for tag in np.unique(tags):
            variant = schema["variants"][tag]
            lengths[tags == tag] = lengths_in(decoder, variant, path, places[tags == tag])
        return lengths
    if form == "record" and path:
        return lengths_in(decoder, schema["fields"][_position(schema, path[0])], path[1:], rows)
    if form == "sequence" and path and isinstance(path[0], int):
        starts, ends = _spans(decoder, schema, rows)
        items = (ends if path[0] < 0 else starts) + path[0]
        if ((starts <= items) & (items < ends)).all():
            return lengths_in(decoder, schema["fields"][0], path[1:], items)
    elif form == "array" and schema["ndim"] and not path:
        if "shapes" in schema:
            return np.asarray(decoder.array(schema["shapes"])[rows, 0])
        if "offsets" not in schema:
            return np.full(len(rows), decoder.array(schema["values"]).shape[1])
    if not path and (form == "sequence" or ("offsets" in schema and "str" not in str(name))):
        starts, ends = _spans(decoder, schema, rows)
        return np.asarray(ends - starts)
    return _by_reading(decoder, schema, path, rows)


def _position(record: Json, key: Any) -> int:
    keys: list[Any] = record["keys"]
    if key in keys:
        return keys.index(key)
    if record["type"] not in MAPPINGS and isinstance(key, int) and -len(keys) <= key < len(keys):
        return key
    raise LookupError(f"there is no field {key!r} among {keys}")


def _spans(decoder: Decoder, schema: Json, rows: Rows) -> tuple[NDArray[Any], NDArray[Any]]:
    if "length" in schema:
        return rows * schema["length"], (rows + 1) * schema["length"]
    offsets = decoder.array(schema["offsets"])
    return offsets[rows], offsets[rows + 1]


def _by_reading(decoder: Decoder, schema: Json, path: Sequence[Any], rows: Rows) -> NDArray[Any]:
    """Only a string knows its characters, and only a registered class its own length."""
    column, lengths = decoder.decode(schema), []
    for start in range(0, len(rows), _ROWS_AT_A_TIME):
        for value in column.read_rows(rows[start : start + _ROWS_AT_A_TIME]):
            for key in path:
                value = value[key]
            lengths.append(len(value))
    return np.array(lengths, np.int64)
