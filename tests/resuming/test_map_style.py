import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

import seqloader
from seqloader import BatchLimit, DataLoader, DevicePrefetch
from tests.resuming.runs import END, assert_resumes_everywhere, resumed, run
from tests.support import (
    Computed,
    assert_matches_torch,
    assert_same,
    flatten,
    numbers,
    random_draws,
    random_states,
)

AUGMENTED = Computed(random_draws, 7)
LENGTHS = [5, 1, 4, 4, 2, 2, 3]


class Shuffling:
    """As people write them: `__iter__` is no generator, and draws from every global generator."""

    def __iter__(self):
        order = np.random.permutation(7)[torch.randperm(7)].tolist()
        return iter(random.sample(order, 7))


class Counting:
    """It has state of its own, and starts over when it has run out."""

    def __init__(self):
        self.state = {"epoch": 0, "position": 0}

    def __iter__(self):
        while self.state["position"] < 7:
            self.state["position"] += 1
            yield np.int64(self.state["position"] * 3 + self.state["epoch"]) % 7
        self.state.update(epoch=self.state["epoch"] + 1, position=0)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = dict(state)


class Flagged(Counting):
    """It starts over in `__iter__`, unless a state has just been loaded."""

    is_loaded = False

    def __iter__(self):
        if not self.is_loaded:
            self.state.update(epoch=self.state["epoch"] + 1, position=0)
        self.is_loaded = False
        while self.state["position"] < 7:
            self.state["position"] += 1
            yield (self.state["position"] + self.state["epoch"]) % 7

    def load_state_dict(self, state):
        self.state, self.is_loaded = dict(state), state["epoch"] > 0


SAMPLINGS = {
    "in order": lambda: {"batch_size": 3},
    "shuffle": lambda: {"batch_size": 3, "shuffle": True},
    "drop_last": lambda: {"batch_size": 3, "shuffle": True, "drop_last": True},
    "unbatched": lambda: {"batch_size": None, "sampler": Shuffling()},
    "weighted": lambda: {"batch_size": 3, "sampler": data.WeightedRandomSampler(LENGTHS, 7)},
    "replacement": lambda: {"batch_size": 3, "sampler": data.RandomSampler(range(7), True)},
    "distributed": lambda: {"batch_size": 2, "sampler": data.DistributedSampler(range(7), 2, 1)},
    "shard": lambda: {"batch_size": 3, "sampler": seqloader.ShardSampler(range(7), 2, 1)},
    "sortish": lambda: {"batch_size": 3, "sampler": seqloader.SortishSampler(LENGTHS, 3)},
    "tokens": lambda: {"batch_sampler": seqloader.TokenBatchSampler(LENGTHS, 8)},
    "custom": lambda: {"batch_size": 3, "sampler": Shuffling()},
    "stateful": lambda: {"batch_size": 3, "sampler": Counting()},
    "flagged": lambda: {"batch_size": 3, "sampler": Flagged()},
    "flagged, unbatched": lambda: {"batch_size": None, "sampler": Flagged()},
}


def maker(sampling, dataset=AUGMENTED, **options):
    return lambda: DataLoader(dataset, **SAMPLINGS[sampling](), **options)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_with_a_seed_it_resumes_bit_for_bit(sampling):
    assert_resumes_everywhere(maker(sampling, seed=1))


@pytest.mark.parametrize("sampling", ["shuffle", "custom", "stateful", "flagged"])
def test_the_number_of_workers_may_change(sampling):
    persistent = maker(sampling, seed=1, num_workers=2, persistent_workers=True)
    assert_resumes_everywhere(maker(sampling, seed=1), persistent, epochs=1)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_without_a_seed_the_rest_of_the_epoch_has_the_same_samples(sampling, workers):
    # Arrays start no workers, but their sampler is pulled as far ahead.
    loader = maker(sampling, np.arange(7), num_workers=workers)()
    for epoch in range(2):
        loader.set_epoch(epoch)
        batches, points = iter(loader), []
        points.append((loader.state_dict(), []))
        for batch in batches:
            torch.rand(1), random.random()
            for _, rest in points:
                rest.append(batch)
            points.append((loader.state_dict(), []))
        for state, rest in points:
            assert_same(resumed(maker(sampling, np.arange(7)), state, 1)[0], [*rest, END])


def test_a_generator_of_its_own_carries_the_later_epochs_too():
    def make():
        return DataLoader(range(7), 3, shuffle=True, generator=torch.Generator().manual_seed(0))

    assert_resumes_everywhere(make)


def test_persistent_workers_draw_nothing_more_from_a_generator_after_a_resume():
    def make():
        options = {"num_workers": 1, "persistent_workers": True}
        return DataLoader(range(7), 3, True, generator=torch.Generator().manual_seed(0), **options)

    assert_resumes_everywhere(make, epochs=1, step=2)


