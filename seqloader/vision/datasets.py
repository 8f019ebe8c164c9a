"""torchvision's datasets that are not traced whole: folders, and those with an unknown transform.

MNIST, CIFAR and their like are traced as any dataset is. If a transform stops that, the known ones
after it are still deferred to the collate. That holds for the exact classes alone, as a subclass or
a patch may look at what its transform gives.
"""

import copy
from typing import Any

from torchvision import datasets

from seqloader.reading.composites import reads_like
from seqloader.reading.recognition import Recognition, quicker_copy
from seqloader.reading.tables import Table
from seqloader.reading.take import table_of
from seqloader.vision.folders import folder_table

_FOLDERS = (datasets.DatasetFolder, datasets.ImageFolder, datasets.ImageNet)
# These return what their `transform` gives without looking at it.
_KNOWN = (
    *(datasets.MNIST, datasets.FashionMNIST, datasets.KMNIST, datasets.EMNIST, datasets.QMNIST),
    *(datasets.CIFAR10, datasets.CIFAR100, datasets.SVHN, datasets.STL10, datasets.USPS, *_FOLDERS),
)


@table_of.register(datasets.DatasetFolder)
def _table_of_folder(dataset: Any, found: Recognition) -> Table | None:
    if found.is_tracing or not _is_as_shipped(dataset):  # its table is of no use inside another
        return table_of.registry[object](dataset, found)
    found.watch_attributes(dataset)
    return folder_table(dataset, found)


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


def _is_as_shipped(dataset: Any) -> bool:
    return type(dataset) in _KNOWN and reads_like(dataset, type(dataset))
