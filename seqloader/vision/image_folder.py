"""`ImageFolder`: torchvision's class on `Decode`, with a cache of decoded images.

It inherits the listing of files and classes, and replaces only how a sample is read.
"""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchvision import datasets
from torchvision.datasets.folder import default_loader, pil_loader

from seqloader.base.arguments import integer, local_folder
from seqloader.base.messages import name_of, warn
from seqloader.base.stored import Stored, fields, stored_as
from seqloader.reading.composites import label_of, reads_like
from seqloader.reading.recognition import Recognition, deferring_form, quicker_copy
from seqloader.reading.tables import NotATable
from seqloader.reading.take import table_of
from seqloader.vision import exact
from seqloader.vision.codecs import jpeg_library
from seqloader.vision.decode import Decode, first_resize
from seqloader.vision.geometry import sides_of
from seqloader.vision.image_cache import ImageCache

_USUAL_LOADERS = (default_loader, pil_loader)


@stored_as("ImageFolder")
class ImageFolder(Stored, datasets.ImageFolder):
    """torchvision's `ImageFolder`, with each image read through `Decode`.

    It has the same arguments, attributes and order, and makes the same random draws. Pixels differ
    slightly. With a `loader` of your own, it reads just as torchvision's class does.

    Args:
        cache_dir: where to keep the decoded images. Those that are new or have changed are decoded
            now. Several datasets may share one directory.
        short_side: the length to which a cached image's shorter side is reduced. With None, images
            are cached at their own size.
        exif_transpose: whether to turn each image upright first, as its EXIF orientation says.
    """

    # Named so as not to clash with a subclass's, which may not even call `__init__`.
    _seqloader_cache: ImageCache | None = None
    _seqloader_decode: Decode | None = None
    _seqloader_deferring: Callable[[Any], Any] | None = None  # a loader's stand-in for the `Decode`
    _seqloader_upright = False
    _stored = fields(
        image_cache="_seqloader_cache",
        decode="_seqloader_decode",
        exif_transpose="_seqloader_upright",
    )

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        loader: Callable[[str], Any] = default_loader,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        short_side: int | None = None,
        exif_transpose: bool = False,
    ) -> None:
        short_side = None if short_side is None else integer("short_side", short_side, 1)
        folder = None if cache_dir is None else local_folder("cache_dir", cache_dir)
        _check_caching(root, loader, folder, short_side)
        if exif_transpose:
            if loader not in _USUAL_LOADERS:
                raise ValueError(
                    "exif_transpose turns what torchvision's default loader gives. Leave out "
                    "loader, or call PIL.ImageOps.exif_transpose in yours."
                )
            self._seqloader_upright = True
        jpeg_library()
        super().__init__(root, transform, target_transform, loader, is_valid_file, allow_empty)
        self.cache_dir, self.short_side = cache_dir, short_side
        if folder is not None:
            paths = (path for path, _ in self.samples)
            self._seqloader_cache = ImageCache(paths, folder, short_side)
        if callable(transform):  # a subclass may have its own use for a list
            _decoder_of(self)

    def __len__(self) -> int:
        return len(self.samples)  # for `reads_like`, which takes another library's for a patch

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        if self.loader not in _USUAL_LOADERS:
            return super().__getitem__(index)  # type: ignore[no-any-return]
        path, target = self.samples[index]
        source = self._seqloader_cache.source_of(path) if self._seqloader_cache else path
        sample = (self._seqloader_deferring or _decoder_of(self))(source)
        return sample, target if self.target_transform is None else self.target_transform(target)


def _decoder_of(dataset: ImageFolder) -> Decode:
    decode, cache = dataset._seqloader_decode, dataset._seqloader_cache
    if decode is None or decode.transform is not dataset.transform:  # people swap it between epochs
        decode = Decode(dataset.transform, exif_transpose=dataset._seqloader_upright)
        dataset._seqloader_decode = decode
        if decode.transform is not None and cache and cache.has_reduced_images():
            _warn_of_enlarging(first_resize(decode), dataset.short_side)
    return decode


def _warn_of_enlarging(resize: Any, short_side: int | None) -> None:
    if resize is None:
        warn(
            "This transform works on each image at its original size, so the smaller cached "
            "one is enlarged for it, which is slow and blurred. Start with torchvision's "
            "Resize or RandomResizedCrop, with any interpolation but nearest, or leave out "
            "short_side."
        )
    elif short_side is not None and (side := min(sides_of(resize))) > short_side:
        warn(
            f"{name_of(resize)} enlarges the cached images from {short_side} pixels to {side}, "
            f"which blurs them. Pass a short_side of at least {side}."
        )


def _check_caching(
    root: str | os.PathLike[str], loader: object, folder: Path | None, short_side: int | None
) -> None:
    if folder is None:
        if short_side is not None:
            raise ValueError("short_side is the size of the cached images. Pass a cache_dir too.")
    elif loader not in _USUAL_LOADERS:
        raise ValueError(
            "cache_dir keeps what torchvision's default loader gives. Leave out loader, or cache "
            "your own loader's images with seqloader.cache()."
        )
    elif folder.resolve().is_relative_to(Path(root).expanduser().resolve()):
        raise ValueError(
            f"A cache_dir inside {root} would be taken for a class. Put it somewhere else."
        )


@table_of.register(ImageFolder)
def _never_a_table(dataset: ImageFolder, found: Recognition) -> None:
    raise NotATable(f"{label_of(dataset)} reads each image on its own")


@quicker_copy.register(ImageFolder)
def _with_deferred_tail(dataset: ImageFolder, found: Recognition, may_defer: bool) -> Any:
    if not (may_defer and found.may_defer() and reads_like(dataset, ImageFolder)):
        return dataset
    found.watch_attributes(dataset)
    clone = copy.copy(dataset)
    clone._seqloader_deferring = deferring_form(decode := _decoder_of(clone))
    if dataset.loader in _USUAL_LOADERS:
        exact.report(decode, found)
        found.leave_alone(dataset._seqloader_decode)  # which may be of an earlier transform
    return clone
