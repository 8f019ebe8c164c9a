import random
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils import data

from seqloader import DataLoader, DevicePrefetch, Pipeline, ShardSampler
from tests.support import (
    Computed,
    assert_same,
    flatten,
    numbers,
    random_draws,
    random_states,
    seed_everything,
)

AUGMENTED = Computed(random_draws, 11)


class GlobalShuffle:
    def __iter__(self):
        yield from np.random.permutation(11).tolist()
        yield random.randrange(11)


def epochs(loader, count=2):
    with loader:
        return [list(loader) for _ in range(count)]


@pytest.mark.parametrize(
    "sampling",
    [
        lambda: {"shuffle": True},
        lambda: {"shuffle": True, "batch_size": None},
        lambda: {"sampler": data.WeightedRandomSampler([1] * 11, 9)},
        lambda: {"sampler": GlobalShuffle()},
    ],
)
def test_the_output_depends_on_nothing_else_and_leaves_the_caller_alone(sampling):
    runs = []
    for workers in (
        {},
        {"num_workers": 1, "in_order": False},
        {"num_workers": 4, "persistent_workers": True},
    ):
        seed_everything(len(runs))
        before = random_states()
        runs.append(
            epochs(DataLoader(AUGMENTED, **{"batch_size": 3, **sampling()}, seed=5, **workers))
        )
        assert_same(random_states(), before)
        assert_same(runs[-1], runs[0])
    assert repr(runs[0][0]) != repr(runs[0][1])


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.programs
def test_any_start_method(method):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": method}
    ours, here = (DataLoader(AUGMENTED, 4, True, seed=1, **each) for each in (options, {}))
    assert_same(epochs(ours), epochs(here))


def test_every_seed_epoch_rank_batch_and_generator_has_its_own_stream():
    draws = []
    for seed in range(3):
        for rank in range(2):
            sampler = data.DistributedSampler(range(6), 2, rank, shuffle=False)
            for epoch in epochs(DataLoader(AUGMENTED, sampler=sampler, seed=seed), 3):
                draws += [round(float(value), 6) for batch in epoch for value in batch[1:]]
    assert len(set(draws)) == len(draws) == 162


def test_the_orders_and_draws_are_pinned():
    """A seed's output is a promise to later releases."""
    [[first], [second]] = epochs(DataLoader(Computed(random_draws, 8), 8, shuffle=True, seed=7))
    assert first[0].tolist() == list(Pipeline(range(8)).shuffle(seed=7)) == [6, 2, 3, 0, 4, 5, 1, 7]
    assert second[0].tolist() == [4, 7, 3, 2, 6, 0, 1, 5]
    assert [round(float(draws[0]), 6) for draws in second[1:]] == [0.477389, 0.149298, 0.379791]
    assert list(ShardSampler(range(8), 2, 1, seed=7)) == first[0].tolist()[1::2]
    huge = DataLoader(range(10**10), 3, shuffle=True, seed=7)
    assert next(iter(huge)).tolist() == [5356120326, 1071548729, 1263395705]


def test_the_pipeline_gives_the_very_batches():
    for sampling in ({"shuffle": True}, {"sampler": [3, 1, 2]}):
        loader = DataLoader(AUGMENTED, 2, seed=0, **sampling)
        assert_same(epochs(loader)[1], [loader.pipeline[n] for n in range(len(loader))])


class Scheduled(Computed):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch, self.draw = epoch, random.random()

    def __getitem__(self, index):
        return index, self.epoch, self.draw


def test_the_epoch_reaches_samplers_and_datasets_in_persistent_workers():
    runs = []
    for options in ({}, {"num_workers": 2, "persistent_workers": True}):
        sampler = data.DistributedSampler(range(4), 1, 0)
        dataset = data.Subset(Scheduled(None, 4), range(4))
        with DataLoader(dataset, 2, sampler=sampler, seed=0, **options) as loader:
            runs.append([list(loader), list(loader)])
            loader.set_epoch(9)
            runs[-1] += [list(loader), list(loader)]
            assert sampler.epoch == loader.epoch == 11
    assert_same(*runs)
    assert [flatten(b[1] for b in epoch) for epoch in runs[0]] == [[n] * 4 for n in (0, 1, 9, 10)]


def test_setting_the_samplers_epoch_sets_the_loaders(make_loader):
    loader = make_loader(AUGMENTED, 4, shuffle=True, seed=0)
    expected = epochs(loader, 4)
    loader.sampler.set_epoch(2)
    assert_same(epochs(loader), expected[2:])
    batches = iter(loader)
    loader.sampler.set_epoch(1)  # late, as Lightning does
    assert_same([list(batches), list(loader)], expected[1:3])


