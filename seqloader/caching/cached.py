"""A finished cache as a dataset, and `open_cache`.

Opening maps the files that the manifest names, and checks their sizes and checksums. The samples
are read through the same kind of columns that `ArrayDataset` has, so a cache is read by the batch.
"""

import errno
import os
from collections.abc import Mapping, Sequence
from functools import cached_property, singledispatch
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloader.arrays.array_files import open_array
from seqloader.arrays.columns import SourceView
from seqloader.base.arguments import as_indices, local_folder
from seqloader.base.dispatch import import_plugin
from seqloader.base.messages import add_note, format_bytes, import_extra
from seqloader.base.stored import stored_as
from seqloader.caching import directory
from seqloader.caching.building import checksum
from seqloader.caching.directory import MANIFEST, DamagedCacheError
from seqloader.caching.origins import Origins
from seqloader.caching.storage.decoding import Decoder
from seqloader.caching.storage.encoding import Json
from seqloader.caching.storage.kinds import MAPPINGS
from seqloader.compat.released import add_old_names
from seqloader.reading.tables import Rows
from seqloader.stages.replacement import BadSample

# The contents of a file up to this size are checked whenever it is opened.
_ALWAYS_CHECKED_BYTES = 16_000_000
_ROWS_AT_A_TIME = 256


@stored_as("CachedDataset")
class CachedDataset(SourceView):
    """A map-style dataset over a cache's mapped files. It is pickled by its path."""

    def __init__(
        self, path: Path, manifest: Json, classes: Mapping[str, type], checked_bytes: float
    ) -> None:
        self._path = path
        self._manifest = manifest
        self._classes = classes
        self._checked_bytes = checked_bytes
        self._arrays: dict[str, NDArray[Any]] = {}
        try:
            decoder = Decoder(self._open_file, classes)
            super().__init__(decoder.decode(manifest["schema"]))
            attributes = manifest.get("attributes") or {}
            self._attributes = {name: decoder.decode(attributes[name]) for name in attributes}
            names = manifest["origins"]
            self._origins = Origins(*map(self._open_file, names)) if names else None
            if manifest["length"] != len(self):
                raise ValueError(f"its files hold {len(self)} samples")
            first = [path / manifest["folder"] / name for name in self._arrays][:1]
            self._release = directory.hold(first[0], self) if first else lambda: None
        except OSError as error:
            if error.errno == errno.EMFILE:
                add_note(
                    error,
                    f"This cache keeps {len(manifest['files'])} files open. Raise the limit with "
                    "`ulimit -n`, or join the samples' fields into fewer arrays.",
                )
            raise
        except DamagedCacheError:
            raise
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise DamagedCacheError(path, f"{MANIFEST} does not describe it ({error!r})") from error

    @cached_property
    def targets(self) -> Any:
        """The dataset's `targets`, if it had them. A replaced sample has its substitute's."""
        return self._attribute("targets")

    @cached_property
    def classes(self) -> Any:
        """The dataset's `classes`, if it had them."""
        return self._attribute("classes")

    @property
    def errors(self) -> list[BadSample]:
        """What `max_errors` replaced or left out. Each has an `index`, and an `error` as text.

        For `map_to_cache`, the index is among its inputs.
        """
        replaced = self._manifest.get("replaced", ())
        return [BadSample(index, RuntimeError(error)) for index, _, error in replaced]

    def lengths(self, *field: Any) -> NDArray[np.int64]:
        """The length of a field in each sample, as `TokenBatchSampler` and its like take them.

        `lengths("a", 0)` gives each `len(sample["a"][0])`. It reads no other field, and of arrays,
        tensors, lists and bytes not even this one.
        """
        decoder, rows = Decoder(self._arrays.__getitem__, self._classes), np.arange(len(self))
        try:
            lengths = (
                _lengths_in(decoder, self._manifest["schema"], field, rows) if len(self) else rows
            )
        except (LookupError, TypeError) as error:
            where = "".join(f"[{key!r}]" for key in field)
            raise ValueError(
                f"Not every sample has a len(sample{where}): {error}. Name a field that is an "
                "array, a list or text in all of them."
            ) from error
        return np.asarray(lengths, np.int64)

    def place_of(self, index: int) -> str | None:
        """Where a sample came from, as in `"corpus/a.jsonl, line 7"`, by the cache's own record.

        A call of `map_to_cache`'s function that gave as many samples as it had inputs is taken to
        have kept their order. Of other calls it gives the range of the inputs. It is None for a
        cache of an earlier release, and for what `cache` made of anything but shards.
        """
        [position] = as_indices([index], len(self)).tolist()
        return None if self._origins is None else self._origins.place_of(position)

    def to_dask(self) -> Any:
        """The fields of fixed shape as Dask arrays, in the structure of a sample.

        A dict leaves the other fields out, and any other container has None in their place.
        """
        import_plugin(array_class := import_extra("dask.array", "dask", "to_dask()").Array)
        return fields_as.dispatch(array_class)(self._root, self._manifest["folder"])

    def __repr__(self) -> str:
        size = format_bytes(sum(file["data_bytes"] for file in self._manifest["files"].values()))
        return f"<cache of {len(self):,} samples, {size}, in {self._path}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen_cache, (self._path, self._manifest["folder"], self._classes)

    @property
    def _is_random(self) -> bool:
        """Whether the dataset that it was built from gave other samples at each read."""
        return bool(self._manifest["identity"].get("random"))

    def _attribute(self, name: str) -> Any:
        if name not in self._attributes:
            raise AttributeError(
                f"The cache in {self._path} has no {name}, as "
                + (
                    "its manifest does not record them. Open it with cache() and its dataset."
                    if lacks_attributes(self)
                    else "the dataset that it was built from had none that could be stored."
                )
            )
        return self._attributes[name][0]

    def _open_file(self, name: str) -> NDArray[Any]:
        folder, entry = self._manifest["folder"], self._manifest["files"][name]
        if not directory.is_build(folder) or name != os.path.basename(name):
            raise ValueError(f"{folder}/{name} is not one of its files")
        file, start, size = self._path / folder / name, entry["header_bytes"], entry["data_bytes"]
        if not file.is_file():
            reason = "is missing"
        elif (found := file.stat().st_size) != start + size:
            reason = f"has {found:,} bytes rather than {start + size:,}"
        elif checksum(file, 0, start) != entry["header_crc32"]:
            reason = "has a changed header"
        elif size <= self._checked_bytes and checksum(file, start, size) != entry["data_crc32"]:
            reason = "does not match its checksum"
        else:
            return self._arrays.setdefault(name, open_array(file))
        raise DamagedCacheError(self._path, f"the file {folder}/{name} {reason}")


