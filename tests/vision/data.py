"""Small datasets of torchvision's own classes, and the comparison with torch's loader."""

import numpy as np
import torch
from matplotlib import cbook
from PIL import Image
from torch.utils._pytree import tree_leaves
from torchvision import datasets

import seqloader
from tests.support import assert_matches_torch

LENGTH = 11


def pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, (LENGTH, *shape), np.uint8)


def contents(cls):
    """The attributes as the class's constructor leaves them, with smaller images."""
    labels = np.arange(LENGTH)
    if cls is datasets.QMNIST:
        targets = torch.arange(LENGTH * 8).reshape(-1, 8)
        return {"data": torch.from_numpy(pixels(7, 9)), "targets": targets, "compat": True}
    if issubclass(cls, datasets.MNIST):
        return {"data": torch.from_numpy(pixels(7, 9)), "targets": torch.from_numpy(labels)}
    if issubclass(cls, datasets.CIFAR10):
        return {"data": pixels(3, 7, 9).transpose(0, 2, 3, 1), "targets": labels.tolist()}
    if cls is datasets.USPS:
        return {"data": pixels(7, 9), "targets": labels.tolist()}
    if cls is datasets.STL10:
        return {"data": pixels(3, 9, 7).transpose(0, 1, 3, 2), "labels": labels.astype(np.uint8)}
    return {"data": pixels(3, 7, 9), "labels": labels}


IN_MEMORY = [
    getattr(datasets, name)
    for name in "MNIST FashionMNIST KMNIST EMNIST QMNIST CIFAR10 CIFAR100 SVHN STL10 USPS".split()  # noqa: SIM905
]


def make(cls, transform, target_transform=None):
    dataset = cls.__new__(cls)  # the constructors check the md5 of the real files
    datasets.VisionDataset.__init__(dataset, "", None, transform, target_transform)
    vars(dataset).update(contents(cls))
    return dataset


def write_folder(root):
    """Pictures of several sizes, in every mode that people's folders have."""
    noise = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    kinds = ["RGB.jpg", "L.jpg", "CMYK.jpg", "P.png", "RGBA.png", "LA.png", "1.png", "P.bmp"]
    for number, name in enumerate(kinds):
        (folder := root / f"class {number % 3}").mkdir(exist_ok=True)
        picture = Image.fromarray(noise).resize((200 + 9 * number, 180))
        picture.convert(name.partition(".")[0]).save(folder / name)
    return root


def with_strides(batches):
    return [batches, [leaf.stride() for leaf in tree_leaves(batches) if torch.is_tensor(leaf)]]


def assert_same_epochs(dataset, epochs=1, **options):
    """The same values, types, strides and final random states as under torch's loader."""

    def scenario(loader_class):
        loader = loader_class(dataset, **{"batch_size": 4, "shuffle": True, **options})
        return with_strides([list(loader) for _ in range(epochs)])

    assert_matches_torch(scenario)


def explained(dataset, **options):
    return " ".join(seqloader.DataLoader(dataset, 4, **options).explain().split())


def photograph():
    """Grace Hopper, in the US Navy's portrait that matplotlib ships: 512 × 600 pixels."""
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        return Image.open(file).convert("RGB")


def mean_difference(ours, theirs):
    """Of two images of the same type, dtype and shape, on a scale of 255 for floats from 0 to 1."""
    assert type(ours) is type(theirs) or isinstance(ours, Image.Image)
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    scale = 1 if ours.dtype == np.uint8 else 255
    return np.abs(ours.astype(float) - theirs).mean() * scale


def assert_close_with_same_draws(ours, theirs, limit, seeds=range(3)):
    for seed in seeds:
        results = [(torch.manual_seed(seed), read(), torch.rand(1))[1:] for read in (ours, theirs)]
        (our_image, our_next), (their_image, their_next) = results
        assert mean_difference(our_image, their_image) <= limit
        assert our_next == their_next
