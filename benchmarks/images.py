"""`seqloader.vision.ImageFolder` against torchvision's, SPDL and Grain, on real photographs."""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torchvision import datasets, transforms

from benchmarks.contestants import FORK, LOADERS, PEERS, WORKERS
from benchmarks.isolation import in_isolation, prepare_to_fork
from benchmarks.report import describe_machine, judge
from benchmarks.timing import in_turns
from seqloader.vision import ImageFolder, codecs

# By the longer side: how many files, in batches of how many, and the target without a cache.
SIZES = {500: (1_024, 32, 2.5), 3_000: (96, 8, 2.8)}
SHORT_SIDE = 256
TRAINING = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
EVALUATION = [transforms.Resize(256), transforms.CenterCrop(224)]
NORMALIZE = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
RECIPE = transforms.Compose([*TRAINING, transforms.ToTensor(), NORMALIZE])
TORCH, OURS, CACHED, LIMIT = "torch", "seqloader", "seqloader, cached", "the decoder alone"


def write_folder(root, photographs, side, count):
    """Each photograph as a baseline JPEG with that longer side, again and again."""
    (root / "photographs").mkdir(parents=True)
    for number, path in enumerate(photographs):
        with Image.open(path) as image:
            image.thumbnail((side, side), Image.Resampling.LANCZOS)
            image.convert("RGB").save(first := root / "photographs" / f"{number}.jpg", quality=90)
        for copy in range(number + len(photographs), count, len(photographs)):
            first.with_stem(str(copy)).write_bytes(first.read_bytes())


def decode_files(jobs):
    for path, *needed in jobs:
        codecs.decode_jpeg(Path(path).read_bytes(), *needed)
    return None, jobs


@contextmanager
def decoder_alone(dataset):
    """Reading each file and decoding as much as a crop of the recipe needs, and nothing else."""
    jobs, crop = [], TRAINING[0]
    for path, _ in dataset.samples:
        with Image.open(path) as image:
            top, _, height, width = crop.get_params(image, crop.scale, crop.ratio)
            jobs.append((path, image.size[::-1], min(height, width) / 224, top + height))
    with ProcessPoolExecutor(WORKERS, FORK) as pool:
        yield lambda: pool.map(decode_files, [jobs[n::WORKERS] for n in range(WORKERS)])


def entrants(root, size, with_peers):
    theirs, ours = datasets.ImageFolder(root, RECIPE), ImageFolder(root, RECIPE)
    cached = ImageFolder(root, RECIPE, cache_dir=root.with_name("cache"), short_side=SHORT_SIDE)
    entries = {
        (TORCH, ""): partial(LOADERS["torch", "2 persistent"], theirs, size),
        (OURS, ""): partial(LOADERS["seqloader", "2 persistent"], ours, size),
        (CACHED, ""): partial(LOADERS["seqloader", "2 persistent"], cached, size),
        (LIMIT, ""): partial(decoder_alone, ours),
    }
    peers = {name: PEERS[name] for name in PEERS if with_peers and name[0] in ("SPDL", "Grain")}
    return entries | {name: partial(enter, theirs, size) for name, enter in peers.items()}


def turn(enter, count):
    """The seconds of an epoch, after one that is not timed."""
    with enter() as epoch:
        seconds = []
        while len(seconds) < 2 or sum(seconds[1:]) < 2:
            start = time.perf_counter()
            delivered = sum(len(labels) for _, labels in epoch())
            seconds.append(time.perf_counter() - start)
            if delivered != count:
                sys.exit(f"An epoch had {delivered} images rather than {count}.")
    return statistics.median(seconds[1:])


def mean_difference(root, geometry, count, **options):
    """From torchvision's pixels with the same seed, on a scale of 255."""
    recipe = transforms.Compose([*geometry, transforms.PILToTensor()])
    both = datasets.ImageFolder(root, recipe), ImageFolder(root, recipe, **options)
    differences = []
    for index in range(count):
        theirs, ours = ((torch.manual_seed(index), each[index][0].float())[1] for each in both)
        differences.append((ours - theirs).abs().mean().item())
    return statistics.mean(differences)


def measure(root, side, rounds, with_peers):
    count, size, target = SIZES[side]
    entries, seconds = entrants(root, size, with_peers), defaultdict(list)
    for name in in_turns(entries, rounds):
        if (median := in_isolation(partial(turn, entries[name], count))) is not None:
            seconds[name].append(median)
    best = defaultdict(float)
    for name in entries:
        rate = count / statistics.median(seconds[name])
        print(f"  {name[0]:<20}{name[1]:<20}{rate:>8,.0f}")
        best[name[0]] = max(best[name[0]], rate)
    yield judge("against torch", best[OURS] / best[TORCH], at_least=target)
    yield judge("cached, against torch", best[CACHED] / best[TORCH], at_least=7)
    for peer in ("SPDL", "Grain") if with_peers else ():
        yield judge(f"against {peer}'s best", best[OURS] / best[peer], at_least=1)
    cached = {"cache_dir": root.with_name("cache"), "short_side": SHORT_SIDE}
    for name, geometry in {"training": TRAINING, "evaluation": EVALUATION}.items():
        difference = partial(mean_difference, root, geometry, min(count, 200))
        yield judge(f"pixel difference, {name}", difference(), at_most=4, unit="")
        yield judge("the same, cached", difference(**cached), at_most=8, unit="")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", nargs="+", type=Path, help="files of 3,000 pixels or more")
    parser.add_argument("--only", nargs="+", type=int, choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contestant")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    print(f"Images per second, median of {arguments.rounds} turns. {describe_machine()}")
    prepare_to_fork()
    verdicts = []
    for side in arguments.only:
        print(f"\n{side:,} pixels")
        with tempfile.TemporaryDirectory() as directory:
            root = Path(directory, "images")
            write_folder(root, arguments.photographs, side, SIZES[side][0])
            verdicts += measure(root, side, arguments.rounds, not arguments.no_peers)
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