def open_cache(path: str | os.PathLike[str], *, verify: bool = False) -> CachedDataset:
    """Open what `cache` has built in a directory, without the dataset that it was built from.

    Args:
        verify: read every file through to test its checksum. Small files always are.
    """
    path = local_folder("path", path)
    return open_manifest(path, _manifest_in(path), {}, verify)


def open_manifest(
    path: Path, manifest: Json, classes: Mapping[str, type], verify: bool = False
) -> CachedDataset:
    return CachedDataset(path, manifest, classes, float("inf") if verify else _ALWAYS_CHECKED_BYTES)


def lacks_attributes(cached: CachedDataset) -> bool:
    """Whether its manifest does not say which `targets` and `classes` its dataset had."""
    return cached._manifest.get("attributes", {}) is None


def _manifest_in(path: Path) -> Json:
    if (manifest := directory.read_manifest(path)) is not None:
        return manifest
    cause = "its build is unfinished, or it has lost" if directory.builds_in(path) else "it has no"
    raise FileNotFoundError(
        f"There is no complete cache in {path}: {cause} {MANIFEST}. Call seqloader.cache() to "
        "build it."
    )


@stored_as("reopen_cache")
def _reopen_cache(path: Path, folder: str, classes: Mapping[str, type]) -> CachedDataset:
    manifest = _manifest_in(path)
    if manifest.get("folder") != folder and directory.is_build(folder):
        manifest = directory.read_manifest(path / folder) or manifest  # a job has kept it open
    if manifest.get("folder") != folder:
        raise ValueError(
            f"The cache in {path} has been rebuilt since this dataset was opened. Give each "
            "dataset a directory of its own, or open the cache again."
        )
    return CachedDataset(path, manifest, classes, checked_bytes=0)


@singledispatch
def fields_as(root: object, name: str) -> Any:
    """A cache's fields as another library's arrays. Its plugin registers for its array class."""
    raise NotImplementedError("The installed version of that library is not supported.")


add_old_names(__name__)


def _lengths_in(decoder: Decoder, schema: Json, path: Sequence[Any], rows: Rows) -> NDArray[Any]:
    """For these rows of a column, `len()` of what the keys in `path` lead to.

    It is worked out from offsets and shapes wherever it can be.
    """
    form, name = schema["form"], schema.get("type")
    if form == "union":
        tags, places = decoder.array(schema["tags"])[rows], decoder.array(schema["places"])[rows]
        lengths = np.empty(len(rows), np.int64)
        for tag in np.unique(tags):
            variant = schema["variants"][tag]
            lengths[tags == tag] = _lengths_in(decoder, variant, path, places[tags == tag])
        return lengths
    if form == "record" and path:
        return _lengths_in(decoder, schema["fields"][_position(schema, path[0])], path[1:], rows)
    if form == "sequence" and path and isinstance(path[0], int):
        starts, ends = _spans(decoder, schema, rows)
        items = (ends if path[0] < 0 else starts) + path[0]
        if ((starts <= items) & (items < ends)).all():
            return _lengths_in(decoder, schema["fields"][0], path[1:], items)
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
