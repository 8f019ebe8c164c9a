"""torchvision's changes of colour on a `LazyImage`, with the same random draws, and its blur."""

from typing import Any

import numpy as np
from torchvision.transforms import v2

from seqloader.vision import kernels
from seqloader.vision.handlers import handles, is_drawn
from seqloader.vision.lazy_image import LazyImage
from seqloader.vision.torchvision_internals import drawn_parameters

_JITTERS = ("brightened", "contrasted", "saturated", "hue_shifted")
_FACTORS = ("brightness_factor", "contrast_factor", "saturation_factor", "hue_factor")
_NO_WEIGHT = 1e-4  # of a blur's centre. All those below this come to less than a level.


def _has_usual_hue(transform: Any, is_exact: bool) -> bool:
    return transform.hue is None or all(abs(each) <= 0.5 for each in transform.hue)


@handles("ColorJitter", can=_has_usual_hue, needs_kernels=True)
def _jitter(transform: Any, image: LazyImage) -> object:
    if isinstance(transform, v2.Transform):
        drawn = drawn_parameters(transform, None)
        order, factors = drawn["fn_idx"], [drawn[name] for name in _FACTORS]
    else:
        ranges = transform.brightness, transform.contrast, transform.saturation, transform.hue
        order, *factors = transform.get_params(*ranges)
    for number in order.tolist():
        name, amount = _JITTERS[number], factors[number]
        if amount is None or (name == "hue_shifted" and image.is_grey):
            continue
        amount = int(amount * 255) % 256 if name == "hue_shifted" else amount
        image.become(kernels.recoloured(name, image.pixels(), amount))
        if name != "saturated":
            image.info = dict  # as Pillow starts these from a new image
    return image


@handles("Grayscale", can=lambda each, _: each.num_output_channels in (1, 3), needs_kernels=True)
def _grey(transform: Any, image: LazyImage) -> object:
    return _greyed(image, transform.num_output_channels == 1)


@handles("RandomGrayscale", needs_kernels=True)
def _random_grey(transform: Any, image: LazyImage) -> object:
    return _greyed(image, image.is_grey) if is_drawn(transform.p) else image


def _greyed(image: LazyImage, is_one_channel: bool) -> LazyImage:
    image.become(kernels.recoloured("greyed", image.pixels()))
    image.is_grey = is_one_channel
    if not is_one_channel:
        image.info = dict
    return image


# torchvision's is one convolution over the whole square, which rounds otherwise.
@handles("GaussianBlur", can=lambda transform, is_exact: not is_exact, needs_kernels=True)
def _blur(transform: Any, image: LazyImage) -> object:
    across, down = (side // 2 for side in transform.kernel_size)
    if down >= image.box.height or across >= image.box.width:
        return None
    sigma = transform.get_params(*transform.sigma)
    image.become(kernels.blurred(image.pixels(), _weights(down, sigma), _weights(across, sigma)))
    image.info = dict
    return image


def _weights(radius: int, sigma: float) -> Any:
    weights = np.exp(-0.5 * (np.arange(radius + 1) / sigma) ** 2)
    weights = weights[weights > _NO_WEIGHT]
    return weights / (2 * weights.sum() - 1)
