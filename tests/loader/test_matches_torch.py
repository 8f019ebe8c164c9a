"""Changing the import changes nothing but speed. The installed torch is the oracle."""

import itertools
import multiprocessing
import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import seqloader
from tests.structures import SAMPLES
from tests.support import (
    Computed,
    TorchLoader,
    assert_epochs_match_torch,
    assert_matches_torch,
    flatten,
    numbers,
    pid,
    random_draws,
    random_states,
)

pytestmark = pytest.mark.filterwarnings("ignore:This DistributedSampler is starting another epoch")


class Adaptive(data.Sampler):
    """Draws as it goes, so that pulling it early or late shows in the results."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        first = int(torch.randint(self.length, ()))
        return itertools.chain([first], (int(torch.randint(self.length, ())) for _ in range(8)))


SAMPLERS = {
    "none": lambda n, g: {},
    "shuffle": lambda n, g: {"shuffle": True},
    "replacement": lambda n, g: {"sampler": data.RandomSampler(range(n), True, 40, g)},
    "fewer": lambda n, g: {"sampler": data.RandomSampler(range(n), False, (n + 1) // 2, g)},
    "more": lambda n, g: {"sampler": data.RandomSampler(range(n), False, 2 * n + 1, g)},
    "subset": lambda n, g: {"sampler": data.SubsetRandomSampler(range(0, n, 2), g)},
    "weighted": lambda n, g: {"sampler": data.WeightedRandomSampler(range(1, n + 1), 7, True, g)},
    "distributed": lambda n, g: {"sampler": data.DistributedSampler(range(n), 2, 1)},
    "list": lambda n, g: {"sampler": list(range(n))[::-1]},
    "adaptive": lambda n, g: {"sampler": Adaptive(n)},
}


@st.composite
def arguments(draw, workers):
    """A function from the dataset's length to a loader's keyword arguments."""
    sampling = SAMPLERS[draw(st.sampled_from(["shuffle", "shuffle", *SAMPLERS]))]
    own_generator = draw(st.booleans())
    options = {
        "num_workers": draw(workers),
        "batch_size": draw(st.sampled_from([3, 1, 4, 7, None])),
        "collate_fn": draw(st.sampled_from([None, None, None, repr])),
    }
    options["drop_last"] = options["batch_size"] is not None and draw(st.booleans())
    as_batch_sampler = options["batch_size"] is not None and draw(st.integers(0, 4)) == 0
    if options["num_workers"]:
        options["persistent_workers"] = draw(st.booleans())
        options["prefetch_factor"] = draw(st.sampled_from([None, 1, 3]))

    def make(length):
        generator = torch.Generator().manual_seed(5) if own_generator else None
        result = {**options, **sampling(length, generator), "generator": generator}
        if as_batch_sampler and "sampler" in result:
            batching = [result.pop(name) for name in ("sampler", "batch_size", "drop_last")]
            result["batch_sampler"] = data.BatchSampler(*batching)
        return result

    return make


# For each epoch, the number of batches after which the loop breaks.
EPOCHS = st.lists(st.sampled_from([None, None, None, 0, 1, 3]), min_size=2, max_size=3)


def assert_run_matches_torch(dataset, make_options, epochs):
    def scenario(loader_class):
        loader = loader_class(dataset, **make_options(len(dataset)))
        seen = []
        for limit in epochs:
            iterator = iter(loader)
            seen += [torch.rand(()), random_states(loader.generator)]
            for batch in itertools.islice(iterator, limit):
                seen += [batch, torch.rand(()), random_states(loader.generator)]
        return seen

    assert_matches_torch(scenario)


@settings(max_examples=300)
@given(SAMPLES, st.integers(1, 14), arguments(st.just(0)), EPOCHS)
def test_any_samples_without_workers(make_sample, length, make_options, epochs):
    assert_run_matches_torch(Computed(make_sample, length), make_options, epochs)


@pytest.mark.timeout(240)
@settings(max_examples=70)
@given(SAMPLES, st.integers(1, 14), arguments(st.integers(1, 3)), EPOCHS)
@pytest.mark.programs
def test_any_samples_with_workers(make_sample, length, make_options, epochs):
    trainer = os.getpid()

    def read_in_worker(index):
        assert os.getpid() != trainer
        return make_sample(index)

    assert_run_matches_torch(Computed(read_in_worker, length), make_options, epochs)


@pytest.mark.timeout(120)
@settings(max_examples=40)
@given(st.integers(1, 30), arguments(st.integers(0, 2)), EPOCHS)
def test_arrays_which_need_no_workers(length, make_options, epochs):
    dataset = data.TensorDataset(torch.rand(length, 3), torch.arange(length))
    assert_run_matches_torch(dataset, make_options, epochs)


@pytest.mark.parametrize("dataset", [numbers(12), torch.arange(12)], ids=["computed", "array"])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("batch_size", "drop_last"), [(2, False), (5, False), (5, True)])
def test_the_discarded_permutation_is_drawn_at_the_same_pull(
    dataset, workers, batch_size, drop_last
):
    def options(_):
        return {
            "batch_size": batch_size,
            "drop_last": drop_last,
            "shuffle": True,
            "num_workers": workers,
            "generator": torch.Generator().manual_seed(0),
        }

    assert_run_matches_torch(dataset, options, [None, 1, None])


def test_arrays_in_memory_start_no_workers_unless_user_code_would_run():
    dataset = data.TensorDataset(torch.arange(9))

    def workers_started(**options):
        iterator = iter(seqloader.DataLoader(dataset, 2, num_workers=2, **options))
        assert next(iterator) is not None
        return len(multiprocessing.active_children())

    assert workers_started() == 0
    assert workers_started(collate_fn=data.default_collate) == 0
    assert workers_started(collate_fn=seqloader.default_collate) == 0
    assert workers_started(worker_init_fn=lambda _: None) == 2
    assert workers_started(collate_fn=list) == 2


def test_batch_k_is_made_by_worker_k_mod_n():
    pids = flatten(seqloader.DataLoader(Computed(pid, 9), num_workers=3))
    assert len({*pids, os.getpid()}) == 4
    assert pids == pids[:3] * 3


def test_worker_info_and_init_fn():
    dataset = Computed(None, 6)

    def install_reader(worker):
        info = data.get_worker_info()
        facts = (worker, info.id, info.num_workers, info.seed, info.dataset is dataset)
        info.dataset.function = lambda i: (*facts, torch.get_num_threads(), *random_draws(i))

    assert_epochs_match_torch(dataset, num_workers=2, worker_init_fn=install_reader)
    assert data.get_worker_info() is None


def test_an_init_fn_may_replace_a_datasets_arrays():
    def replace(worker):
        data.get_worker_info().dataset.tensors = (torch.full((6,), worker),)

    dataset = data.TensorDataset(torch.arange(6))
    assert_epochs_match_torch(dataset, batch_size=2, num_workers=2, worker_init_fn=replace)


@pytest.mark.parametrize("persistent", [False, True])
def test_only_fresh_workers_see_changes_to_the_dataset(persistent):
    def scenario(loader_class):
        dataset = numbers(4)
        loader = loader_class(dataset, 2, num_workers=2, persistent_workers=persistent)
        first = list(loader)
        dataset.function = lambda index: -index
        return first, list(loader)

    assert_matches_torch(scenario)


def test_settings_are_read_at_iter():
    def scenario(loader_class):
        loader = loader_class(Computed(random_draws, 8), 2, num_workers=1)
        first = list(loader)
        loader.num_workers, loader.collate_fn = 2, repr
        loader.worker_init_fn = np.random.seed
        return first, list(loader)

    assert_matches_torch(scenario)


def test_persistent_workers_follow_a_changed_batch_sampler():
    def scenario(loader_class):
        loader = loader_class(numbers(8), 2, num_workers=2, persistent_workers=True)
        epochs = [list(loader)]
        loader.batch_sampler.batch_size = 3
        epochs.append(list(loader))
        loader.batch_sampler.sampler = [5, 1, 2, 7]
        return [*epochs, list(loader)]

    assert_matches_torch(scenario)


class Bulk:
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return -index

    def __getitems__(self, indices):
        return [(type(indices).__name__, type(i).__name__, i, torch.rand(())) for i in indices]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3, "shuffle": True},
        {"batch_size": None},
        {"batch_sampler": [(0, 1), (2,)]},
        {"batch_sampler": [np.arange(3), torch.arange(3, 5)]},
    ],
)
def test_getitems(workers, options):
    assert_epochs_match_torch(Bulk(), num_workers=workers, **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_that_differ_in_shape_and_size(workers):
    sizes = [1, 300, 2, 5000, 0, 80_000, 7, 200_000, 3, 1000]
    dataset = Computed(lambda i: (torch.rand(sizes[i // 3], 2), np.random.rand(sizes[i // 3])), 30)
    batches = [list(range(3 * n, 3 * n + 1 + n % 3)) for n in range(10)]
    assert_epochs_match_torch(dataset, batch_sampler=batches, num_workers=workers)


def test_a_custom_collates_numpy_stays_numpy_and_writable():
    def collate(samples):
        frozen = np.stack(samples)
        frozen.flags.writeable = False
        return {"big": frozen, "small": frozen[:, :2], "tensor": torch.ones(2)}

    dataset = Computed(lambda i: np.full(50_000, i), 4)
    [epoch] = assert_epochs_match_torch(dataset, 1, batch_size=2, num_workers=1, collate_fn=collate)
    assert all(batch[name].flags.writeable for batch in epoch for name in ("big", "small"))


def test_samples_of_mixed_dtype_follow_the_rules_for_no_workers():
    dataset = [np.ones(2, "f4"), np.ones(2, "f8"), torch.ones(2).int(), torch.ones(2)]
    ours = list(seqloader.DataLoader(dataset, 2, num_workers=1))
    assert [b.dtype for b in ours] == [b.dtype for b in TorchLoader(dataset, 2)]


class Recording:
    """A sampler that is its own iterator, and logs every call."""

    def __init__(self, log):
        self.log = log

    def __iter__(self):
        self.log.append("iter")
        self.position = 0
        return self

    def __next__(self):
        self.log.append("next")
        self.position += 1
        if self.position > 7:
            raise StopIteration
        return [self.position]


@pytest.mark.parametrize("dataset", [numbers(9), torch.arange(9)], ids=["computed", "array"])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_a_sampler_gets_exactly_torchs_calls(dataset, options):
    def scenario(loader_class):
        log = []
        loader = loader_class(dataset, batch_sampler=Recording(log), **options)
        for _ in range(2):
            for batch in loader:
                log.append(batch)
        return log

    assert_matches_torch(scenario)


def test_an_endless_sampler_and_an_unsized_dataset(make_loader):
    class Squares:
        def __getitem__(self, key):
            return key * key

    batches = itertools.islice(make_loader(Squares(), 2, sampler=itertools.count()), 20)
    assert flatten(batches) == [n * n for n in range(40)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_keys_that_are_not_integers(workers, batch_size):
    keys = ["a", ("b", 1), None, 2.5, frozenset([1])]
    dataset = {key: n for n, key in enumerate(keys)}
    assert_epochs_match_torch(dataset, sampler=keys, batch_size=batch_size, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_sampler_as_the_sampler_reads_whole_batches(workers):
    dataset = data.TensorDataset(torch.rand(9, 2), torch.arange(9))
    sampler = data.BatchSampler(data.RandomSampler(dataset), 4, False)
    assert_epochs_match_torch(dataset, sampler=sampler, batch_size=None, num_workers=workers)


@pytest.mark.parametrize("dataset", [numbers(9), torch.arange(9)], ids=["computed", "array"])
@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_a_batch_sampler_may_refill_what_it_yielded(dataset, container, make_loader):
    def refilling():
        keys = container([0, 0, 0])
        for start in range(0, 9, 3):
            keys[:] = container(range(start, start + 3))
            yield keys

    assert flatten(make_loader(dataset, batch_sampler=refilling())) == list(range(9))


def test_large_jobs_and_large_replies_do_not_deadlock():
    keys = [[str(n) * 2_000_000] for n in range(6)]
    loader = seqloader.DataLoader(Computed(str, 0), batch_sampler=keys, num_workers=2)
    assert list(loader) == keys


@pytest.mark.parametrize("indices", [list, np.array, torch.tensor])
def test_arrays_and_indices_that_change_within_an_epoch_show_at_once(indices):
    def scenario(loader_class):
        arrays = data.TensorDataset(torch.arange(300))
        subset = data.Subset(data.ConcatDataset([arrays]), indices(range(200)))
        batches = iter(loader_class(subset, 40, shuffle=True))
        seen = [next(batches)]
        arrays.tensors = (-torch.arange(300),)
        seen.append(next(batches))
        subset.indices[:] = indices(range(100, 300))
        seen.append(next(batches))
        subset.indices = range(200)
        return [*seen, *batches]

    assert_matches_torch(scenario)
