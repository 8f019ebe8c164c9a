"""The private names of torchvision that we use, and what differs between its versions."""

from typing import Any

from torchvision import utils

# What its datasets call for `Image.fromarray`, since torchvision 0.23.
FROM_ARRAY = getattr(utils, "_Image_fromarray", None)


def fill_of(transform: Any, cls: type) -> Any:
    """What a padding transform of either version fills an input of that type with."""
    by_type = getattr(transform, "_fill", None)
    return transform.fill if by_type is None else by_type.get(cls, by_type.get("others", ...))


def drawn_parameters(transform: Any, image: Any) -> dict[str, Any]:
    """What a v2 transform draws for an image. The method became public in torchvision 0.21."""
    draw = getattr(transform, "make_params", None) or transform._get_params
    parameters: dict[str, Any] = draw([image])
    return parameters


def kept_log_ratios(transform: Any) -> list[float] | None:
    """The logarithms of its `ratio` that v2's `RandomResizedCrop` took when it was made."""
    kept = vars(transform).get("_log_ratio")
    return None if kept is None else kept.tolist()[:2]
