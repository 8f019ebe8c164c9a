"""Turning an image upright, as its EXIF orientation asks, without decoding it any sooner."""

from PIL import ExifTags, Image, ImageOps

from seqloader.vision.lazy_image import Info, LazyImage, Pixels

# For each orientation, whether the stored rows are reversed, whether the columns are, and whether
# the two then change places.
_TURNS = {
    2: (False, True, False),
    3: (True, True, False),
    4: (True, False, False),
    5: (False, False, True),
    6: (True, False, True),
    7: (True, True, True),
    8: (False, True, True),
}


def upright(image: LazyImage) -> LazyImage:
    """A newly opened image as `ImageOps.exif_transpose` gives it, so its `info` loses the tag."""
    holder = Image.new("L", (1, 1))  # Pillow looks for the orientation in several entries of `info`
    holder.info = dict(image.info())
    try:
        turn = _TURNS.get(holder.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow has many for damaged metadata, which does the pixels no harm
        turn = None
    if turn is None:
        return image
    (_, _, height, width), (reverses_rows, reverses_columns, swaps) = image.box, turn

    def read(reduction: float, rows: int) -> Pixels:
        array, y_scale, x_scale = image._read(reduction, height if reverses_rows or swaps else rows)
        # A reduced JPEG's last pixel may stand for a mere sliver, and would shift all the others.
        if reverses_rows:
            array = array[: max(1, round(height * y_scale))][::-1]
            y_scale = array.shape[0] / height
        if reverses_columns:
            array = array[:, : max(1, round(width * x_scale))][:, ::-1]
            x_scale = array.shape[1] / width
        if swaps:
            return Pixels(array.swapaxes(0, 1), x_scale, y_scale)
        return Pixels(array, y_scale, x_scale)

    def info() -> Info:
        return ImageOps.exif_transpose(holder).info

    return LazyImage(width, height, read, info) if swaps else LazyImage(height, width, read, info)
