"""PIL images in the cache: their pixels, palette and `info`."""

from typing import Any

from PIL import Image, PngImagePlugin, TiffImagePlugin

from seqloader.caching.storage.conversions import from_storable, to_storable

# A cache names each image's class, and PIL imports a format's only on meeting such a file.
Image.preinit()
Image.init()


@to_storable.register(Image.Image)
def _image_parts(image: Image.Image) -> dict[str, Any]:
    pixels = image.tobytes()  # first, as it loads the file
    palette = image.palette and (image.getpalette(None), image.palette.mode)
    return {
        "pixels": pixels,
        "mode": image.mode,
        "size": image.size,
        "palette": palette and (bytes(palette[0] or ()), palette[1]),
        "info": _as_pairs(image.info),
    }


@from_storable.register(Image.Image)
def _make_image(cls: Any, parts: dict[str, Any]) -> Image.Image:
    image = Image.frombytes(parts["mode"], parts["size"], parts["pixels"])
    if parts["palette"]:
        image.putpalette(*parts["palette"])
    image.info = _as_dicts(parts["info"])
    return image


def _as_pairs(value: Any) -> Any:
    """Photos have too many sets of keys in their `info` for each set to get files of its own."""
    if type(value) is not dict:
        return value
    return {"pairs": [(key, _as_pairs(inner)) for key, inner in value.items()]}


def _as_dicts(value: Any) -> Any:
    if type(value) is not dict:
        return value
    return {key: _as_dicts(inner) for key, inner in value["pairs"]}


@to_storable.register(TiffImagePlugin.IFDRational)
def _ratio_parts(ratio: TiffImagePlugin.IFDRational) -> tuple[Any, ...]:
    return ratio.numerator, ratio.denominator


@to_storable.register(PngImagePlugin.iTXt)
def _text_parts(text: PngImagePlugin.iTXt) -> tuple[Any, ...]:
    return str(text), text.lang, text.tkey


@from_storable.register(TiffImagePlugin.IFDRational)
@from_storable.register(PngImagePlugin.iTXt)
def _make_info_value(cls: Any, parts: tuple[Any, ...]) -> Any:
    return cls(*parts)
