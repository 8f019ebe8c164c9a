"""`show`: image samples, or the images of a batch, drawn as a labelled grid.

An item does not say which of its fields is the image. The largest that has the shape of one is
drawn, and the item's numbers and strings make its title.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.base.messages import import_extra
from seqloader.base.seqtools_views import is_batch_view
from seqloader.batches.collate import is_default_collate
from seqloader.batches.containers import children
from seqloader.diagnostics.describe import is_pil_image
from seqloader.reading.composites import walk

_CHANNELS = (1, 3, 4)
_MAX_TITLE = 30


def show(sequence: Sequence[Any], count: int) -> Any:
    pyplot = import_extra("matplotlib.pyplot", "plot", "show()")
    pictures = list(islice(_pictures(sequence), count))
    if not pictures:
        raise ValueError("There is nothing to show: the pipeline is empty.")
    columns = min(len(pictures), max(4, math.ceil(math.sqrt(len(pictures)))))
    rows = math.ceil(len(pictures) / columns)
    figure, grid = pyplot.subplots(
        rows, columns, figsize=(1.8 * columns, 2 * rows), squeeze=False, layout="constrained"
    )
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, (pixels, title) in zip(grid.flat, pictures, strict=False):
        axes.imshow(pixels, cmap="gray")
        axes.set_title(title, fontsize=9, parse_math=False)
    if "inline" in pyplot.get_backend():
        pyplot.show()
        # Or Jupyter would draw it a second time, as the cell's value.
        vars(figure)["_ipython_display_"] = lambda: None
    elif figure.canvas.required_interactive_framework:
        pyplot.show()
    return figure


def _pictures(sequence: Sequence[Any]) -> Iterator[tuple[NDArray[Any], str]]:
    batching = next((part for part in walk(sequence) if is_batch_view(part)), None)
    for position in range(len(sequence)):
        leaves = list(_leaves(sequence[position]))
        images = [leaf for leaf in leaves if _is_image(leaf) or getattr(leaf, "ndim", 0) > 2]
        if not images:
            raise ValueError(
                f"show() found no image in item {position}: it looks for a PIL image, or an array "
                "or tensor of shape (H, W), (C, H, W) or (H, W, C). describe() lists what the item "
                "holds."
            )
        image = max(images, key=lambda each: math.prod(np.shape(each)))
        is_stacked = batching is not None and len(sequence) == len(batching)
        is_stacked = is_stacked and is_default_collate(getattr(batching, "collate_fn", None))
        if is_stacked and np.ndim(image) == 2:
            raise ValueError("show() found a batch of vectors. Reshape each into an image first.")
        if is_stacked or not _is_image(image):
            columns = [leaf for leaf in leaves if np.ndim(leaf) and len(leaf) == len(image)]
            for row, pixels in enumerate(image):
                yield _as_pixels(pixels), _title([column[row] for column in columns])
        elif batching is not None and len(images) > 1:  # grouped, in a way that we cannot know
            yield from _pictures(batching.sequence)
            return
        else:
            yield _as_pixels(image), _title(leaves)


def _leaves(value: Any) -> Iterator[Any]:
    parts = children(value)
    is_column = isinstance(value, Sequence) and parts and all(map(np.isscalar, value))
    if parts is None or is_column:
        yield value
    else:
        for part in parts.values():
            yield from _leaves(part)


def _is_image(leaf: Any) -> bool:
    if not isinstance(leaf, np.ndarray | torch.Tensor):
        return is_pil_image(leaf)
    return leaf.ndim == 2 or (
        leaf.ndim == 3 and bool({leaf.shape[0], leaf.shape[2]} & {*_CHANNELS})
    )


def _as_pixels(image: Any) -> NDArray[Any]:
    if is_pil_image(image):
        return np.asarray(image.convert("RGBA"))
    if isinstance(image, torch.Tensor):
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() else image
    pixels = np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.dtype == np.uint8:
        return pixels
    # Normalised images lie outside the range that matplotlib draws.
    pixels = np.nan_to_num(pixels.astype(np.float32))
    low, high = min(pixels.min(), 0), max(pixels.max(), 1)
    scaled: NDArray[Any] = (pixels - low) / (high - low)
    return scaled


def _title(leaves: list[Any]) -> str:
    values = [leaf.item() if _is_one_number(leaf) else leaf for leaf in leaves]
    values = [value.name if isinstance(value, PurePath) else value for value in values]
    words = [f"{v:.3g}" if isinstance(v, float) else str(v) for v in values if np.isscalar(v)]
    title = ", ".join(words)
    return title if len(title) <= _MAX_TITLE else f"{title[: _MAX_TITLE - 1]}…"


def _is_one_number(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic | torch.Tensor) and math.prod(leaf.shape) == 1
