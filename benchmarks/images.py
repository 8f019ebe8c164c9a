"""Image recipes under torch's loader, under ours, with `seqloader.vision`, and in DALI and SPDL."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch.utils._pytree import tree_leaves
from torchvision import datasets

from benchmarks import image_recipes, library
from benchmarks.checks import first_epoch, seed_all
from benchmarks.contestants import LOADERS
from benchmarks.image_peers import IMAGE_PEERS, RACED_RECIPES, obstacle
from benchmarks.image_recipes import STD
from benchmarks.isolation import in_isolation, isolated, prepare_to_fork
from benchmarks.report import describe_machine, judge
from benchmarks.timing import in_turns
from seqloader.vision import Decode, ImageFolder

TORCH, IMPORT_ONLY = "torch", "seqloader"
VISION, CACHED = "seqloader, its ImageFolder", "seqloader, its image cache"
ALONE, WITH_WORKERS = "0 workers", "2 persistent"
SHORT_SIDE = 256  # of a cached image
LARGE, LARGE_SIDE = "large", 3_000
TIMED_SECONDS = 1
COMPARED_IMAGES = 64
MOST_MEAN_DIFFERENCE = {VISION: 4, CACHED: 8}


class Case(NamedTuple):
    recipe: Callable
    count: int  # of files, in whole batches
    batch_size: int
    targets: dict[str, float]  # times torch's best


CASES = {
    "imagenet": Case(image_recipes.imagenet, 512, 16, {IMPORT_ONLY: 2.2, VISION: 3, CACHED: 7}),
    "evaluation": Case(image_recipes.evaluation, 512, 16, {IMPORT_ONLY: 2.2, VISION: 3}),
    "timm_training": Case(image_recipes.timm_training, 384, 16, {IMPORT_ONLY: 1.7, VISION: 2}),
    "two_views": Case(image_recipes.two_views, 128, 16, {IMPORT_ONLY: 1.3, VISION: 4}),
    LARGE: Case(image_recipes.imagenet, 96, 8, {IMPORT_ONLY: 0.9, VISION: 2.8, CACHED: 7}),
}


def write_large(root, photographs, count):
    """Each photograph as a baseline JPEG with a longer side of `LARGE_SIDE`, again and again."""
    (root / "photographs").mkdir()
    for number, path in enumerate(photographs[:count]):
        with Image.open(path) as image:
            image.thumbnail((LARGE_SIDE, LARGE_SIDE), Image.Resampling.LANCZOS)
            image.convert("RGB").save(first := root / "photographs" / f"{number}.jpg", quality=90)
        for copy in range(number + len(photographs), count, len(photographs)):
            first.with_stem(str(copy)).write_bytes(first.read_bytes())


def folders(case, root):
    """The dataset that torch and each of our contestants reads."""
    theirs = datasets.ImageFolder(root, case.recipe())
    found = {TORCH: theirs, IMPORT_ONLY: theirs, VISION: ImageFolder(root, case.recipe())}
    if CACHED in case.targets:
        cache = {"cache_dir": root.with_name("cache"), "short_side": SHORT_SIDE}
        found[CACHED] = ImageFolder(root, case.recipe(), **cache)
    return found


def entrants(case, folder_of, peers):
    recipe, size, theirs = case.recipe.__name__, case.batch_size, folder_of[TORCH]
    entries = {
        (TORCH, setting): partial(LOADERS["torch", setting], theirs, size)
        for setting in (ALONE, WITH_WORKERS)
    }
    ours = LOADERS["seqloader", WITH_WORKERS]
    entries |= {(name, WITH_WORKERS): partial(ours, folder_of[name], size) for name in case.targets}
    if recipe in RACED_RECIPES:
        for (peer, setting), enter in IMAGE_PEERS.items():
            if peer in peers:
                entries[peer, setting] = partial(enter, recipe, theirs.samples, size)
    return entries


def turn(enter, count):
    """The seconds of an epoch, after one that is not timed."""
    seed_all(0)
    with enter() as epoch:
        seconds = []
        while len(seconds) < 2 or sum(seconds[1:]) < TIMED_SECONDS:
            start = time.perf_counter()
            delivered = sum(len(labels) for _, labels in epoch())
            seconds.append(time.perf_counter() - start)
            if delivered != count:
                sys.exit(f"An epoch had {delivered} images rather than {count}.")
    return statistics.mean(seconds[1:])


def pixel_difference(theirs, ours):
    """The mean and the largest difference under the same seed, on a scale of 255."""

    def pixels(dataset, index):
        seed_all(index)
        return torch.stack(tree_leaves(dataset[index][0])) * torch.tensor(STD).view(3, 1, 1) * 255

    differences = torch.cat(
        [(pixels(ours, index) - pixels(theirs, index)).abs() for index in range(COMPARED_IMAGES)]
    )
    return differences.mean().item(), differences.max().item()


def best_rates(entries, count, rounds):
    """Print every entry's median rate, and return each contestant's best."""
    seconds, best = defaultdict(list), defaultdict(float)
    for entry in in_turns(entries, rounds):
        if (taken := in_isolation(partial(turn, entries[entry], count))) is not None:
            seconds[entry].append(taken)
    if hung := entries.keys() - seconds.keys():
        sys.exit(f"These hung in every turn: {sorted(hung)}")
    rates = {entry: count / statistics.median(seconds[entry]) for entry in entries}
    for (name, _), rate in rates.items():
        best[name] = max(best[name], rate)
    for (name, setting), rate in rates.items():
        print(f"  {name:<28}{setting:<20}{rate:>8,.0f}{rate / best[TORCH]:>8.2f}×")
    return dict(best)


def measure(case, root, rounds, peers, gains):
    """Print one case's figures, fill `gains`, and yield whether each target is met."""
    folder_of = folders(case, root)
    entries = entrants(case, folder_of, peers)
    theirs, ours = (isolated(first_epoch, entries[n, WITH_WORKERS]) for n in (TORCH, IMPORT_ONLY))
    if ours != theirs:
        sys.exit("With only the import changed, the batches differ from torch's.")
    best = best_rates(entries, case.count, rounds)
    gains |= {name: best[name] / best[TORCH] for name in best if name not in (TORCH, CACHED)}
    for name, target in case.targets.items():
        yield judge(f"{name}, against torch's best", best[name] / best[TORCH], at_least=target)
    for peer in filter(best.get, peers):
        yield judge(f"{VISION}, against {peer}'s best", best[VISION] / best[peer], at_least=1)
    for name in filter(case.targets.get, MOST_MEAN_DIFFERENCE):
        mean, largest = isolated(pixel_difference, folder_of[TORCH], folder_of[name])
        label = f"{name}, largest pixel difference {largest:.0f}, mean"
        yield judge(label, mean, at_most=MOST_MEAN_DIFFERENCE[name], unit="")