def test_taking_states_keeps_it_matching_torch(make_loader):
    def scenario(loader_class):
        loader, batches = loader_class(AUGMENTED, 3, sampler=Shuffling(), num_workers=1), []
        for batch in loader:
            batches.append(batch)
            getattr(loader, "state_dict", dict)()
        return batches

    assert_matches_torch(scenario)


def test_skipped_samples_are_not_read_and_the_callers_generators_not_touched():
    read = []
    dataset = Computed(lambda n: read.append(n) or n, 7)
    for sampling in ("shuffle", "custom"):
        _, states = run(maker(sampling, dataset, seed=0)(), 1)
        (loader := maker(sampling, dataset, seed=0)()).load_state_dict(states[2])
        read.clear()
        before = random_states()
        assert flatten(loader) == read
        assert len(read) == 1
        assert_same(random_states(), before)


def test_another_batch_size_keeps_the_samples():
    events, states = run(DataLoader(range(10), 3, shuffle=True, seed=0), 1)
    rest, _ = resumed(lambda: DataLoader(range(10), 4, shuffle=True, seed=0), states[1], 1)
    assert [len(batch) for batch in rest[:-1]] == [4, 3]
    assert flatten(rest[:-1]) == flatten(events[1:-1])


def test_a_failed_batch_is_tried_again_unless_the_loop_went_on(make_loader):
    loader = make_loader(Computed(lambda n: 6 // (n - 1), 4))
    batches = iter(loader)
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    at_the_error, _, later = loader.state_dict(), next(batches), loader.state_dict()
    for state, rest in ((at_the_error, [1, 2, 3]), (later, [3])):
        assert flatten(resumed(lambda: DataLoader(range(4)), state, 1)[0][:-1]) == rest


def test_set_epoch_keeps_a_loaded_state_only_for_its_own_epoch():
    make = maker("shuffle", seed=0)
    events, states = run(make(), 3)
    for epoch, expected in ((1, events[5:7]), (2, events[8:11])):
        (loader := make()).load_state_dict({**states[5], "_iterator_finished": False})
        assert loader.epoch == 1
        loader.set_epoch(epoch)
        assert_same(list(loader), expected)
    next(iter(loader))
    loader.set_epoch(0)
    loader.load_state_dict({})
    assert loader.state_dict() == states[0]


def test_later_states_do_not_go_through_the_samplers_indices():
    class Watched(list):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    loader = DataLoader(range(9), 2, sampler=data.SubsetRandomSampler(indices := Watched(range(9))))
    next(iter(loader))
    loader.state_dict()
    before = indices.passes
    loader.state_dict()
    assert indices.passes == before


@pytest.mark.parametrize(
    ("make", "field"),
    [
        (lambda n: DataLoader(range(3), sampler=seqloader.SortSampler([1, 2, 3 * n])), "lengths"),
        (lambda n: DataLoader(range(3), sampler=data.RandomSampler(range(2 + n))), "length was 2"),
        (lambda n: DataLoader(seqloader.Pipeline(range(3)).shuffle(seed=n)), "shuffle seeds"),
        (lambda n: DataLoader(range(3) if n else seqloader.mix([range(3)], [1])), "shuffle seeds"),
        (lambda n: DataLoader(seqloader.mix([range(9)] * 2, [1, 1 + n], length=6)), "mix of its"),
    ],
)
def test_a_state_from_another_order_is_refused(make, field):
    next(iter(loader := make(0)))
    make(0).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match=field):
        make(1).load_state_dict(loader.state_dict())


def test_the_state_is_small_and_fresh():
    loader = DataLoader(range(10**6), 1000, shuffle=True, seed=0)
    next(iter(loader))
    loader.state_dict()["position"]["settings"].clear()
    assert 100 < len(json.dumps(loader.state_dict())) < 700
    assert loader.state_dict()["position"]["settings"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": range(9)}, "dataset_length was 7, but here it is 9"),
        ({"seed": 2}, "seed was 1, but here it is 2"),
        ({"seed": None}, "seed was 1, but here it is None"),
        ({"sampler": None}, "sampler was 'SortishSampler'"),
        ({"sampler": seqloader.SortishSampler(LENGTHS, 3, seed=4)}, "sampler.seed was 0"),
        ({"sampler": seqloader.SortishSampler(LENGTHS[:5], 3)}, "sampler's lengths was"),
        ({"sampler": seqloader.SortishSampler(LENGTHS, 2)}, "sampler.batch_size was 3"),
    ],
)
def test_another_loaders_state_is_refused(options, message):
    _, states = run(maker("sortish", seed=1)(), 1)
    loader = DataLoader(**{"dataset": range(7), "seed": 1, **SAMPLINGS["sortish"](), **options})
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(states[1])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"version": 99}, "Upgrade"),
        ({"_num_yielded": 3}, "not a state of"),
        (None, "not a state of"),
    ],
)
def test_what_is_no_state_of_ours_is_refused(state, message):
    with pytest.raises(ValueError, match=message):
        DataLoader(range(3)).load_state_dict(state)


