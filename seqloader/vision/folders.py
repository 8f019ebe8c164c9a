"""Reading the files of torchvision's `ImageFolder` exactly, but only as far down as the crop.

Pillow still reads each header, and any file that is not a sound JPEG, so every error and warning is
its own.
"""

import io
import random
from typing import Any

import torch
from PIL import Image
from torchvision import get_image_backend
from torchvision.datasets import folder

from seqloader.vision.codecs import decode_jpeg
from seqloader.vision.lazy_image import LazyImage, Pixels
from seqloader.vision.pillow_memory import words_of
from seqloader.vision.transforms import is_as_shipped


def loads_with_pil(dataset: Any) -> bool:
    is_default = is_as_shipped(dataset.loader, "default_loader") and get_image_backend() == "PIL"
    return is_as_shipped(folder.pil_loader if is_default else dataset.loader, "pil_loader")


def load_lazily(path: str) -> LazyImage | Image.Image:
    """What torchvision's loader gives, or for a JPEG a `LazyImage` that will come to the same."""
    with open(path, "rb", buffering=0) as file:
        data = file.read()
    try:
        header = Image.open(io.BytesIO(data), formats=["JPEG"])
    except Exception:  # whose message would lack the file's name
        return folder.pil_loader(path)  # type: ignore[no-any-return]
    size, limit = header.size[::-1], Image.MAX_IMAGE_PIXELS
    is_huge = limit is not None and size[0] * size[1] > limit
    if header.format != "JPEG" or header.mode not in ("RGB", "L") or is_huge:
        return header.convert("RGB")
    states = torch.default_generator.get_state(), random.getstate()

    def read(reduction: float, rows: int) -> Pixels:
        try:
            return decode_jpeg(data, size, 1, rows) or Pixels(words_of(header.convert("RGB")))
        except Exception:  # under torch's loader it fails before a transform has drawn
            torch.default_generator.set_state(states[0])
            random.setstate(states[1])
            raise

    image = LazyImage(*size, read, header.info.copy)
    image.is_exact = True
    return image
