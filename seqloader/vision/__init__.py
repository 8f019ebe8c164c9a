"""torchvision's datasets and transforms, by the batch. It is imported once one of them is met."""

from seqloader.vision import datasets, transforms  # noqa: F401  # they register their handlers