def test_what_cannot_be_exact_says_so():
    class Unrepeatable:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(1000).tolist())

    for options, outcome in (
        ({"sampler": Unrepeatable()}, pytest.raises(ValueError, match="did not give the order")),
        ({"num_workers": 1, "in_order": False}, pytest.warns(UserWarning, match="in_order=False")),
    ):
        loader = DataLoader(np.arange(1000), 100, **options)
        state = run(loader, 1)[1][2]
        with outcome:
            resumed(lambda: loader, state, 1)  # noqa: B023


def test_a_state_from_another_rank_is_taken_as_a_count():
    def make(rank):
        return DataLoader(range(9), 2, sampler=data.DistributedSampler(range(9), 2, rank), seed=0)

    state, expected = run(make(0), 1)[1][1], run(make(1), 1)[0][1:]
    assert_same(resumed(lambda: make(1), state, 1)[0], expected)
    state = {**run(maker("stateful")(), 1)[1][1], "rank": 1}
    with pytest.raises(ValueError, match="from rank 1"):
        resumed(maker("stateful"), state, 1)


WRAPPINGS = {
    "first": lambda loader: BatchLimit(loader, 2),
    "first, of all": lambda loader: BatchLimit(loader, 9),
    "repeat": lambda loader: BatchLimit(loader, 2, "repeat"),
    "continue": lambda loader: BatchLimit(loader, 2, "continue"),
    "prefetch": lambda loader: DevicePrefetch(loader, "cpu"),
    "prefetch of limit": lambda loader: DevicePrefetch(BatchLimit(loader, 2, "continue"), "cpu"),
    "limit of prefetch": lambda loader: BatchLimit(DevicePrefetch(loader, "cpu"), 2),
}


@pytest.mark.parametrize("wrap", WRAPPINGS.values(), ids=WRAPPINGS)
def test_it_resumes_through_the_wrappers(wrap):
    shuffled = maker("shuffle", np.arange(7), seed=1, num_workers=1)
    assert_resumes_everywhere(lambda: wrap(shuffled()), epochs=3)
    assert_resumes_everywhere(lambda: wrap(list("abc")), epochs=3)


@pytest.mark.parametrize("wrap", WRAPPINGS.values(), ids=WRAPPINGS)
@pytest.mark.parametrize(
    "inner", [maker("shuffle", np.arange(7), seed=1, num_workers=1), lambda: list("abc")]
)
def test_wrappers_count_their_epochs_and_take_set_epoch(wrap, inner):
    loader, fresh = wrap(inner()), wrap(inner())
    iter(loader)  # Lightning throws one away
    for epoch in range(3):
        assert {loader.epoch for _ in loader} == {epoch}
    assert_same(run(fresh, 3)[1][-1], loader.state_dict())
    for _ in loader:
        break
    loader.set_epoch(7)
    fresh.load_state_dict(loader.state_dict())
    assert (fresh.epoch, loader.epoch) == (7, 7)
    expected = [list(loader) for _ in range(3)]
    assert_same([list(fresh) for _ in range(3)], expected)
    assert len(expected[0]) == len(loader)


def test_augmentations_resume_through_device_prefetch():
    make = maker("shuffle", seed=1, num_workers=1, persistent_workers=True)
    assert_resumes_everywhere(lambda: DevicePrefetch(make(), "cpu"), epochs=1, step=2)


def test_a_limit_moves_another_librarys_loader_on_to_its_next_epoch():
    class Foreign:
        def __init__(self):
            self.inner = maker("shuffle", seed=1)()
            self.state_dict, self.load_state_dict = (
                self.inner.state_dict,
                self.inner.load_state_dict,
            )

        def __iter__(self):
            return (batch for batch in self.inner)

    assert_resumes_everywhere(lambda: BatchLimit(Foreign(), 2))


def test_torchs_loader_is_replayed_unless_it_shuffles():
    def make(shuffle=False):
        return BatchLimit(data.DataLoader(range(4), shuffle=shuffle), 3)

    state = run(make(), 1)[1][2]
    assert resumed(make, state, 1)[0] == [2, END]
    with pytest.raises(ValueError, match="would shuffle anew"):
        make(shuffle=True).load_state_dict(state)


STORED = {
    "seeded": maker("shuffle", numbers(7), seed=1),
    "unseeded": maker("custom", numbers(7)),
    "stateful": maker("stateful", np.arange(7), num_workers=2),
    "shard": maker("shard", numbers(7), seed=1),
    "limited": lambda: BatchLimit(maker("shuffle", numbers(7), seed=1)(), 2, "continue"),
    "replayed": lambda: DevicePrefetch([torch.tensor([n]) for n in range(3)], "cpu"),
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", STORED)
def test_each_version_still_loads(name, version):
    saved = json.loads((Path(__file__).parent / f"version_{version}.json").read_text())[name]
    assert flatten(resumed(STORED[name], saved["state"], 1)[0][:-1]) == saved["rest"]
