"""Train a small network on a folder of images, with the ImageNet recipe.

The folder has a subfolder for each class. Batches stay uint8 until they reach the device.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import v2

from seqloader import DataLoader, DevicePrefetch
from seqloader.vision import ImageFolder  # was: from torchvision.datasets import ImageFolder

AUGMENT = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.PILToTensor()])
NORMALIZE = v2.Compose(
    [
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


def made_up_images(root, count=192):
    """Blurred noise in three tints, for trying this without a dataset."""
    random = np.random.default_rng(0)
    for number in range(0 if root.exists() else count):
        noise = random.integers(0, 192, (30, 40, 3), np.uint8)
        noise[..., number % 3] += 63
        (folder := root / ("red", "green", "blue")[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise).resize((500, 375)).save(folder / f"{number}.jpg")
    return root


def make_network(classes):
    layers = [nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", help="without it, images are made up in data/tints")
    parser.add_argument("--cache-dir", help="keep the decoded images there")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--num-workers", type=int, default=2)
    parser.add_argument("--no-cuda", action="store_true")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() and not options.no_cuda else "cpu"

    root = options.root or made_up_images(Path("data", "tints"))
    caching = {"cache_dir": options.cache_dir, "short_side": 256} if options.cache_dir else {}
    images = ImageFolder(root, AUGMENT, **caching)
    loader = DataLoader(
        images,
        batch_size=32,
        shuffle=True,
        seed=0,
        num_workers=options.num_workers,
        persistent_workers=options.num_workers > 0,
    )

    torch.manual_seed(0)
    network = make_network(len(images.classes)).to(device)
    optimiser = torch.optim.Adam(network.parameters(), 0.01)
    for epoch in range(1, options.epochs + 1):
        right = 0
        for batch, labels in DevicePrefetch(loader, device):
            scores = network(NORMALIZE(batch))
            optimiser.zero_grad()
            nn.functional.cross_entropy(scores, labels).backward()
            optimiser.step()
            right += (scores.argmax(1) == labels).sum()
        print(f"Epoch {epoch}: {right / len(images):.0%} right", flush=True)

    start = time.perf_counter()
    rate = sum(len(labels) for _, labels in loader) / (time.perf_counter() - start)
    print(f"The loader alone gives {rate:,.0f} images a second.")


if __name__ == "__main__":
    main()
