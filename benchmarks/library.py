"""The dataset classes of torch, torchvision and Hugging Face, over files that are written here."""

import pickle
import struct
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch.utils.data import TensorDataset
from torchvision import datasets, transforms


def tensors(count, directory):
    return TensorDataset(torch.rand(count, 32), torch.arange(count))


def mnist(count, directory):
    random = np.random.default_rng(0)
    (raw := directory / "MNIST" / "raw").mkdir(parents=True)
    for part, size in (("train", count), ("t10k", 1)):
        header = struct.pack(">4i", 2051, size, 28, 28)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(header + random.bytes(size * 28 * 28))
        labels = random.integers(0, 10, size, np.uint8).tobytes()
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, size) + labels)
    recipe = [transforms.ToTensor(), transforms.Normalize((0.1307,), (0.3081,))]
    return datasets.MNIST(directory, transform=transforms.Compose(recipe))


def cifar(count, directory):
    (folder := directory / datasets.CIFAR10.base_folder).mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (count, 3 * 32 * 32), np.uint8)
    labels = [number % 10 for number in range(count)]
    (folder / "test_batch").write_bytes(pickle.dumps({"data": pixels, "labels": labels}))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": []}))
    recipe = [
        transforms.RandomCrop(32, padding=4),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    ]
    with mock.patch.object(datasets.cifar, "check_integrity", return_value=True):  # of the md5
        return datasets.CIFAR10(directory, train=False, transform=transforms.Compose(recipe))


def arrow(count, directory):
    from datasets import Dataset, disable_progress_bars, load_from_disk

    disable_progress_bars()
    tokens = np.random.default_rng(0).integers(0, 30_000, (count, 128), np.int32)
    mask = np.ones_like(tokens, np.int8)
    columns = {"input_ids": tokens, "attention_mask": mask, "label": np.arange(count)}
    Dataset.from_dict(columns).save_to_disk(directory)
    return load_from_disk(directory).with_format("torch")


def image_folder(count, directory):
    """Parts of the two photographs that scikit-learn ships, at ImageNet's usual size."""
    from sklearn.datasets import load_sample_images

    random, photographs = np.random.default_rng(0), load_sample_images().images
    (directory / "photographs").mkdir()
    for index in range(count):
        top, left = random.integers(0, (427 - 375, 640 - 500))
        part = photographs[index % 2][top : top + 375, left : left + 500]
        Image.fromarray(part).save(directory / "photographs" / f"{index}.jpg", quality=90)
    recipe = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    return datasets.ImageFolder(directory, transforms.Compose(recipe))
