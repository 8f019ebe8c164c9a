import multiprocessing
import threading

import numpy as np
import pytest
import torch
from torch.utils import data

import seqloader
from tests.support import Computed, flatten, numbers, wait_until

METHODS = pytest.mark.parametrize("method", ["multiprocessing", "thread"])


@METHODS
def test_out_of_order_passes_a_slow_batch_and_feeds_the_free_worker(method):
    release = multiprocessing.Event()

    def read(index):
        assert index or release.wait(30)
        return index

    options = {"num_workers": 2, "prefetch_factor": 1, "worker_method": method}
    iterator = iter(seqloader.DataLoader(Computed(read, 9), in_order=False, **options))
    assert [next(iterator).item() for _ in range(8)] == list(range(1, 9))
    release.set()
    assert flatten(iterator) == [0]


def test_out_of_order_streams_lose_nothing():
    class Uneven(data.IterableDataset):
        def __iter__(self):
            return iter([range(3), range(3, 40), []][data.get_worker_info().id])

    loader = seqloader.DataLoader(Uneven(), 2, num_workers=3, in_order=False)
    assert sorted(flatten(loader)) == list(range(40))


@METHODS
def test_prefetch_factor_bounds_the_reading_ahead(method):
    reads = multiprocessing.Value("i")

    def read(index):
        with reads.get_lock():
            reads.value += 1
        return index

    options = {"num_workers": 2, "prefetch_factor": 3, "worker_method": method}
    with seqloader.DataLoader(Computed(read, 50), **options) as loader:
        iterator = iter(loader)
        wait_until(lambda: reads.value >= 6)
        next(iterator)
        wait_until(lambda: reads.value >= 7)
    assert reads.value == 7


def test_an_error_in_the_sampler_loses_no_batch():
    def keys():
        yield from range(5)
        raise OSError("the index is gone")

    iterator = iter(seqloader.DataLoader(numbers(9), sampler=keys(), num_workers=2))
    assert next(iterator).item() == 0
    with pytest.raises(OSError, match="index is gone"):
        next(iterator)
    assert flatten(iterator) == [1, 2, 3, 4]


def test_threads_really_wait_side_by_side():
    barrier = threading.Barrier(32, timeout=30)
    dataset = Computed(lambda index: (index, barrier.wait())[0], 64)
    loader = seqloader.DataLoader(dataset, num_workers=32, worker_method="thread")
    assert flatten(loader) == list(range(64))


def test_threads_run_the_init_fn_and_leave_the_process_as_it_was():
    started, threads = [], torch.get_num_threads()
    torch.manual_seed(0)
    options = {"num_workers": 3, "worker_method": "thread", "worker_init_fn": started.append}
    dataset = Computed(lambda _: threading.current_thread().name, 3)
    names = [name for [name] in seqloader.DataLoader(dataset, **options)]
    assert names == [f"seqloader-worker-{n}" for n in range(3)]
    assert sorted(started) == [0, 1, 2]
    assert (torch.initial_seed(), torch.get_num_threads()) == (0, threads)
    assert data.get_worker_info() is None


def test_an_init_fn_that_seeds_does_not_make_threads_repeat_each_epoch():
    def seed_worker(_):
        np.random.seed(torch.initial_seed() % 2**32)

    options = {"num_workers": 1, "worker_method": "thread", "worker_init_fn": seed_worker}
    loader = seqloader.DataLoader(Computed(lambda _: np.random.rand(), 2), **options)
    assert flatten(loader) != flatten(loader)
