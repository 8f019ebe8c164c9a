"""Datasets as users write or download them. Each sample carries its own index as its label."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, TensorDataset
from torchvision import transforms

import seqloader
from benchmarks import library


def normalise(pixels):
    return (pixels.astype(np.float32) / 255 - 0.1307) / 0.3081


class Digits(Dataset):
    def __init__(self, count):
        self.pixels = np.random.default_rng(0).integers(0, 256, (count, 28, 28), np.uint8)

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return normalise(self.pixels[index]), index


class Records(Dataset):
    def __init__(self, count):
        random = np.random.default_rng(0)
        self.fields = {f"field{n}": random.integers(0, 30_000, (count, 128)) for n in range(8)}
        self.fields["field0"][:, 0] = np.arange(count)

    def __len__(self):
        return len(self.fields["field0"])

    def __getitem__(self, index):
        return {name: values[index] for name, values in self.fields.items()}


class Images(Dataset):
    def __init__(self, count):
        self.images = torch.rand(count, 3, 224, 224)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], index


class Jpegs(Dataset):
    def __init__(self, count, directory):
        random = np.random.default_rng(0)
        self.paths = [directory / f"{index}.jpg" for index in range(count)]
        for path in self.paths:
            # Enlarged noise has about a photograph's detail, and so its size and decoding time.
            noise = Image.fromarray(random.integers(0, 256, (75, 100, 3), np.uint8))
            noise.resize((500, 375), Image.Resampling.BICUBIC).save(path, quality=85)
        self.transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(224),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
            ]
        )

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            return self.transform(image.convert("RGB")), index


@seqloader.vectorized
class Table(Dataset):
    def __init__(self, count):
        self.x = np.random.default_rng(0).random((count, 32), np.float32)
        self.y = np.arange(count)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Workload(NamedTuple):
    make: Callable[[Path], Dataset]  # given a scratch directory
    batch_size: int
    best_target: float
    two_worker_target: float | None = None  # those without one have no limit to race
    columns_of: Callable | None = None  # the arrays, if a sample is nothing but their rows
    indices_of: Callable = lambda fields: fields[1]
    no_worker_target: float = 1
    repeats: bool = True  # whether a sample is the same each time that it is read


def tabular(count):
    return TensorDataset(torch.rand(count, 32), torch.arange(count))


WORKLOADS = {
    "tabular": Workload(
        lambda _: tabular(200_000),
        256,
        70,
        100,
        lambda data: dict(zip("xy", data.tensors, strict=True)),
    ),
    "digits": Workload(lambda _: Digits(60_000), 64, 5, 5),
    "records": Workload(
        lambda _: Records(20_000),
        32,
        10,
        10,
        lambda data: data.fields,
        lambda fields: fields[0][:, 0],
    ),
    "images": Workload(
        lambda _: Images(4_096),
        64,
        1.6,
        4,
        lambda data: {"x": data.images, "y": torch.arange(len(data))},
        no_worker_target=1.5,
    ),
    "jpeg": Workload(lambda directory: Jpegs(1_024, directory), 32, 1.15, 1.15, repeats=False),
    "mnist": Workload(library.mnist, 64, 60),
    "cifar": Workload(library.cifar, 128, 12, repeats=False),
    "arrow": Workload(library.arrow, 32, 12, indices_of=lambda fields: fields[-1]),
    "vectorized": Workload(lambda _: Table(200_000), 256, 25),
    "imagefolder": Workload(library.image_folder, 32, 1.45, repeats=False),
}
