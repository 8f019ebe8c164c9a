"""`client=`, on a real Dask cluster of two processes with two threads each."""

import copy
import os
import pickle
import random
import signal
import threading
import time
import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from distributed import Client, LocalCluster
from torch.utils import data

import seqloader
from seqloader import DataLoader, Pipeline
from seqloader.integrations import dask_cluster
from tests.support import (
    LOOPBACK,
    Computed,
    assert_same,
    flatten,
    image,
    is_running,
    numbers,
    pid,
    random_draws,
    random_states,
    wait_until,
)

# In this process, Dask's threads would draw from Python's generator between the dataset's draws.
LOCAL = {"num_workers": 1}


@pytest.fixture
def no_worker_outlives_its_test():
    """Here the cluster's do."""


@pytest.fixture(scope="module")
def client(tmp_path_factory, dask_workers_start_afresh):
    options = LOOPBACK | {"local_directory": tmp_path_factory.mktemp("dask")}
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def empty(tmp_path):
    """A cluster with no workers yet. Any that it gets are threads of this process."""
    with (
        LocalCluster(n_workers=0, processes=False, local_directory=tmp_path, **LOOPBACK) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def held(client):
    """The names of what has been sent to the workers, and is still there."""
    found = client.run(lambda dask_worker: list(dask_worker.plugins))
    return {name for names in found.values() for name in names if name.startswith("seqloader")}


def wait_until_clear(client):
    wait_until(lambda: not held(client) and not client.cluster.scheduler.tasks)


class Augmented:
    """It pauses between its draws, so that threads which shared a generator would mix them up."""

    def __init__(self):
        self.own, self.epoch = np.random.default_rng(0), 0

    def __len__(self):
        return 24

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        first = random_draws(index)
        time.sleep(0.002)
        if index == 5:
            raise ValueError("bad")
        return first, random_draws(self.epoch), self.own.random(), image(index)


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "persistent_workers": True, "prefetch_factor": 6},
        {"sampler": list(range(23, 0, -1))},
    ],
    ids=["fresh", "persistent", "pulled"],
)
def test_batches_and_states_equal_local_ones(client, options):
    common = {"seed": 3, "max_errors": 1}
    order = {name: options[name] for name in ("shuffle", "sampler") if name in options}
    here, before = DataLoader(Augmented(), 2, **common, **order, **LOCAL), random_states()
    with DataLoader(Augmented(), 2, client=client, **common, **options) as loader:
        for each in (loader, here):
            next(iter(each))  # which leaves jobs to cancel
        for _ in range(2):
            for ours, theirs in zip(loader, here, strict=True):
                assert_same(ours, theirs)
                assert loader.state_dict() == here.state_dict()
        assert [bad.index for bad in loader.errors] == [5]
    assert_same(random_states()[1:], before[1:])  # Dask itself draws from Python's
    wait_until_clear(client)


def test_it_resumes_a_local_state_and_the_other_way_round(client):
    def make(**options):
        return DataLoader(Computed(random_draws, 12), 2, shuffle=True, seed=0, **options)

    for first, second in [
        (make(**LOCAL), make(client=client)),
        (make(client=client), make(**LOCAL)),
    ]:
        with first, second:
            next(batches := iter(first))
            second.load_state_dict(first.state_dict())
            assert_same([list(second), list(second)], [list(batches), list(first)])


def test_the_dataset_is_sent_again_only_if_it_has_changed(client):
    wait_until_clear(client)

    def epoch():
        batches = iter(loader)
        wait_until(lambda: len(held(client)) == 2)  # the dataset and the order
        return held(client), flatten(batches)

    dataset = Computed(abs, 6)
    dataset.weights = torch.rand(5), np.arange(5), lambda: None
    with DataLoader(dataset, 2, client=client) as loader:
        (first, _), (second, _) = epoch(), epoch()
        dataset.function = lambda index: -index
        third, values = epoch()
    assert (len(first & second), len(second & third)) == (1, 0)
    assert values == [0, -1, -2, -3, -4, -5]


def test_each_process_runs_the_hook_once(client, tmp_path):
    def note(_):
        with (tmp_path / "log").open("a") as log:
            print(os.getpid(), file=log)
        data.get_worker_info().dataset.function = pid

    options = {"worker_init_fn": note, "persistent_workers": True}
    with DataLoader(numbers(30), client=client, **options) as loader:
        makers = {*flatten(loader), *flatten(loader)}
        assert loader.stats().num_workers == 4
        assert "the Dask cluster has 4" in loader.explain()
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == sorted(makers)
    assert os.getpid() not in makers


