"""With a seed, work goes to whoever is idle."""

import multiprocessing
import random
import time

import pytest
from torch.utils import data

from seqloader import DataLoader
from seqloader.workers import executor
from seqloader.workers.portable import PortablePool
from tests.support import Computed, assert_same, flatten, image, random_draws, wait_until

pytestmark = [pytest.mark.posix, pytest.mark.filterwarnings("ignore:.*workers are threads")]


@pytest.fixture(params=["processes", "portable", "threads"])
def workers(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(executor, "PROCESS_POOL", PortablePool)
    return {"worker_method": "thread"} if request.param == "threads" else {}


def test_jobs_behind_a_stuck_worker_go_to_another_but_no_more_than_the_depth(workers):
    reads = multiprocessing.Array("i", 20)

    def read(index):
        reads[index] += 1
        if index == 0:
            wait_until(lambda: all(reads[:6]))
            time.sleep(0.05)
            assert reads[:] == [1] * 6 + [0] * 14
        return index

    loader = DataLoader(Computed(read, 20), num_workers=2, prefetch_factor=3, seed=0, **workers)
    assert flatten(loader) == list(range(20))
    assert reads[:6] == [1] * 6


def test_a_worker_that_is_slow_to_start_holds_nothing_up():
    done = multiprocessing.Event()
    options = {"num_workers": 2, "worker_init_fn": lambda worker: worker or done.wait(30)}
    dataset = Computed(lambda _: data.get_worker_info().id, 6)
    with DataLoader(dataset, seed=0, **options) as loader:
        batches = iter(loader)
        assert [next(batches).item() for _ in range(6)] == [1] * 6
        done.set()


def uneven(index):
    time.sleep(0.02 * (index % 7 == 0))
    if index == 11:
        raise ValueError("bad")
    return image(index), random_draws(index)


@pytest.mark.parametrize("sampling", [{"shuffle": True}, {"sampler": [*range(40)][::-1]}])
def test_moved_batches_equal_those_of_no_workers(sampling):
    ours, here = (
        DataLoader(Computed(uneven, 40), 2, seed=3, max_errors=1, **sampling, **options)
        for options in ({"num_workers": 3, "persistent_workers": True}, {})
    )
    with ours:
        for loader in (ours, here):
            next(iter(loader))  # which leaves jobs to withdraw
        assert_same([list(ours), list(ours)], [list(here), list(here)])
        assert [bad.index for bad in ours.errors] == [11]


def test_without_a_seed_batches_stay_with_their_workers():
    def read(index):
        time.sleep(0.05 * (index == 0))
        return data.get_worker_info().id

    assert flatten(DataLoader(Computed(read, 8), num_workers=2)) == [0, 1] * 4


def test_a_seeded_stream_keeps_its_turns():
    class Stream(data.IterableDataset):
        def __iter__(self):
            for _ in range(4):
                time.sleep(random.random() * 0.02)
                yield data.get_worker_info().id

    assert flatten(DataLoader(Stream(), num_workers=2, seed=0)) == [0, 1] * 4
