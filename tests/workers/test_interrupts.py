"""Ctrl-C at each moment of a `next()`: no iterator ends as if it had delivered everything."""

import gc
import itertools
import signal
import sys
from contextlib import suppress

import numpy as np
import pytest
import seqtools
from torch.utils import data

from seqloader import BatchLimit, DataLoader, DevicePrefetch, Pipeline
from tests.support import Computed, flatten, numbers

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


class Stream(data.IterableDataset):
    def __iter__(self):
        yield from range(4)


class Keys:
    def __iter__(self):
        yield from range(4)


def next_with_ctrl_c(iterator, moment, seen):
    """Add the next item to `seen`, with SIGINT at that one of the places where Python takes it.

    It returns whether there were that many places.
    """
    places, here = itertools.count(), sys._getframe()

    def press(frame, event, _):
        if event in ("call", "c_return") and frame is not here and next(places) == moment:
            signal.raise_signal(signal.SIGINT)

    with suppress(KeyboardInterrupt):
        gc.disable()  # a Ctrl-C in an earlier loader's finalizer would be raised again later
        sys.setprofile(press)
        try:
            item = next(iterator)
        finally:
            sys.setprofile(None)
            gc.enable()
        seen.append(item)
    return next(places) > moment


def interrupted_epochs(make, stride=1):
    """A new iterable for each moment of its last item, its iterator, and what that delivered."""
    for moment in itertools.count(0, stride):
        iterator = iter(iterable := make())
        seen = [next(iterator)]
        if not next_with_ctrl_c(iterator, moment, seen):
            assert moment > 0
            return
        yield iterable, iterator, seen


def assert_whole_or_loud(iterator, seen):
    try:
        seen = seen + list(iterator)
    except RuntimeError:
        with pytest.raises(RuntimeError, match="interrupt"):
            next(iterator)
    else:
        assert len(seen) == 2


LOADERS = {
    "by sample": lambda: DataLoader(numbers(4), 2),
    "seeded": lambda: DataLoader(numbers(4), 2, seed=0),
    "sampler": lambda: DataLoader(numbers(4), 2, sampler=Keys()),
    "stream": lambda: DataLoader(Stream(), 2),
    "max_errors": lambda: DataLoader(numbers(4), 2, max_errors=1),
    "arrays": lambda: DataLoader(np.arange(4), 2, num_workers=1),
    "threads": lambda: DataLoader(numbers(4), 2, num_workers=1, worker_method="thread"),
    "processes": lambda: DataLoader(numbers(4), 2, num_workers=1),
    "limit": lambda: BatchLimit(DataLoader(numbers(8), 2), 2),
    "limit, continuing": lambda: BatchLimit(DataLoader(numbers(8), 2), 2, "continue"),
    "limit of a pipeline": lambda: BatchLimit(Pipeline(numbers(8)).batch(2), 2),
    "device prefetch": lambda: DevicePrefetch(DataLoader(numbers(4), 2), "cpu"),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_neither_ends_early_nor_counts_what_it_has_not_delivered(name):
    make = LOADERS[name]
    for loader, iterator, seen in interrupted_epochs(make, 7 if name == "processes" else 1):
        with loader, make() as resumed:
            resumed.load_state_dict(loader.state_dict())
            assert flatten([*seen, *resumed]) == [0, 1, 2, 3]
            assert_whole_or_loud(iterator, seen)


PIPELINES = {
    "items": lambda: Pipeline(numbers(2)),
    "map": lambda: Pipeline(range(2)).map(str),
    "starmap": lambda: Pipeline([(1, 2), (3, 4)]).starmap(max),
    "zip": lambda: Pipeline(range(2)).zip(range(2)),
    "batch": lambda: Pipeline(numbers(4)).batch(2),
    "prefetch": lambda: Pipeline(numbers(2)).prefetch(1, method="thread"),
    "seqtools": lambda: Pipeline(seqtools.smap(int, PIPELINES["prefetch"]())),
    "a loader's": lambda: DataLoader(numbers(4), 2).pipeline,
}


@pytest.mark.parametrize("make", PIPELINES.values(), ids=PIPELINES)
def test_a_pipeline_does_not_end_early(make):
    for _, iterator, seen in interrupted_epochs(make):
        assert_whole_or_loud(iterator, seen)


def test_the_iterator_of_persistent_workers_is_not_left_empty_by_an_interrupt_in_iter():
    class Interrupting(Computed):
        def set_epoch(self, epoch):
            if epoch:
                signal.raise_signal(signal.SIGINT)

    with DataLoader(Interrupting(int, 4), num_workers=1, persistent_workers=True, seed=0) as loader:
        iterator = iter(loader)
        next(iterator)
        with pytest.raises(KeyboardInterrupt):
            iter(loader)
        with pytest.raises(RuntimeError, match="interrupt"):
            next(iterator)