def test_what_is_outstanding_is_bounded_and_closing_cancels_it(client, tmp_path):
    def read(index):
        (tmp_path / f"{index}-{os.getpid()}").touch()
        time.sleep(60)

    wait_until_clear(client)
    loader = DataLoader(Computed(read, 100), client=client, prefetch_factor=3)
    batches = iter(loader)
    wait_until(lambda: len(list(tmp_path.iterdir())) == 4)
    wait_until(lambda: len(client.cluster.scheduler.tasks) == 12)
    loader.close()
    wait_until_clear(client)
    assert flatten(DataLoader(numbers(8), client=client)) == list(range(8))
    wait_until(lambda: not any(is_running(int(p.name.split("-")[1])) for p in tmp_path.iterdir()))
    with pytest.raises(RuntimeError, match="were stopped"):
        list(batches)


def test_errors_keep_their_class_and_name_the_sample(client):
    class BadRecordError(Exception):
        pass

    @dataclass
    class Record:
        value: int

    def read(index):
        if index == 3:
            raise BadRecordError
        return Record(threading.Lock() if index == 5 else index)

    batches = iter(DataLoader(Computed(read, 8), 2, collate_fn=list, client=client))
    assert next(batches) == [Record(0), Record(1)]
    with pytest.raises(BadRecordError, match=r"(?s)in Dask worker.*dataset index 3"):
        next(batches)
    with pytest.raises(TypeError, match=r"batch\[1\].value is a lock"):
        next(batches)
    assert list(batches) == [[Record(6), Record(7)]]
    with pytest.raises(pickle.PicklingError, match=r"dataset\.function is a lock"):
        iter(DataLoader(Computed(threading.Lock(), 2), client=client))


def test_prefetch_gives_a_pipelines_own_items(client):
    here = Pipeline(range(20)).shuffle(seed=1).random_map(lambda n, rng: n + rng.random(), seed=2)
    here, there = here.batch(3), here.batch(3).prefetch(client=client, max_buffered=3)
    for epoch in range(2):
        assert_same(list(there.epoch(epoch)), list(here.epoch(epoch)))
    assert "the Dask cluster has 4" in there.explain()
    there.close()
    draws = seqloader.prefetch(Computed(lambda _: (os.getpid(), random.random()), 9), client=client)
    makers, values = zip(*draws, *draws, strict=True)
    draws.close()
    assert (os.getpid() in makers, len(set(values))) == (False, 18)
    wait_until_clear(client)


def test_it_survives_being_rebuilt_but_not_pickled(client):
    loader = DataLoader(Computed(pid, 2), client=client)
    copied, names = copy.deepcopy(loader), ("num_workers", "client", "seed", "automatic")
    for rebuilt in (
        DataLoader(loader.dataset, **{name: vars(copied)[name] for name in names}),
        DataLoader.from_torch(loader),
        DataLoader.from_torch(data.DataLoader(loader.dataset, num_workers=3), client=client),
        copied,
    ):
        with rebuilt:
            assert "prefetch(cluster)" in repr(rebuilt.pipeline)
            assert os.getpid() not in flatten(rebuilt)
    assert flatten(DataLoader.from_torch(loader, num_workers=0)) == [os.getpid()] * 2
    with pytest.raises(pickle.PicklingError, match="Build it in the process"):
        pickle.dumps(loader)


def test_the_dataset_of_a_client_that_has_gone_is_dropped(client):
    wait_until_clear(client)
    with Client(client.scheduler.address, set_as_default=False) as other:
        batches = iter(DataLoader(numbers(50), client=other, persistent_workers=True))
        assert held(client)
    wait_until_clear(client)
    with pytest.raises(RuntimeError, match="Dask client is closed"):
        list(batches)


