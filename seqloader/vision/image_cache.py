"""The image cache: decoded images on disk, as a few sample caches, which are called its parts.

Each row of a part is one image, known by its file's stamp, or by a digest if it was given as bytes.
New and changed images go into a new part, so adding a few decodes only those. Parts that have
become small or mostly out of date are merged into the new one.

A cached image is read as a `LazyImage` that has the original's size and fewer pixels. So the random
draws of a transform do not depend on the cache.
"""

import errno
import hashlib
import io
import json
import logging
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from seqloader.base.file_stamps import Doubt, FileStamp, are_unchanged, digest_of
from seqloader.base.messages import format_bytes, warn
from seqloader.base.stored import stored_as
from seqloader.caching import directory
from seqloader.caching.cache import BuildOptions, cache_dataset, locked
from seqloader.caching.cached import CachedDataset, open_cache
from seqloader.reading.take import take
from seqloader.vision.codecs import open_image, stored_in
from seqloader.vision.lazy_image import Array, Info, LazyImage, Pixels

_logger = logging.getLogger("seqloader")
_MAX_PARTS = 16  # each keeps a few files open
_MAX_THREADS = 32
_SAMPLE_SIZE = 200  # images looked at for an estimate

# A file's `FileStamp` and its absolute path. A part's `targets` are those of its rows, as they were
# when the files were decoded. Bytes have their length, no times, and a digest in place of the path.
Stamp = str
Fetch = Callable[[Stamp], object]  # from the stamp of some bytes to them, for `open_image`
FilePath = str | os.PathLike[str]
Place = tuple[CachedDataset, int]
# An image's pixels, the original's height and width, the texts and bytes in its `info`, and the
# digest of its file. Earlier releases' rows lack the last one or two. Bytes that do not decode are
# kept as the `info`, since there is no file from which to raise their error.
Row = tuple[Array, int, int, list[tuple[str, str | bytes]], str]
_UNDECODED = "undecoded"


def stamp_of_bytes(data: bytes) -> Stamp:
    return f"{len(data)} - sha256:{hashlib.sha256(data).hexdigest()[:32]}"


def is_of_bytes(key: FilePath) -> bool:
    """Whether a stamp, or a key of an `ImageCache`, is one that `stamp_of_bytes` gave."""
    return isinstance(key, str) and re.fullmatch(r"\d+ - sha256:[0-9a-f]{32}", key) is not None


