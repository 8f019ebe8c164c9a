import random
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils import data

import seqloader
from seqloader import diagnose
from seqloader.base import resources
from seqloader.diagnostics import traps
from seqloader.integrations import diagnose as diagnosis
from tests.support import (
    Computed,
    TorchLoader,
    assert_same,
    numbers,
    random_states,
)


@pytest.fixture(autouse=True)
def brief_trials(monkeypatch):
    monkeypatch.setattr(diagnosis, "_TRIAL_SECONDS", 0.1)
    monkeypatch.setattr(traps, "_PREVIEW_SECONDS", 0.2)


def test_a_dataset_that_waits_is_given_threads():
    report = diagnose(TorchLoader(Computed(lambda _: time.sleep(0.05) or 0, 1000)))
    assert (report.worker_method, report.traps) == ("thread", [])
    assert report.num_workers >= 8
    assert f'Use num_workers={report.num_workers}, worker_method="thread"' in report


def waiting(draw):
    return Computed(lambda _: time.sleep(0.02) or draw(), 1000)


@pytest.fixture
def threads_are_fastest(monkeypatch):
    def measure(loader, count, method):
        return (1 + count) * (100 if method == "thread" else 1), 0.0

    monkeypatch.setattr(diagnosis, "_measure", measure)


@pytest.mark.usefixtures("threads_are_fastest")
@pytest.mark.parametrize(
    "make",
    [
        lambda: seqloader.DataLoader(waiting(int), seed=0),
        lambda: seqloader.DataLoader(waiting(int), num_workers="auto"),
        lambda: seqloader.DataLoader(
            waiting(random.random), seed=0, num_workers=2, worker_method="thread"
        ),
        lambda: TorchLoader(waiting(random.random)),
        lambda: TorchLoader(waiting(np.random.rand)),
        lambda: TorchLoader(waiting(lambda: torch.rand(1))),
        lambda: TorchLoader(waiting(np.random.default_rng(0).random)),
        lambda: TorchLoader(waiting(int), collate_fn=lambda samples: torch.rand(len(samples))),
    ],
    ids=["seed", "auto", "on threads", "python", "numpy", "torch", "own generator", "collate"],
)
def test_threads_are_not_advised_where_they_would_spoil_the_draws(make):
    report = diagnose(make())
    assert (report.worker_method, report.num_workers > 0) == ("multiprocessing", True)
    assert "Threads were not tried" in report


@pytest.mark.usefixtures("threads_are_fastest")
def test_processes_that_wait_in_place_of_threads_may_outnumber_the_cores(monkeypatch):
    one_core = resources.usable_cores()._replace(share=1)
    monkeypatch.setattr(resources, "usable_cores", lambda: one_core)
    loader = seqloader.DataLoader(waiting(random.random), seed=0)
    monkeypatch.setattr(resources, "memory_of", lambda _: 1e9)
    monkeypatch.setattr(resources, "free_memory", lambda: 6e9)
    assert diagnose(loader).num_workers == 3


@pytest.mark.usefixtures("threads_are_fastest")
@pytest.mark.parametrize(
    "make",
    [
        lambda: TorchLoader(waiting(int), shuffle=True),
        lambda: TorchLoader(Noisy(random.Random(), lambda _: 0)),
        lambda: seqloader.DataLoader(
            seqloader.Pipeline(waiting(int)).random_map(lambda n, own: n + own.random()),
            seed=0,
            num_workers=2,
            worker_method="thread",
        ),
    ],
    ids=["shuffled", "unused generator", "random_map on threads"],
)
def test_threads_are_advised_where_they_keep_the_draws(make):
    report = diagnose(make())
    assert report.worker_method == "thread"
    assert "Threads were not tried" not in report


def test_a_dataset_that_only_works_in_workers():
    report = diagnose(TorchLoader(Computed(lambda _: data.get_worker_info().id, 50)))
    assert (report.num_workers > 0, report.worker_method) == (True, "multiprocessing")
    assert "AttributeError" in report


def test_a_dataset_that_never_works_raises_its_error():
    with pytest.raises(ZeroDivisionError):
        diagnose(TorchLoader(Computed(lambda _: 1 / 0, 5)))


