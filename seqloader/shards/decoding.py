"""`decode_sample`: from the bytes of a tar's members to values, by their suffixes.

It follows WebDataset's conventions, except that it unpickles nothing, and converts no image whose
values that would change.
"""

import gzip
import io
import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from seqloader.base.messages import add_note, import_extra, type_name
from seqloader.shards.blocks import MAX_SAMPLE_BYTES, too_large

if TYPE_CHECKING:
    from PIL.Image import Image


def decode_sample(sample: Mapping[str, Any], keep: Collection[str] = ()) -> dict[str, Any]:
    """A sample of a tar with its usual suffixes decoded. Others, pickles among them, stay bytes.

    Text becomes a string, `cls` an integer, JSON its value, `npy` an array, `npz` a dict of arrays
    and an image a PIL image. Any of them may be followed by `.gz`.

    A `jpg` of 8 bits is in RGB, and so is any other image that loses nothing by it. One with a
    palette, transparency, several frames, or other than 8 bits stays as Pillow opens it, since
    its values may be classes or depths.

    >>> decode_sample({"__key__": "a", "cls": b"7", "meta.json": b"[1]", "bin": b"?"})
    {'__key__': 'a', 'cls': 7, 'meta.json': [1], 'bin': b'?'}

    Args:
        keep: the suffixes to leave as bytes, such as those that `vision.Decode` is to decode.
    """
    if not isinstance(sample, Mapping):
        raise TypeError(
            f"decode_sample takes one sample, not a {type_name(sample)}. For all of them, use "
            "Pipeline(shards).map(decode_sample)."
        )
    decoded = dict(sample)
    for name, value in sample.items():
        if type(value) is bytes and name not in ([keep] if isinstance(keep, str) else keep):
            try:
                decoded[name] = _decoded(name.lower(), value)
            except Exception as error:
                add_note(error, f"Raised while decoding {name!r} of {sample.get('__key__')!r}.")
                raise
    return decoded


def _decoded(name: str, data: bytes) -> Any:
    suffix = name.removesuffix(".gz").rpartition(".")[2]
    if suffix not in _DECODERS:
        return data
    if name.endswith(".gz"):
        with gzip.open(io.BytesIO(data)) as stream:
            if stream.seek(MAX_SAMPLE_BYTES + 1) > MAX_SAMPLE_BYTES:
                raise too_large("Once decompressed, it")
        data = gzip.decompress(data)
    return _DECODERS[suffix](data)


def _opened(data: bytes) -> "Image":
    pillow = import_extra("PIL.Image", "vision", "Decoding an image")
    image: Image = pillow.open(io.BytesIO(data))
    return image


def _photograph(data: bytes) -> "Image":
    """A member that is named as a JPEG. Those from the web are often of another format."""
    image = _opened(data)
    return image if image.mode.startswith(("I", "F")) else image.convert("RGB")


def _image(data: bytes) -> "Image":
    image = _opened(data)
    if image.mode.startswith("RGB") and re.search(";16[BLN]", str(getattr(image, "tile", ""))):
        raise ValueError(
            "This image has several channels of 16 bits, of which Pillow would keep 8. Name its "
            "suffix in keep=, and decode the bytes with a library such as OpenCV."
        )
    image.load()
    is_opaque = image.mode in ("LA", "RGBA") and image.getchannel("A").getextrema() == (255, 255)
    is_colour = is_opaque or image.mode in ("L", "RGB", "CMYK", "YCbCr")
    return image.convert("RGB") if is_colour and not getattr(image, "is_animated", False) else image


def _arrays(data: bytes) -> Any:
    loaded = np.load(io.BytesIO(data), allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return loaded
    with loaded:
        if sum(member.file_size for member in loaded.zip.infolist()) > MAX_SAMPLE_BYTES:
            raise too_large("Once decompressed, it")
        return dict(loaded)


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["txt", "text", "transcript"], lambda data: data.decode("utf-8-sig")),
    **dict.fromkeys(["cls", "cls2", "class", "index", "id"], int),
    **dict.fromkeys(["json", "jsn"], json.loads),
    **dict.fromkeys(["npy", "npz"], _arrays),
    **dict.fromkeys(["jpg", "jpeg"], _photograph),
    **dict.fromkeys(["png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm"], _image),
}


decode_sample.__module__ = "seqloader"  # as pickles of pipelines name it
