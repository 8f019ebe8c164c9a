"""A finished cache, as a dataset."""

import errno
import os
from collections.abc import Mapping
from functools import cached_property, singledispatch
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloader.arrays.array_files import open_array
from seqloader.arrays.columns import SourceView
from seqloader.base.arguments import local_folder
from seqloader.base.dispatch import import_plugin
from seqloader.base.messages import add_note, format_bytes, import_extra
from seqloader.base.stored import stored_as
from seqloader.caching import directory
from seqloader.caching.building import checksum
from seqloader.caching.directory import MANIFEST, DamagedCacheError
from seqloader.caching.lengths import lengths_in
from seqloader.caching.storage.decoding import Decoder
from seqloader.caching.storage.encoding import Json
from seqloader.compat.released import add_old_names
from seqloader.stages.replacement import BadSample

# The contents of a file up to this size are checked whenever it is opened.
_ALWAYS_CHECKED_BYTES = 16_000_000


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
            if manifest["length"] != len(self):
                raise ValueError(f"its files hold {len(self)} samples")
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
        """The samples that `max_errors` replaced. Each has an `index`, and an `error` as text."""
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
                lengths_in(decoder, self._manifest["schema"], field, rows) if len(self) else rows
            )
        except (LookupError, TypeError) as error:
            where = "".join(f"[{key!r}]" for key in field)
            raise ValueError(
                f"Not every sample has a len(sample{where}): {error}. Name a field that is an "
                "array, a list or text in all of them."
            ) from error
        return np.asarray(lengths, np.int64)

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


def has_random_samples(cached: CachedDataset) -> bool:
    """Whether the dataset that it was built from gave other samples at each read."""
    return bool(cached._manifest["identity"].get("random"))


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