@pytest.mark.posix
def test_a_worker_that_dies_and_one_that_joins_change_nothing(client, tmp_path):
    def read(index):
        if index == 7 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").write_text(str(os.getpid()))
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(60)
        return os.getppid(), random_draws(index)

    before, makers = set(client.run(os.getpid).values()), set()
    here = DataLoader(Computed(random_draws, 30), 2, seed=0, **LOCAL)
    options = {"seed": 0, "client": client, "persistent_workers": True}
    with DataLoader(Computed(read, 30), 2, **options) as loader:
        while makers <= before:
            for (parents, ours), theirs in zip(loader, here, strict=True):
                assert_same(ours, theirs)
                makers.update(parents.tolist())
            client.wait_for_workers(2)
    assert not is_running(int((tmp_path / "killed").read_text()))


def test_a_crash_is_tried_again_once_and_then_names_its_sample(client, tmp_path):
    def read(index):
        if index == 7 or (index == 2 and not (tmp_path / "2").exists()):
            (tmp_path / str(index)).touch()
            os._exit(3)
        return index

    with DataLoader(Computed(read, 9), 3, client=client) as loader:
        batches = iter(loader)
        assert flatten([next(batches), next(batches)]) == list(range(6))
        with pytest.raises(RuntimeError, match=r"(?s)reading dataset index 7\..*exit code 3"):
            next(batches)


class Drawing:
    """A sampler that pauses between its draws, so that Dask's threads get to run."""

    def __init__(self, draw):
        self.draw = draw
        self.dataset = Computed(random_draws, 1)  # whose draws are not the sampler's

    def __iter__(self):
        for _ in range(4 * len(self.dataset)):
            time.sleep(0.005)
            yield self.draw()


def from_own_generator():
    own = random.Random(int(torch.randint(2**31, ())))
    return own.randrange(500) + np.random.randint(500)


def test_a_sampler_that_draws_is_not_disturbed_by_dasks_threads(client):
    options = {"batch_size": 2, "sampler": Drawing(from_own_generator), "seed": 0}
    with DataLoader(numbers(1000), client=client, **options) as loader:
        assert flatten(loader) == flatten(DataLoader(numbers(1000), **options))


def test_a_sampler_that_shares_pythons_generator_with_dask_is_refused(client):
    def importing():
        from random import choice

        return choice([0, 1])

    class Shuffling:
        def __iter__(self):
            return iter(self.order())

        def order(self):
            return [random.randrange(2) for _ in range(2)]

    class Subclass(Shuffling):
        def __iter__(self):
            return super().__iter__()

    drawing = [Drawing(each) for each in (importing, partial(random.randrange, 2))]
    for sampler in (Shuffling(), Subclass(), *drawing):
        with pytest.raises(ValueError, match=r"uses random\.(randrange|choice).*of its own"):
            iter(DataLoader(numbers(2), 2, sampler=sampler, client=client))


@pytest.mark.posix
def test_a_batch_that_dask_gives_up_on_is_named(client, monkeypatch):
    monkeypatch.setattr(client.cluster.scheduler, "allowed_failures", 0)
    dataset = Computed(lambda _: os.kill(os.getppid(), signal.SIGKILL) or time.sleep(60), 9)
    with pytest.raises(RuntimeError, match="given batch 0, of dataset index 7 died"):
        list(DataLoader(dataset, sampler=[7], client=client))
    client.wait_for_workers(2)


def test_a_cluster_without_workers_is_reported(empty, monkeypatch):
    with pytest.raises(RuntimeError, match=r"timed out.*no worker.*dataset index 0"):
        list(DataLoader(numbers(4), client=empty, timeout=0.2))
    monkeypatch.setattr(dask_cluster, "EMPTY_SECONDS", 0)
    reports = []

    def add_a_worker(message, *_):
        reports.append(str(message))
        empty.cluster.scale(1)

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = add_a_worker
        assert flatten(DataLoader(numbers(4), client=empty)) == [0, 1, 2, 3]
    assert "has no workers" in reports[0]


def test_bad_arguments_are_named(empty):
    class Stream(data.IterableDataset):
        def __iter__(self):
            yield 1

    for make, error, message in [
        (lambda: DataLoader([1], client="tcp://127.0.0.1:1"), TypeError, "not a str"),
        (lambda: DataLoader([1], num_workers=2, client=empty), ValueError, "either client or"),
        (lambda: seqloader.prefetch([1], 2, client=empty), ValueError, "either client or"),
        (lambda: DataLoader(Stream(), client=empty), ValueError, "map-style"),
        (lambda: setattr(DataLoader([1], client=empty), "client", None), ValueError, "new loader"),
    ]:
        with pytest.raises(error, match=message):
            make()
