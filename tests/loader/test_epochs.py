"""Every sample comes exactly once per epoch."""

import gc
import itertools
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import seqtools
import torch

import seqloader
from tests.support import Computed, flatten, image, numbers, pid

ALL = list(range(200))


@pytest.fixture(
    params=[
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 3, "persistent_workers": True, "worker_method": "thread"},
    ],
    ids=["in caller", "workers", "persistent", "threads"],
)
def options(request):
    return request.param


def test_each_epoch_is_a_new_permutation(options):
    loader = seqloader.DataLoader(numbers(200), 7, shuffle=True, **options)
    epochs = [flatten(loader) for _ in range(3)]
    assert [sorted(epoch) for epoch in epochs] == [ALL] * 3
    assert len(set(map(tuple, epochs))) == 3


@pytest.mark.parametrize("taken", [0, 1, 28])
def test_after_a_break(options, taken):
    loader = seqloader.DataLoader(numbers(200), 7, shuffle=True, **options)
    assert len(list(itertools.islice(loader, taken))) == taken
    assert sorted(flatten(loader)) == ALL


def test_two_live_iterators_are_independent(make_loader):
    loader = make_loader(Computed(image, 200), 7, shuffle=True)
    left, right = zip(*zip(loader, loader, strict=True), strict=True)
    orders = [flatten(batch[:, -1, -1] for batch in side) for side in (left, right)]
    assert sorted(orders[0]) == sorted(orders[1]) == ALL
    assert orders[0] != orders[1]


def test_a_persistent_loader_rewinds_its_one_iterator():
    loader = seqloader.DataLoader(numbers(200), 7, True, num_workers=2, persistent_workers=True)
    first = iter(loader)
    next(first)
    assert iter(loader) is first
    assert sorted(flatten(first)) == ALL


@pytest.mark.parametrize("persistent", [False, True])
def test_only_persistent_workers_are_kept(persistent):
    loader = seqloader.DataLoader(Computed(pid, 4), num_workers=2, persistent_workers=persistent)
    assert len({*flatten(loader), *flatten(loader)}) == (2 if persistent else 4)


@pytest.mark.parametrize("source", [numbers(200), np.arange(200)], ids=["computed", "array"])
def test_a_dataset_that_is_itself_a_gather(options, source):
    dataset = seqtools.gather(source, np.arange(199, 99, -1))
    loader = seqloader.DataLoader(dataset, 7, shuffle=True, **options)
    first, second = flatten(loader), flatten(loader)
    assert sorted(first) == sorted(second) == ALL[100:]
    assert first != second
    assert loader.dataset is dataset


def test_an_empty_dataset(options):
    loader = seqloader.DataLoader([], 3, **options)
    assert list(loader) == list(loader) == []


def test_a_finished_iterator_stays_finished(options):
    iterator = iter(seqloader.DataLoader(numbers(3), **options))
    assert (flatten(iterator), list(iterator)) == ([0, 1, 2], [])


def test_workers_outlive_the_thread_that_started_them():
    loader = seqloader.DataLoader(Computed(pid, 4), num_workers=2, persistent_workers=True)
    epochs = []
    thread = threading.Thread(target=lambda: epochs.append(flatten(loader)))
    thread.start()
    thread.join()
    assert epochs == [flatten(loader)]


def test_several_threads_iterate_one_loader():
    loader = seqloader.DataLoader(Computed(image, 200), 4, shuffle=True, num_workers=2)

    def epoch(_):
        return sorted(flatten(batch[:, -1, -1] for batch in loader))

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(epoch, range(6))) == [ALL] * 6


@pytest.mark.posix
def test_a_forked_copy_of_a_loader_leaves_the_original_alone():
    loader = seqloader.DataLoader(Computed(image, 20), num_workers=2, persistent_workers=True)
    iterator = iter(loader)
    first = next(iterator)
    if (child := os.fork()) == 0:
        status = 1
        try:
            with loader:
                status = int(flatten(batch[:, 0, 0] for batch in loader) != ALL[:20])
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert flatten(batch[:, 0, 0] for batch in [first, *iterator]) == ALL[:20]


@pytest.mark.posix
def test_a_fork_is_safe_while_another_thread_is_drawing_an_order():
    drawing, release = threading.Event(), threading.Event()

    class SlowToMeasure(Computed):
        def __len__(self):
            if threading.current_thread() is thread:
                drawing.set()
                release.wait(30)
            return 3

    thread = threading.Thread(target=next, args=[iter(seqloader.DataLoader(SlowToMeasure(int, 3)))])
    thread.start()
    drawing.wait(30)
    try:
        loader = seqloader.DataLoader(numbers(200), 7, True, num_workers=1, timeout=10)
        assert sorted(flatten(loader)) == ALL
    finally:
        release.set()
        thread.join()


def test_several_threads_share_one_iterator():
    iterator = iter(seqloader.DataLoader(numbers(200), num_workers=2))
    with ThreadPoolExecutor(3) as threads:
        shares = threads.map(flatten, [iterator] * 3)
    assert sorted(itertools.chain(*shares)) == ALL


@pytest.mark.filterwarnings("ignore:This loader has no workers")
@pytest.mark.parametrize("options", [{}, {"seed": 0}, {"sampler": [1, 0]}, {"max_errors": 1}])
@pytest.mark.parametrize(
    "wrap", [iter, partial(seqloader.BatchLimit, n=1), seqloader.DevicePrefetch]
)
@pytest.mark.parametrize("make", [lambda: numbers(4), lambda: torch.zeros(4)])
def test_a_dropped_loader_frees_its_dataset_at_once(make_loader, make, wrap, options):
    gc.disable()
    try:
        reference = weakref.ref(dataset := make())
        assert list(wrap(make_loader(dataset, 2, **options)))
        del dataset
        assert reference() is None
    finally:
        gc.enable()