class Stream(data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        info = data.get_worker_info()
        return iter(self.make(*((info.id, info.num_workers) if info else (0, 1))))


@pytest.mark.parametrize(
    ("make", "trapped"),
    [
        (lambda worker, count: torch.arange(200), True),
        (lambda worker, count: random.sample(range(200), 200), True),
        (lambda worker, count: np.random.default_rng().permutation(200), True),
        (lambda worker, count: ((n, threading.Lock()) for n in range(9)), True),
        (lambda worker, count: (n + random.randrange(9) for n in range(10**12)), True),
        (lambda worker, count: range(10**12), True),
        (lambda worker, count: range(worker, 200, count), False),
        (lambda worker, count: iter(random.random, None), False),
    ],
    ids=[
        "whole",
        "shuffled",
        "shuffled by the clock",
        "unpicklable",
        "buffered",
        "endless",
        "sharded",
        "endless and random",
    ],
)
def test_a_stream_that_every_worker_repeats(make, trapped):
    found = diagnose(seqloader.DataLoader(Stream(make), 4, num_workers=2, collate_fn=len)).traps
    assert ["get_worker_info()" in trap for trap in found] == [True] * trapped


class Noisy(Computed):
    def __init__(self, generator, draw):
        super().__init__(None, 20)
        self.transforms = [{"random": generator}]
        self.draw = draw

    def __getitem__(self, index):
        return self.draw(self.transforms[0]["random"])


@pytest.mark.parametrize(
    "dataset",
    [
        Noisy(np.random.default_rng(), np.random.Generator.random),
        Noisy(np.random.RandomState(), np.random.RandomState.rand),
        Noisy(random.Random(), random.Random.random),
        Noisy(torch.Generator(), lambda generator: torch.rand(1, generator=generator)),
    ],
)
def test_a_generator_that_workers_duplicate(dataset):
    [trap] = diagnose(seqloader.DataLoader(dataset, num_workers=2)).traps
    assert trap.startswith("dataset.transforms[0]['random'] is a random generator")
    assert "worker_init_fn" in trap


def test_generators_that_are_reseeded_or_unused_are_no_trap():
    def reseed(_):
        info = data.get_worker_info()
        info.dataset.transforms[0]["random"] = np.random.default_rng(info.seed)

    cured = Noisy(np.random.default_rng(), np.random.Generator.random)
    assert not diagnose(seqloader.DataLoader(cured, num_workers=2, worker_init_fn=reseed)).traps
    assert not diagnose(seqloader.DataLoader(Noisy(random.Random(), lambda _: 0))).traps
    per_sample = Noisy(random.Random(), lambda own: own.seed(1) or own.random())
    assert not diagnose(seqloader.DataLoader(per_sample)).traps
    assert not diagnose(seqloader.DataLoader(Noisy(random.random, lambda draw: draw()))).traps


@pytest.mark.parametrize(("container", "trapped"), [(list, True), (np.array, False)])
def test_a_large_list_that_each_worker_copies(container, trapped):
    dataset = numbers(9)
    dataset.paths = container([f"images/{n:020}.jpg" for n in range(200_000)])
    dataset.arrays = [np.zeros(1_000_000)] * 20
    found = diagnose(seqloader.DataLoader(dataset)).traps
    assert [t.startswith("dataset.paths is a Python list of 200,000") for t in found] == [
        True
    ] * trapped


def test_it_leaves_the_loader_and_the_random_state_as_they_were():
    def epochs(look):
        torch.manual_seed(0)
        own = np.random.default_rng(0)
        dataset = Computed(lambda index: (torch.rand(()), own.random(), index), 9)
        options = {"num_workers": 1, "persistent_workers": True, "generator": torch.Generator()}
        loader = seqloader.DataLoader(dataset, 2, True, **options)
        iterator = iter(loader)
        before = random_states(loader.generator)
        look(loader)
        assert_same(random_states(loader.generator), before)
        return list(iterator), list(loader), own.random()

    assert_same(epochs(diagnose), epochs(id))


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 4}, {"batch_sampler": [[0], [1, 2, 3], [4, 5, 6, 7, 8, 9]], "num_workers": 1}],
)
def test_stats_count_samples_and_waiting(options):
    loader = seqloader.DataLoader(Computed(lambda n: time.sleep(0.02) or n, 10), **options)
    assert loader.stats().samples == 0
    list(loader)
    starved = loader.stats()
    assert (starved.batches, starved.samples) == (3, 10)
    assert starved.samples_per_second == 10 / starved.seconds <= 50
    for _ in loader:
        time.sleep(0.3)
    assert 0 < loader.stats().waiting_share < starved.waiting_share <= 1
    assert "10 samples in" in str(loader.stats())


def test_arrays_in_memory_are_given_no_workers():
    assert diagnose(seqloader.DataLoader(torch.zeros(2000, 8), 64, num_workers=2)).num_workers == 0


def test_a_trap_in_a_pipeline_is_named_by_its_stage():
    own = np.random.default_rng()

    def jitter(item):
        return item + own.random()

    [trap] = diagnose(seqloader.DataLoader(seqloader.Pipeline(range(9)).map(jitter)[1:])).traps
    assert trap.startswith("map(jitter) -> own is a random generator")


@pytest.mark.parametrize("sample", [1, "text", {"a": ("text", 1)}])
def test_stats_count_a_streams_short_batch(sample):
    loader = seqloader.DataLoader(Stream(lambda *_: [sample] * 10), 8)
    assert (len(list(loader)), loader.stats().samples) == (2, 10)


def test_advice_to_leave_threads_for_processes_comes_with_their_traps(monkeypatch):
    trials = [diagnosis._Trial(0, "multiprocessing", 1), diagnosis._Trial(2, "multiprocessing", 2)]
    monkeypatch.setattr(diagnosis, "_trials", lambda *_, **__: trials)
    loader = seqloader.DataLoader([str(n) for n in range(300_000)], worker_method="thread")
    assert "pack" in diagnose(loader).traps[0]
    del trials[1]
    assert diagnose(loader).traps == []


def test_a_wrapper_is_refused_with_the_cure():
    with pytest.raises(TypeError, match=r"diagnose.*BatchLimit.*\.loader"):
        diagnose(seqloader.BatchLimit(seqloader.DataLoader(range(2)), 1))
