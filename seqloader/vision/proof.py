"""Whether the kernels give exactly what the installed libraries give.

Exactness belongs to a version: Pillow 13, for one, changed the order of its two passes, which shows
in few pixels of few crops. So only the versions that the tests have covered are trusted, and each
process first tries some shapes and colours that were chosen to tell versions and builds apart.
"""

import io
import platform
import sys
from functools import cache

import numpy as np
import PIL
import torchvision
from PIL import Image, ImageEnhance

from seqloader.vision import kernels
from seqloader.vision.codecs import decode_jpeg
from seqloader.vision.geometry import rotation
from seqloader.vision.lazy_image import LazyImage

PROVED = {"Pillow": ((10, 0), (13, 0)), "torchvision": ((0, 19), (0, 29)), "timm": ((1, 0), (1, 0))}
# Old and new heights and widths, on either side of each rule for the order of the passes.
_RESIZES = (
    *((30, 20, 9, 10), (30, 20, 10, 10), (20, 9, 19, 30), (9, 30, 20, 11), (9, 8, 31, 17)),
    *((301, 3, 40, 2), (300, 3, 299, 2), (301, 3, 300, 2), (40, 41, 7, 6)),
)


def why_unproved(name: str, version: str) -> str | None:
    least, most = PROVED[name]
    numbers = tuple(int(each) if each.isdigit() else -1 for each in version.split(".")[:2])
    if least <= numbers <= most and "post" not in version:  # as Pillow-SIMD's versions have
        return None
    return f"they have not been proved to give what {name} {version} gives"


def why_timm_is_unproved() -> str | None:
    return why_unproved("timm", sys.modules["timm"].__version__)


@cache
def why_unproved_here() -> str | None:
    """Why the versions or the processor rule the exact path out, if they do."""
    if platform.machine().lower() not in ("x86_64", "amd64"):  # compilers fuse floats elsewhere
        return f"they have not been proved to give what Pillow gives on {platform.machine()}"
    versions = ("Pillow", PIL.__version__), ("torchvision", torchvision.__version__)
    return next(filter(None, (why_unproved(*each) for each in versions)), None)


def _noise(height: int, width: int) -> Image.Image:
    pixels = np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def _is_same(pixels: kernels.Words, picture: Image.Image) -> bool:
    return np.array_equal(pixels[..., :3], np.asarray(picture.convert("RGB")))


@cache
def kernels_match() -> bool:
    for number, (*size, height, width) in enumerate(_RESIZES):
        picture, method = _noise(*size), list(kernels.FILTERS)[number % 2]
        (image := LazyImage.of_picture(picture)).resize(height, width, method)
        expected = picture.resize((width, height), Image.Resampling[method.upper()])
        if not _is_same(image.pixels(), expected):
            return False
    pixels = np.asarray(picture := _noise(37, 41))
    found = [
        (kernels.recoloured("greyed", pixels), picture.convert("L")),
        (kernels.recoloured("hue_shifted", pixels, 0), picture.convert("HSV")),
        (
            kernels.recoloured("brightened", pixels, 1.3),
            ImageEnhance.Brightness(picture).enhance(1.3),
        ),
        (
            kernels.recoloured("contrasted", pixels, 0.7),
            ImageEnhance.Contrast(picture).enhance(0.7),
        ),
        (kernels.recoloured("saturated", pixels, 1.9), ImageEnhance.Color(picture).enhance(1.9)),
        (kernels.warped(pixels, rotation(30, 37, 41) or (), [0] * 3), picture.rotate(30)),
    ]
    return all(_is_same(*pair) for pair in found)


@cache
def decoders_match() -> bool:
    """Whether our JPEG library, stopping early, gives Pillow's pixels. That may be another one."""
    for subsampling in range(3):
        _noise(43, 21).save(file := io.BytesIO(), "JPEG", subsampling=subsampling)
        try:
            found = decode_jpeg(file.getvalue(), (43, 21), 1, 16)
        except ImportError:
            return False
        if not (found and _is_same(found.array[:16], Image.open(file).crop((0, 0, 21, 16)))):
            return False
    return True
