"""torchvision's datasets that keep their images in memory, as tables."""

from typing import Any

import numpy as np
from PIL import Image
from torchvision import datasets

from seqloader.sources.composites import label_of, reads_like
from seqloader.sources.tables import ArrayTable, Column, NotATable, Table, ZippedTable
from seqloader.sources.take import table_of
from seqloader.sources.transforms import transformed_table, verified


@table_of.register(datasets.MNIST)
def _table_of_mnist(dataset: Any) -> Table:
    label = label_of(dataset)
    if type(dataset) is not datasets.MNIST or not reads_like(dataset, datasets.MNIST):
        raise NotATable(f"{label} may have changed how torchvision's class is read")
    if dataset.target_transform is not None:
        raise NotATable("target_transform runs on each sample")
    pixels, targets = np.asarray(dataset.data), np.asarray(dataset.targets)
    if pixels.dtype != np.uint8 or targets.dtype != np.int64 or targets.shape != pixels.shape[:1]:
        raise NotATable(f"the data or targets of {label} are not as torchvision loads them")
    column = Column(Image.Image, (1, *pixels.shape[1:]), pixels.dtype)
    images = transformed_table(ArrayTable(pixels[:, None], column, True), dataset.transform)
    labels = ArrayTable(targets, Column(int, (), targets.dtype), True)
    return verified(ZippedTable([images, labels], tuple), dataset, label)
