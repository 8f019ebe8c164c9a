"""`cache_images`: the image cache for any sequence of paths or of encoded images.

The sequence is read through once, for each image's key in the cache, and then again wherever one is
missing. The result holds the keys alone, so it needs neither the sequence nor room for its bytes.
"""

import copy
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, overload

import numpy as np

from seqloader.base.arguments import check_sequence, integer, local_folder
from seqloader.base.messages import type_name
from seqloader.base.stored import Stored, fields, stored_as
from seqloader.vision.cached_image import CachedImage
from seqloader.vision.codecs import jpeg_library, open_image, stored_in
from seqloader.vision.image_cache import ImageCache, Stamp, is_of_bytes, stamp_of_bytes
from seqloader.vision.orientation import upright


def cache_images(
    images: Any,
    cache_dir: str | os.PathLike[str],
    *,
    short_side: int | None = None,
    exif_transpose: bool = False,
) -> Sequence[CachedImage]:
    """Decode images once, and return a sequence that reads their pixels from mapped files.

    `Decode` takes each item, and draws its crops in the original's coordinates. `np.asarray(item)`
    is a new uint8 RGB array of shape (H, W, 3), at the size that was cached. `item.height` and
    `item.width` are the original's. A later call decodes only the images that are new or have
    changed.

    Args:
        images: a sequence of paths, of files' bytes or of Hugging Face's `{"bytes", "path"}`, such
            as a list, a pandas Series, a `Pipeline` or a Hugging Face `Image` column.
        cache_dir: where to keep the decoded images. Several datasets may share one directory.
        short_side: the length to which a cached image's shorter side is reduced. With None, images
            are cached at their own size.
        exif_transpose: whether to turn each item upright as its EXIF says, as `cv2.imread` does.
            Those of a Hugging Face column that decodes its images always are, as in the column.
    """
    short_side = None if short_side is None else integer("short_side", short_side, 1)
    folder = local_folder("cache_dir", cache_dir)
    if isinstance(images, str | bytes | os.PathLike):
        raise TypeError(
            f"cache_images() needs a sequence of images, not one {type_name(images)}. For a "
            'folder, pass sorted(Path(folder).glob("*.jpg")).'
        )
    jpeg_library()
    if _is_plain_image_column(images):
        images, exif_transpose = _Undecoded(images), exif_transpose or images.features.decode
    elif hasattr(type(images), "iloc"):  # pandas indexes by label
        images = images.to_numpy()
    check_sequence(images, "cache_images()")
    return CachedImages(images, folder, short_side, exif_transpose)


@stored_as("CachedImages")
class CachedImages(Stored, Sequence[CachedImage]):
    """The images of a sequence, in its order. It is pickled without their pixels."""

    _stored = fields(keys="_keys", image_cache="_cache", exif_transpose="_exif_transpose")

    def __init__(
        self, images: Sequence[object], folder: Path, short_side: int | None, exif_transpose: bool
    ) -> None:
        self._keys = [_key_of(_path_or_bytes(images, index)) for index in range(len(images))]
        indices = {key: index for index, key in enumerate(self._keys)}

        def fetch(stamp: Stamp) -> object:
            index = indices[stamp]
            data = _path_or_bytes(images, index)
            if _key_of(data) != stamp:
                raise ValueError(
                    f"Image {index} was another one when it was read again. Shuffle and augment "
                    "after cache_images()."
                )
            return _named(data, index)

        paths = (key for key in indices if not is_of_bytes(key))
        self._cache = ImageCache(paths, folder, short_side, filter(is_of_bytes, indices), fetch)
        self._exif_transpose = bool(exif_transpose)

    def __len__(self) -> int:
        return len(self._keys)

    @overload
    def __getitem__(self, index: int) -> CachedImage: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> CachedImage | Self:
        if isinstance(index, slice):
            part = copy.copy(self)
            part._keys = self._keys[index]
            return part
        source = self._cache.source_of(self._keys[index])
        image = open_image(_named(source, index) if isinstance(source, bytes) else source)
        return CachedImage.of(upright(image) if self._exif_transpose else image)

    def __repr__(self) -> str:
        return f"<{len(self):,} cached images>"


def _path_or_bytes(images: Sequence[object], index: int) -> str | bytes:
    image = stored_in(images[index])
    if isinstance(image, str | os.PathLike):
        return os.path.abspath(os.fsdecode(image))
    is_flat = isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim == 1
    if is_flat or isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    raise TypeError(
        'cache_images() takes paths, files\' bytes and {"bytes", "path"}, but image '
        f"{index} is a {type_name(image)}. Give it images that are not yet decoded, and none that "
        "is missing."
    )


def _key_of(image: str | bytes) -> str:
    return image if isinstance(image, str) else stamp_of_bytes(image)


def _named(data: str | bytes, index: int) -> dict[str, object]:
    """An image's bytes, with what an error is to call them."""
    return {"bytes": data, "path": f"image {index}"}


def _is_plain_image_column(images: Any) -> bool:
    """Whether it is a Hugging Face `Image` column that does nothing to its files but open them."""
    datasets: Any = sys.modules.get("datasets")
    if type(images) is not getattr(datasets, "Column", None):
        return False
    return (
        isinstance(images.source, datasets.Dataset)
        and images.source.format["type"] != "custom"
        and isinstance(images.features, datasets.Image)
        and images.features.mode in (None, "RGB")
    )


class _Undecoded:
    """The `{"bytes", "path"}` of a Hugging Face `Image` column."""

    def __init__(self, column: Any) -> None:
        self._rows = column.source.with_format("arrow", [column.column_name])
        self._name = column.column_name

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> object:
        return self._rows[index][self._name][0].as_py()
