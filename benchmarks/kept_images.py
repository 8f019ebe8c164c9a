"""What `cache_images` gains for an albumentations dataset that reads its JPEGs with OpenCV."""

import argparse
import os
import statistics
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks import library
from benchmarks.contestants import LOADERS
from benchmarks.images import turn
from benchmarks.isolation import in_isolation, prepare_to_fork
from benchmarks.report import describe_machine
from benchmarks.timing import in_turns
from seqloader.vision import cache_images

COUNT, BATCH_SIZE = 512, 16


def recipe():
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks PyPI for its version
    import albumentations

    crop, flip = albumentations.RandomResizedCrop((224, 224)), albumentations.HorizontalFlip()
    return albumentations.Compose(
        [crop, flip, albumentations.Normalize(), albumentations.ToTensorV2()]
    )


class Photos(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths, self.augment = paths, recipe()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.augment(image=self.read(index))["image"], index % 10

    def read(self, index):
        return cv2.cvtColor(cv2.imread(self.paths[index]), cv2.COLOR_BGR2RGB)


class KeptPhotos(Photos):
    def __init__(self, paths, cache_dir):
        super().__init__(paths)
        self.images = cache_images(paths, cache_dir, exif_transpose=True)

    def read(self, index):
        return np.asarray(self.images[index])


def measure(paths, cache_dir, rounds):
    plain, start = Photos(paths), time.perf_counter()
    kept = KeptPhotos(paths, cache_dir)
    print(f"  building the cache took {time.perf_counter() - start:.1f} s")
    differences = (cv2.absdiff(plain.read(n), kept.read(n)).max() for n in range(len(paths)))
    print(f"  the largest difference from OpenCV's pixels is {max(differences)} of 255")
    datasets, seconds = {"torch": plain, "seqloader": kept}, defaultdict(list)
    for side, setting in in_turns(LOADERS, rounds):
        enter = partial(LOADERS[side, setting], datasets[side], BATCH_SIZE)
        if (median := in_isolation(partial(turn, enter, len(paths)))) is not None:
            seconds[side, setting].append(median)
    best = defaultdict(float)
    for side, setting in LOADERS:
        rate = len(paths) / statistics.median(seconds[side, setting])
        print(f"  {side:<20}{setting:<20}{rate:>8,.0f}")
        best[side] = max(best[side], rate)
    print(f"  our best, cached, against torch's: {best['seqloader'] / best['torch']:.2f}×")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=COUNT, help="images in the dataset")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contestant")
    arguments = parser.parse_args()
    print(f"Images per second, median of {arguments.rounds} turns. {describe_machine()}")
    cv2.setNumThreads(0)  # on both sides, as its threads would compete with the workers
    prepare_to_fork()
    with tempfile.TemporaryDirectory() as directory:
        (root := Path(directory, "images")).mkdir()
        library.image_folder(root, arguments.count)
        paths = sorted(map(str, root.glob("*/*.jpg")))
        measure(paths, root.with_name("cache"), arguments.rounds)


if __name__ == "__main__":
    main()