@stored_as("ImageCache")
class ImageCache:
    """Some cached images. Making one caches those that are missing.

    The key of a file is its path. That of an image in `encoded` is the stamp of its bytes, which
    `fetch` is asked for only if they have to be decoded.
    """

    def __init__(
        self,
        paths: Iterable[FilePath],
        folder: Path,
        short_side: int | None,
        encoded: Iterable[Stamp] = (),
        fetch: Fetch | None = None,
    ) -> None:
        now = {path: _stamp_of(path) for path in paths}
        now.update((stamp, stamp) for stamp in encoded)
        self._folder, self._short_side = folder, short_side
        stamps, parts = list(dict.fromkeys(now.values())), _Parts(folder, short_side, fetch)
        earlier = parts.earlier_stamps(stamps)
        stamps = [earlier.get(stamp, stamp) for stamp in stamps]
        if parts.missing(stamps):
            with locked(folder):
                _Parts(folder, short_side, fetch).complete(stamps)
                parts = _Parts(folder, short_side)
        self._stamps = {path: earlier.get(stamp, stamp) for path, stamp in now.items()}
        self._places = {path: parts.places[stamp] for path, stamp in self._stamps.items()}

    def __getstate__(self) -> tuple[Any, ...]:
        return self._stamps, self._folder, self._short_side  # parts may be merged in the meantime

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._stamps, self._folder, self._short_side = state
        places = _Parts(self._folder, self._short_side).places
        self._places = {path: places[s] for path, s in self._stamps.items() if s in places}
        if lost := len(self._stamps) - len(self._places):
            warn(
                f"{lost:,} images are no longer cached in {self._folder}, so they are read from "
                "their files, if they have any. Make the dataset again to cache them."
            )

    def has_reduced_images(self) -> bool:
        """Whether it has fewer pixels than the originals, going by some of them."""
        places = list(self._places.values())
        rows = (part.view_row(row) for part, row in places[:: 1 + len(places) // _SAMPLE_SIZE])
        return any(len(array) < height for array, height, *_ in rows)

    def source_of(self, path: FilePath) -> LazyImage | FilePath | bytes:
        """The cached image, or else its path or bytes: reading a bad one again raises its error."""
        if (place := self._places.get(path)) is None:
            if is_of_bytes(path):
                raise FileNotFoundError(
                    f"This image is no longer cached in {self._folder}. Call cache_images() again."
                )
            return path
        part, row = place
        array, height, width, *stored = part.view_row(row)
        if not array.size:
            return bytes(dict(stored[0])[_UNDECODED]) if is_of_bytes(path) else path
        pixels = Pixels(array, array.shape[0] / height, array.shape[1] / width)
        return LazyImage(height, width, lambda reduction, rows: pixels, lambda: _info(stored, path))


class _Parts:
    """The caches that a folder has for one size of image."""

    def __init__(self, folder: Path, short_side: int | None, fetch: Fetch | None = None) -> None:
        self._folder, self._short_side, self._fetch = folder, short_side, fetch
        self._prefix = f"images-{short_side or 'full'}-"
        self._confirmed = folder / f"unchanged-{short_side or 'full'}.json"
        self._complete: dict[Path, CachedDataset] = {}
        self._others: list[Path] = []  # unfinished or damaged
        self._logged: set[Stamp] = set()
        for path in sorted(folder.glob(f"{self._prefix}*")):
            if re.fullmatch("[0-9a-f]{16}", path.name.removeprefix(self._prefix)):
                try:
                    self._complete[path] = open_cache(path)
                except (FileNotFoundError, directory.DamagedCacheError):
                    self._others.append(path)
        decoded: dict[Stamp, Place] = {}
        failed: dict[Stamp, Place] = {}
        for part in self._complete.values():
            for row, (stamp, height) in enumerate(zip(part.targets, part.lengths(0), strict=True)):
                (decoded if height else failed)[stamp] = part, row
        self.places, self._failed = failed | decoded, failed.keys() - decoded.keys()

    def earlier_stamps(self, stamps: Iterable[Stamp]) -> dict[Stamp, Stamp]:
        """Those that are cached under another stamp, as after a `chmod`, each with that one.

        A file beside the parts keeps the last stamp at which each was found to be the same, so
        that it is read only once.
        """
        unknown = {_same_in_a_copy(s): s for s in stamps if s not in self.places}
        if not (unknown and self.places):
            return {}
        confirmed: dict[Stamp, Stamp] = {}
        with suppress(OSError, ValueError):
            confirmed = json.loads(self._confirmed.read_bytes())
        began = {id(part): _begun_at(path) for path, part in self._complete.items()}
        found, doubts = {}, {}
        for old, (part, row) in self.places.items():
            if (new := unknown.get(_same_in_a_copy(old))) is None:
                continue
            path, then, now = _path_in(new), _status_in(confirmed.get(old, old)), _status_in(new)
            if then == now:
                found[old] = new
            elif then.ctime:
                doubts[old, new] = Doubt(path, then, now, "".join(part.view_row(row)[4:]))
            elif now.ctime <= began[id(part)] and not _may_be_clipped(path):  # an earlier release's
                found[old] = new
        found |= dict(compress(doubts, are_unchanged(list(doubts.values()))))
        if not found.items() <= confirmed.items():
            kept = {old: new for old, new in confirmed.items() if old in self.places}
            directory.write_if_possible(self._confirmed, json.dumps(kept | found).encode())
        return {new: old for old, new in found.items()}

    def missing(self, stamps: list[Stamp]) -> list[Stamp]:
        """Those that are not cached, or that failed for a cause that has gone away."""
        return [
            stamp
            for stamp in stamps
            if stamp not in self.places or (stamp in self._failed and _decodes(self.source(stamp)))
        ]

    def source(self, stamp: Stamp) -> object:
        """What an image is decoded from."""
        return self._fetch(stamp) if self._fetch and is_of_bytes(stamp) else _path_in(stamp)

    def complete(self, stamps: list[Stamp]) -> None:
        """Cache the images that are missing, and move those of untidy parts in beside them."""
        missing = self.missing(stamps)
        if not missing:
            return
        for stamp in missing:
            self.places.pop(stamp, None)
        untidy = self._untidy()
        images = _Resized([*missing, *(s for kept in untidy.values() for s in kept)], self)
        # An interrupted build goes on after a remount, and a retry is a new part.
        names = [*map(_without_inode, images.targets), *(path.name for path in self._complete)]
        key = hashlib.sha256(os.fsencode("\0".join(names))).hexdigest()[:16]
        new = self._folder / f"{self._prefix}{key}"
        for path in set(self._others) - {new}:
            directory.delete(path)
        self._check_room(images.targets, len(missing), new)
        new.mkdir(exist_ok=True)  # or it would be private even in a folder that the user shares
        options = BuildOptions("Caching decoded images", "image")
        cache_dataset(images, new, key, max(16, 2 * images.threads), options)
        self.places, self._complete = {}, {}  # Windows deletes no file that is mapped
        for path in untidy:
            directory.delete(path)

    def read(self, stamp: Stamp, source: object) -> Row:
        """What is cached of an image, or else is made of its source. A bad one has no pixels."""
        data = stored_in(source)
        try:
            if place := self.places.get(stamp):
                array, height, width, *stored = place[0][place[1]]
                info = _storable(_info(stored, _path_in(stamp)))
                return array, height, width, info, "".join(stored[1:])
            digest = "" if is_of_bytes(stamp) else digest_of(_path_in(stamp))
            image = open_image(source)
            _, _, height, width = image.box
            image.resize(*self._cached_size(height, width), "lanczos")
            array = np.ascontiguousarray(image.array())
            return array, height, width, _storable(image.info()), digest
        except MemoryError:
            raise
        except Exception as error:
            if stamp not in self._logged:  # `cache` reads some samples more than once
                self._logged.add(stamp)
                _logger.warning("%s. It is left out of the image cache.", str(error).rstrip("."))
            info = [(_UNDECODED, data)] if isinstance(data, bytes) else []
            return np.empty((0, 0, 3), np.uint8), 0, 0, info, ""

    def _untidy(self) -> dict[Path, list[Stamp]]:
        """The parts that are mostly out of date, or small and too many, with their valid stamps."""
        by_size = sorted(self._complete, key=lambda path: -len(self._complete[path]))
        small = by_size[_MAX_PARTS // 2 :] if len(by_size) >= _MAX_PARTS else []
        now = [s if is_of_bytes(s) else _stamp_of(_path_in(s)) for s in self.places]
        current, untidy = {*now, *self.earlier_stamps(now).values()}, {}
        for path, part in self._complete.items():
            held = (s for row, s in enumerate(part.targets) if self.places.get(s) == (part, row))
            valid = [stamp for stamp in held if stamp in current]
            if path in small or 2 * len(valid) <= len(part):
                untidy[path] = valid
        return untidy

    def _cached_size(self, height: int, width: int) -> tuple[int, int]:
        scale = min(1, (self._short_side or height) / min(height, width))
        return round(height * scale), round(width * scale)

    def _check_room(self, stamps: list[Stamp], new_count: int, path: Path) -> None:
        sizes = []
        with warnings.catch_warnings(action="ignore"):  # decoding will give them
            for stamp in stamps[:: -(-len(stamps) // _SAMPLE_SIZE)]:
                with suppress(Exception), _header_of(self.source(stamp)) as image:
                    height, width = self._cached_size(image.height, image.width)
                    sizes.append(3 * height * width)
        needed = sum(sizes) / max(1, len(sizes)) * len(stamps)
        message = (
            f"Caching {new_count:,} images in {self._folder} will take about {format_bytes(needed)}"
        )
        written = sum(file.stat().st_size for file in path.glob("*/*"))
        if needed > (room := shutil.disk_usage(self._folder).free + written):
            raise OSError(
                errno.ENOSPC,
                f"{message}, and only {format_bytes(room)} is free. Pass a smaller short_side, or "
                "a cache_dir on another disk.",
            )
        _logger.warning("%s.", message)


class _Resized:
    """The dataset that one part is a cache of."""

    def __init__(self, stamps: list[Stamp], parts: _Parts) -> None:
        self.targets = stamps
        self.threads = min(_MAX_THREADS, os.cpu_count() or 1)
        self._parts = parts

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> Row:
        return self.read([index])[0]

    def read(self, indices: Sequence[int]) -> list[Row]:
        parts, stamps = self._parts, [self.targets[index] for index in indices]
        # The user's sequence is read on this thread alone, and its errors are not an image's.
        sources = [None if stamp in parts.places else parts.source(stamp) for stamp in stamps]
        # Not processes: spawned ones would import the script again, and wait for its lock.
        with ThreadPoolExecutor(self.threads) as pool:
            return list(pool.map(parts.read, stamps, sources))


@take.register(_Resized)
def _take_on_threads(images: _Resized, indices: Sequence[int]) -> list[Row]:
    return images.read(indices)


def _storable(info: Info) -> list[tuple[str, str | bytes]]:
    kept = ((key, value) for key, value in info.items() if isinstance(value, str | bytes))
    return [(key, value if isinstance(value, bytes) else str(value)) for key, value in kept]


def _info(stored: list[Any], path: FilePath) -> Info:
    """The metadata at the end of a row. Version 0.1 stored none, so the file has to give it."""
    return dict(stored[0]) if stored else open_image(path).info()


def _stamp_of(path: FilePath) -> Stamp:
    try:
        numbers = str(FileStamp.of(os.stat(path)))
    except OSError:  # such as a broken link, which raises when its sample is read
        numbers = "- -"
    return f"{numbers} {os.path.abspath(os.fsdecode(path))}"


def _status_in(stamp: Stamp) -> FileStamp:
    return FileStamp.parse(" ".join(stamp.split(" ", 2)[:2]))


def _same_in_a_copy(stamp: Stamp) -> str:
    """Its size, time of modification and path."""
    size, times, path = stamp.split(" ", 2)
    return f"{size} {times.partition(':')[0]} {path}"


def _without_inode(stamp: Stamp) -> str:
    size, times, path = stamp.split(" ", 2)
    return f"{size} {times.rsplit(':', 1)[0]} {path}"


def _path_in(stamp: Stamp) -> str:
    return stamp.split(" ", 2)[2]


def _header_of(source: object) -> Image.Image:
    file = stored_in(source)
    return Image.open(io.BytesIO(file) if isinstance(file, bytes) else file)


def _decodes(source: object) -> bool:
    try:
        open_image(source).array()
    except Exception:
        return False
    return True


def _may_be_clipped(path: str) -> bool:
    """Whether an image has more than 8 bits, of which earlier releases cached a clipped copy."""
    if path.lower().endswith((".jpg", ".jpeg")):
        return False
    with suppress(Exception), warnings.catch_warnings(action="ignore"), Image.open(path) as image:
        return image.mode.startswith(("I", "F"))
    return False


def _begun_at(part: Path) -> int:
    return min(map(directory.begun_at, directory.builds_in(part)), default=0)
