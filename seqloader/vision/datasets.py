"""torchvision's datasets: those in memory as tables, or else with their last steps deferred.

MNIST, CIFAR and their like hold one array of pixels, and make a PIL image of a row only to
transform it. If each transform has a batched form, the array is read by the batch instead. That
holds for the exact classes alone, as a subclass or a patch may read otherwise.
"""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision import datasets

from seqloader.batches.memory import Memory
from seqloader.reading.composites import label_of, reads_like
from seqloader.reading.recognition import Recognition, quicker_copy
from seqloader.reading.tables import (
    OBJECTS,
    Column,
    Drawn,
    FetchedTable,
    NotATable,
    Rows,
    Table,
    ZippedTable,
    draw_integers,
)
from seqloader.reading.take import as_table, table_of
from seqloader.reading.transforms import TransformedTable
from seqloader.vision import steps
from seqloader.vision.folders import folder_table

_MNISTS = (datasets.MNIST, datasets.FashionMNIST, datasets.KMNIST, datasets.EMNIST, datasets.QMNIST)
_CIFARS = (datasets.CIFAR10, datasets.CIFAR100)
_CHANNELS_FIRST = (datasets.SVHN, datasets.STL10)  # whose targets are called `labels`
_IN_MEMORY = (*_MNISTS, *_CIFARS, *_CHANNELS_FIRST, datasets.USPS)
# These return what their `transform` gives without looking at it.
_KNOWN = (*_IN_MEMORY, datasets.DatasetFolder, datasets.ImageFolder, datasets.ImageNet)


@table_of.register(datasets.VisionDataset)
def _table_of_images(dataset: Any, found: Recognition) -> Table | None:
    if (marked := table_of.registry[object](dataset, found)) is not None:
        return marked
    if not _is_as_shipped(dataset):
        if isinstance(dataset, _KNOWN):
            raise NotATable(f"{label_of(dataset)} is a subclass of torchvision's, or is patched")
        return None
    found.watch_attributes(dataset)
    if type(dataset) not in _IN_MEMORY:
        return folder_table(dataset, found)
    images, targets = _images_of(dataset), _targets_of(dataset)
    if dataset.transform is not None:
        images = found.transformed(images, dataset.transform)
    # The user's target_transform must run once for each sample, so it is left out of the check.
    plain = copy.copy(dataset)
    plain.target_transform = None
    table = found.verified(ZippedTable([images, targets], tuple), plain)
    if dataset.target_transform is None:
        return table
    found.may_draw = True
    return _WithTargetTransform(images, dataset)


@quicker_copy.register(datasets.VisionDataset)
def _with_deferred_transform(dataset: Any, found: Recognition, may_defer: bool) -> Any:
    if not (may_defer and _is_as_shipped(dataset)):
        return dataset
    found.watch_attributes(dataset)
    if dataset.transform is None or (deferring := found.deferring([dataset.transform])) is None:
        return dataset
    clone = copy.copy(dataset)
    clone.transform = deferring
    return clone


class _WithTargetTransform(Table):
    """Images by the batch, and targets through the user's function one by one.

    That function may draw, so each image's numbers are drawn just before its target's call.
    """

    is_cheap = is_composable = False

    def __init__(self, images: Table, dataset: Any) -> None:
        self._images = images
        self._dataset = dataset
        self.layout = images.layout, Column(object, (), OBJECTS)
        self.length = images.length

    def read(self, rows: Rows, memory: Memory, drawn: Drawn = None) -> list[NDArray[Any]]:
        ranges, transform = self._images.ranges, self._dataset.target_transform
        numbers, targets = [], np.empty(len(rows), OBJECTS)
        for place, target in enumerate(_read_targets(self._dataset, rows)):
            if ranges:
                numbers.append(draw_integers(1, ranges))
            try:
                targets[place] = transform(target)
            except Exception as error:
                raise NotATable.after("the target_transform", error) from error
        return [
            *self._images.read(rows, memory, np.concatenate(numbers) if ranges else None),
            targets,
        ]


def _is_as_shipped(dataset: Any) -> bool:
    return type(dataset) in _KNOWN and reads_like(dataset, type(dataset))


def _images_of(dataset: Any) -> Table:
    """The pixels, as a column of PIL images."""
    cls, data = type(dataset), dataset.data
    is_usual = type(data) is (torch.Tensor if cls in _MNISTS else np.ndarray)
    if is_usual and cls in _CIFARS and data.ndim == 4:
        data = data.transpose(0, 3, 1, 2)  # which is how it lies in memory
    if not (is_usual and (table := _as_table(data)) and table.layout.dtype == np.uint8):
        raise NotATable(f"the data of {label_of(dataset)} is not the bytes that torchvision loads")
    if cls in (*_CIFARS, *_CHANNELS_FIRST) and data.ndim == 4 and data.shape[1] == 3:
        return TransformedTable(table, [steps.retype(table.layout, Image.Image)])
    if cls not in _CHANNELS_FIRST and data.ndim == 3:
        return TransformedTable(table, [steps.channels_first(table.layout, Image.Image)])
    raise NotATable(f"the images of {label_of(dataset)} are neither grey nor RGB")


def _targets_of(dataset: Any) -> Table:
    """The targets. Like the images, they are read as they are at each batch."""
    table = None if type(dataset) is datasets.QMNIST else _as_table(_held_targets(dataset))
    if table and (table.layout.row_shape, table.layout.dtype) == ((), np.int64):
        return table
    read = partial(_read_targets, dataset)
    return FetchedTable(read, Column(object, (), OBJECTS), len(dataset), is_cheap=False)


def _as_table(held: Any) -> Table | None:
    """A plain array or tensor as a table of one column."""
    table = as_table(held) if type(held) in (torch.Tensor, np.ndarray) else None
    return table if table and isinstance(table.layout, Column) else None


def _held_targets(dataset: Any) -> Any:
    return dataset.labels if type(dataset) in _CHANNELS_FIRST else dataset.targets


def _read_targets(dataset: Any, rows: Rows) -> NDArray[Any]:
    """Each row's target, as `__getitem__` would hand it to `target_transform`."""
    held, cls = _held_targets(dataset), type(dataset)
    try:
        if type(held) in (torch.Tensor, np.ndarray) and held.ndim == 1 and cls not in _CIFARS:
            targets = held[rows].tolist()
        else:
            targets = [held[row] for row in rows.tolist()]
        if cls is datasets.QMNIST:
            targets = [int(each[0]) for each in targets] if dataset.compat else targets
        elif cls not in _CIFARS:
            targets = map(int, targets)
        return np.fromiter(targets, OBJECTS, len(rows))
    except Exception as error:
        raise NotATable.after("reading the targets", error) from error