def test_an_unchanged_distributed_sampler_earns_one_warning():
    loader = DataLoader(range(4), sampler=data.DistributedSampler(range(4), 1, 0))
    next(iter(loader))
    list(loader)
    loader.set_epoch(1)
    list(loader)
    with pytest.warns(UserWarning, match="same order.*set_epoch") as caught:
        epochs(loader, 3)
    assert [warning.filename for warning in caught] == [__file__]
    epochs(DataLoader(range(4), sampler=data.DistributedSampler(range(4), 1, 0, shuffle=False)))


@pytest.mark.parametrize(
    "make",
    [
        lambda *a, **k: DataLoader(*a, **k, num_workers=2, worker_method="thread"),
        lambda *a, **k: DevicePrefetch(DataLoader(*a, **k)),
    ],
)
def test_other_threads_get_the_order_and_random_map_but_never_seed(make, monkeypatch):
    dataset = Pipeline(range(9)).random_map(lambda n, random: n + random.random())
    expected = list(DataLoader(dataset, 2, shuffle=True, seed=3))
    seeders = []
    monkeypatch.setattr(random, "seed", lambda _: seeders.append(threading.current_thread()))
    with pytest.warns(UserWarning, match="only the order and random_map"):
        assert_same(list(make(dataset, 2, shuffle=True, seed=3)), expected)
    assert set(seeders) <= {threading.main_thread()}


def test_workers_under_device_prefetch_are_seeded_without_a_warning():
    ours, here = (
        DataLoader(AUGMENTED, 4, sampler=GlobalShuffle(), seed=1, num_workers=n) for n in (2, 0)
    )
    assert_same(list(DevicePrefetch(ours, "cpu"))[:2], list(here)[:2])


def test_a_stream_is_reproducible_for_one_number_of_workers():
    class Noise(data.IterableDataset):
        def __iter__(self):
            return (random_draws(n) for n in random.sample(range(9), 3))

    runs = [
        epochs(DataLoader(Noise(), 2, num_workers=2, seed=0, persistent_workers=kept))
        for kept in (False, True)
    ]
    assert_same(*runs)
    assert len({value for epoch in runs[0] for value in flatten(b[1] for b in epoch)}) == 12


def test_a_subclass_may_have_a_seed_of_its_own():
    class Theirs(DataLoader):
        def __init__(self):
            self.seed = "mine"
            super().__init__(numbers(4))

    assert (Theirs().seed, Theirs().state_dict()["seed"]) == ("mine", None)


def test_from_torch_adds_changes_or_drops_a_seed():
    def order(loader):
        return flatten(loader)

    converted = DataLoader.from_torch(data.DataLoader(range(20), shuffle=True), seed=1)
    assert order(converted) == order(DataLoader(range(20), shuffle=True, seed=1))
    assert order(DataLoader.from_torch(converted, seed=2)) == list(
        Pipeline(range(20)).shuffle(seed=2)
    )
    assert type(DataLoader.from_torch(converted, seed=None).sampler) is data.RandomSampler


@pytest.mark.parametrize("seed", [-1, 1.5, "1"])
def test_a_bad_seed_is_named(seed):
    with pytest.raises((TypeError, ValueError), match="seed must"):
        DataLoader(range(3), seed=seed)


@pytest.mark.parametrize(("name", "cure"), [("seed", "new loader"), ("epoch", "set_epoch")])
def test_an_assignment_that_would_be_ignored_is_refused(name, cure):
    with pytest.raises(ValueError, match=cure):
        setattr(DataLoader(range(4), seed=0), name, 5)
    setattr(as_for_torch := DataLoader(range(4)), name, 5)
    assert getattr(as_for_torch, name) == 5


@pytest.mark.parametrize("normals", [0, 1, 2])
@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
def test_the_loops_generators_are_left_whole(normals, bits):
    """Each keeps the second of a pair of normals apart from the rest of its state."""

    def draw(_=None):
        return [random.gauss(), np.random.randn(), torch.randn(()).item(), random.random()]

    def loop(batches):
        np.random.set_bit_generator(bits(0))
        seed_everything(0)
        return [draw() for _ in range(normals)] + [draw() for _ in batches]

    first = np.random.get_bit_generator()
    try:
        loader = DataLoader(Pipeline(range(3)).map(draw), seed=0)
        assert loop(loader) == loop(range(3))
    finally:
        np.random.set_bit_generator(first)


def test_persistent_workers_read_nothing_of_an_epoch_before_it_begins(tmp_path):
    (path := tmp_path / "label").write_bytes(b"\0")
    dataset = Computed(lambda _: np.fromfile(path, np.uint8)[0], 8)
    with DataLoader(dataset, 2, True, num_workers=2, persistent_workers=True, seed=0) as loader:
        for label in range(3):
            time.sleep(0.1)  # in which workers could read ahead
            path.write_bytes(bytes([label]))
            assert flatten(loader) == [label] * 8