def peers_that_run():
    for peer in dict.fromkeys(peer for peer, _ in IMAGE_PEERS):
        if reason := isolated(obstacle, peer):
            print(f"{peer} is left out: {reason}")
        else:
            yield peer


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    about_files = f"files of {LARGE_SIDE:,} pixels or more, which add the case {LARGE!r}"
    parser.add_argument("photographs", nargs="*", type=Path, help=about_files)
    parser.add_argument("--only", nargs="+", choices=list(CASES))
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contestant")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--save", type=Path, help="a JSON file of the gains, for the chart")
    arguments = parser.parse_args()
    if arguments.only is None:
        arguments.only = [name for name in CASES if name != LARGE or arguments.photographs]
    elif LARGE in arguments.only and not arguments.photographs:
        parser.error(f"{LARGE!r} needs photographs, which go before --only")
    return arguments


def main():
    arguments = parse_arguments()
    print(f"Images per second, median of {arguments.rounds} turns. {describe_machine()}")
    prepare_to_fork()
    Decode()  # waits for the kernels, which a machine compiles once
    peers, verdicts = [] if arguments.no_peers else list(peers_that_run()), []
    gains = defaultdict(dict)
    for name in arguments.only:
        print(f"\n{name}", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            (root := Path(directory, "images")).mkdir()
            if name == LARGE:
                write_large(root, arguments.photographs, CASES[name].count)
            else:
                library.image_folder(CASES[name].count, root)
            verdicts += measure(CASES[name], root, arguments.rounds, peers, gains[name])
    if arguments.save:
        arguments.save.write_text(json.dumps({"Image recipes": gains}, indent=1))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
