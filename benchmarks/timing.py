"""Timing loaders against each other."""

import random
import statistics
import time

from benchmarks.contestants import SETTINGS


def time_epoch(batches):
    start = time.perf_counter()
    for _ in batches:
        pass
    return time.perf_counter() - start


def in_turns(names, rounds):
    """Each name once per round, in a shuffled order, so that a slow spell hits them all alike."""
    turns = random.Random(0)
    for _ in range(rounds):
        yield from turns.sample(list(names), len(names))


def median_seconds(loaders, epochs):
    seconds = {name: [] for name in loaders}
    for name in in_turns(loaders, epochs):
        seconds[name].append(time_epoch(loaders[name]))
    return {name: statistics.median(times) for name, times in seconds.items()}


def race(loaders, epochs):
    """Each loader's median rate in samples per second."""
    seconds = median_seconds(loaders, epochs)
    return {name: len(loader.dataset) / seconds[name] for name, loader in loaders.items()}


def best_against_best(ours, theirs, epochs):
    """Each side is a function from a setting's options to a loader."""
    sides = {"ours": ours, "theirs": theirs}
    loaders = {(s, name): make(**SETTINGS[name]) for s, make in sides.items() for name in SETTINGS}
    rates = race(loaders, epochs)
    best = {side: max(rates[side, name] for name in SETTINGS) for side in sides}
    return best["ours"] / best["theirs"]
