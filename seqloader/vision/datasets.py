"""torchvision's datasets that cannot be traced: folders, and those with an unknown transform.

A loader reads a copy whose transform runs on the kernels, or else defers its known end to the
collate. That holds for the exact classes alone, as a subclass or a patch may look at what its
transform gives.
"""

import copy
from functools import partial
from typing import Any

from torchvision import datasets

from seqloader.reading.composites import reads_like
from seqloader.reading.recognition import Recognition, quicker_copy
from seqloader.reading.transforms import why_unknown
from seqloader.vision import chains, exact, proof
from seqloader.vision.folders import load_lazily, loads_with_pil

_FOLDERS = (datasets.DatasetFolder, datasets.ImageFolder, datasets.ImageNet)
# These return what their `transform` gives without looking at it.
_KNOWN = (
    *(datasets.MNIST, datasets.FashionMNIST, datasets.KMNIST, datasets.EMNIST, datasets.QMNIST),
    *(datasets.CIFAR10, datasets.CIFAR100, datasets.SVHN, datasets.STL10, datasets.USPS, *_FOLDERS),
)


@quicker_copy.register(datasets.VisionDataset)
def _with_quicker_transform(dataset: Any, found: Recognition, may_defer: bool) -> Any:
    if not (type(dataset) in _KNOWN and reads_like(dataset, type(dataset))):
        return dataset
    found.watch_attributes(dataset)
    if (transform := dataset.transform) is None:
        return dataset
    clone, is_folder = copy.copy(dataset), type(dataset) in _FOLDERS
    # On small images in memory, crops and flips are quicker by the batch than on the kernels.
    if (is_folder or _gains_by_sample(transform)) and exact.is_open(found, [transform]):
        clone.transform = partial(
            chains.run, [transform], may_defer=may_defer and found.may_defer()
        )
        if is_folder and loads_with_pil(dataset) and proof.decoders_match():
            clone.loader = load_lazily
        found.leave_alone(*exact.members([transform]))
        return clone
    clone.transform = found.deferring([transform]) if may_defer else None
    return dataset if clone.transform is None else clone


def _gains_by_sample(transform: Any) -> bool:
    unbatched = [
        each for each in exact.members([transform])[1:] or [transform] if why_unknown(each)
    ]
    return bool(chains.names_on_kernels(unbatched, is_exact=True))
