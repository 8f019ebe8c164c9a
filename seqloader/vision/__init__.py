"""torchvision's datasets and transforms, by the batch. It is imported once one of them is met."""

# They register their handlers.
from seqloader.vision import datasets, transforms, tv_tensors  # noqa: F401
