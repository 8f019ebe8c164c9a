"""Train a small convolutional network on CIFAR-10, with the usual random crops and flips.

The data code is what you would write for torch's loader, and both loaders give the same losses.
CIFAR-10 is the work of Alex Krizhevsky, Vinod Nair and Geoffrey Hinton.
"""

import argparse
import pickle
import socket
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn
from torchvision import datasets, transforms

import seqloader

LOADERS = {"seqloader": seqloader.DataLoader, "torch": torch.utils.data.DataLoader}
TRANSFORM = transforms.Compose(
    [
        transforms.RandomCrop(32, padding=4),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    ]
)


def load_images(directory):
    socket.setdefaulttimeout(3)  # torchvision sets none, and would hang behind a firewall
    try:
        return datasets.CIFAR10(directory, download=True, transform=TRANSFORM)
    except (OSError, RuntimeError) as error:
        print(f"CIFAR-10 could not be downloaded ({error}). Using noise in ten tints instead.")
        return made_up_images(Path(directory, "made-up"))
    finally:
        socket.setdefaulttimeout(None)


def made_up_images(directory, count=4000):
    random = np.random.default_rng(0)
    labels, tints = random.integers(0, 10, count), random.integers(0, 128, (10, 3, 1))
    pixels = (tints[labels] + random.integers(0, 128, (count, 3, 32 * 32))).astype(np.uint8)
    (folder := directory / datasets.CIFAR10.base_folder).mkdir(parents=True, exist_ok=True)
    (folder / "test_batch").write_bytes(pickle.dumps({"data": pixels, "labels": labels.tolist()}))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("0123456789")}))
    with mock.patch.object(datasets.cifar, "check_integrity", return_value=True):  # of the md5
        return datasets.CIFAR10(directory, train=False, transform=TRANSFORM)


def make_network():
    layers = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--num-workers", type=int, default=0)
    parser.add_argument("--data", default="data", help="directory that CIFAR-10 is downloaded to")
    parser.add_argument("--loader", choices=list(LOADERS), default="seqloader")
    parser.add_argument("--no-cuda", action="store_true")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() and not options.no_cuda else "cpu"

    images = load_images(options.data)
    loader = LOADERS[options.loader](images, 128, shuffle=True, num_workers=options.num_workers)
    if options.loader == "seqloader":
        print(loader.explain())

    torch.manual_seed(0)
    network = make_network().to(device)
    optimiser, start = torch.optim.Adam(network.parameters()), time.perf_counter()
    for epoch in range(1, options.epochs + 1):
        losses = []
        for batch, labels in loader:
            loss = nn.functional.cross_entropy(network(batch.to(device)), labels.to(device))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.detach())
        print(f"Epoch {epoch}: mean loss {torch.stack(losses).mean():.6f}", flush=True)

    trained = time.perf_counter()
    rate = sum(len(labels) for _, labels in loader) / (time.perf_counter() - trained)
    print(
        f"Trained in {trained - start:.1f} s. The loader alone gives {rate:,.0f} images a second."
    )


if __name__ == "__main__":
    main()
