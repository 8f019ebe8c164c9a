"""`decode_sample` gives photographs in RGB, and keeps the values of every other image."""

import io
import zlib

import numpy as np
import pytest
from PIL import Image

from seqloader import decode_sample

VALUES = Image.fromarray(np.array([[0, 1], [15, 255]], np.uint8))


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def decoded(suffix, data):
    return decode_sample({suffix: data})[suffix]


@pytest.mark.parametrize(
    ("image", "kind"),
    [
        (VALUES.convert("P"), "png"),
        (VALUES.convert("1"), "png"),
        (Image.merge("RGBA", [VALUES] * 4), "png"),
        (Image.fromarray(np.array([[100, 60000]], np.uint16)), "png"),
        (Image.fromarray(np.array([[-5, 70000]], np.int32)), "tiff"),
        (Image.fromarray(np.array([[0.25, 900]], np.float32)), "tiff"),
    ],
)
def test_masks_and_depths_keep_their_values(image, kind):
    assert np.array_equal(decoded(kind, encoded(image, kind)), image)


def test_every_frame_is_kept():
    data = encoded(VALUES, "tiff", save_all=True, append_images=[VALUES.rotate(90)])
    (image := decoded("tif", data)).seek(1)
    assert np.array_equal(image, VALUES.rotate(90))


@pytest.mark.parametrize(
    ("mode", "kind", "suffix"),
    [("L", "png", "png"), ("RGBA", "png", "png"), ("CMYK", "jpeg", "jpg"), ("P", "png", "jpg")],
)
def test_photographs_are_rgb(mode, kind, suffix):
    assert decoded(suffix, encoded(VALUES.convert(mode), kind)).mode == "RGB"


def test_colours_of_16_bits_are_refused():
    data = bytearray(encoded(Image.new("RGB", (2, 1)), "png"))
    data[19], data[24] = 1, 16  # in the header: half the width, and twice the bits
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
    with pytest.raises(ValueError, match=r"16 bits.*keep="):
        decoded("png", bytes(data))
