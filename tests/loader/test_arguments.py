import copy
import inspect
import multiprocessing
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data

import seqloader
from seqloader.base import accelerators
from tests.support import TorchLoader, assert_matches_torch, flatten, numbers


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(4))


def outcome(loader_class, dataset, options):
    stage = "constructor"
    try:
        loader = loader_class(dataset, **options)
        stage = "iter"
        iter(loader)
    except Exception as error:
        return stage, type(error)
    return None


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # torch's __del__
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (range(4), {"num_workers": -1}),
        (range(4), {"timeout": -1}),
        (range(4), {"timeout": 1}),
        (range(4), {"prefetch_factor": 2}),
        (range(4), {"prefetch_factor": -1, "num_workers": 1}),
        (range(4), {"prefetch_factor": 0, "num_workers": 1}),
        (torch.arange(4), {"prefetch_factor": 0, "num_workers": 1}),
        (range(4), {"persistent_workers": True}),
        (range(4), {"multiprocessing_context": "fork"}),
        (range(4), {"multiprocessing_context": "spoon", "num_workers": 1}),
        (range(4), {"multiprocessing_context": 3, "num_workers": 1}),
        (range(4), {"batch_size": 0}),
        (range(4), {"batch_size": True}),
        (range(4), {"batch_size": np.int64(2)}),
        (range(4), {"drop_last": 1}),
        (range(4), {"batch_size": None, "drop_last": True}),
        (range(4), {"sampler": [0], "shuffle": True}),
        (range(4), {"batch_sampler": [[0]], "batch_size": 2}),
        (range(4), {"batch_sampler": [[0]], "shuffle": True}),
        (range(4), {"num_workers": 1.5}),
        (range(4), {"no_such_option": 1}),
        ([], {"shuffle": True}),
        (Stream(), {"shuffle": True}),
        (Stream(), {"sampler": [0]}),
        (Stream(), {"batch_sampler": [[0]]}),
    ],
)
def test_bad_arguments_fail_as_torchs_do(dataset, options):
    expected = outcome(TorchLoader, dataset, options)
    assert expected is not None
    assert outcome(seqloader.DataLoader, dataset, options) == expected


@pytest.mark.parametrize(
    ("dataset", "options", "advice"),
    [
        (range(4), {"worker_method": "process"}, '"multiprocessing" or "thread"'),
        (range(4), {"max_errors": -1}, "max_errors must be"),
        (range(4), {"max_errors": True}, "max_errors must be"),
        (Stream(), {"max_errors": 1}, "map-style"),
        (Stream(), {"worker_method": "thread", "num_workers": 2}, "num_workers=0"),
        (
            range(4),
            {"worker_method": "thread", "num_workers": 1, "multiprocessing_context": "fork"},
            "Drop multiprocessing_context",
        ),
    ],
)
def test_our_own_options_are_checked(dataset, options, advice):
    with pytest.raises(ValueError, match=advice):
        seqloader.DataLoader(dataset, **options)


def test_the_signature_extends_torchs():
    def shape(cls):
        return [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]

    theirs = shape(TorchLoader)
    assert shape(seqloader.DataLoader)[: len(theirs)] == theirs
    assert isinstance(seqloader.DataLoader[int](range(3)), TorchLoader)


def test_attributes_are_torchs():
    dataset = numbers(5)
    ours, theirs = (cls(dataset, 2, num_workers=1) for cls in (seqloader.DataLoader, TorchLoader))
    assert len(ours) == len(iter(ours)) == 3
    assert ours.dataset is dataset
    for name in ("batch_size", "collate_fn", "prefetch_factor", "drop_last"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours.in_order is True
    with pytest.raises(ValueError, match="should not be set"):
        ours.batch_size = 3


def test_torchs_iterators_are_never_used(monkeypatch, make_loader):
    monkeypatch.delattr(data.dataloader._BaseDataLoaderIter, "__init__")
    monkeypatch.delattr(data.dataloader._DatasetKind, "create_fetcher")
    assert flatten(make_loader(numbers(4), 2)) == [0, 1, 2, 3]


def test_too_many_workers_warn_but_threads_do_not():
    with pytest.warns(UserWarning, match="will create 999 worker"):
        seqloader.DataLoader(range(4), num_workers=999)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        seqloader.DataLoader(range(4), num_workers=999, worker_method="thread")


@pytest.mark.skipif(accelerators.available() is not None, reason="needs a machine without one")
def test_pin_memory_without_an_accelerator_warns_at_iter(make_loader):
    loader = make_loader(numbers(4), 2, pin_memory=True, pin_memory_device="cuda")
    with pytest.warns(UserWarning, match="pin_memory") as caught:
        assert flatten(loader) == [0, 1, 2, 3]
    messages = " ".join(str(warning.message) for warning in caught)
    assert "no accelerator is found" in messages
    assert ("pin_memory_device is deprecated" in messages) == accelerators.IGNORES_PIN_MEMORY_DEVICE


def test_pin_memory_warns_only_where_torchs_loader_does():
    counts = []
    for loader_class in (seqloader.DataLoader, TorchLoader):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            list(loader_class(numbers(2), pin_memory=True))
        counts.append(sum("pin_memory" in str(warning.message) for warning in caught))
    assert counts[0] == counts[1]


@pytest.mark.gpu
def test_pin_memory_pins(make_loader):
    dataset = [{"x": (torch.ones(50_000), n)} for n in range(4)]
    batches = list(make_loader(dataset, 2, pin_memory=True))
    assert [[leaf.is_pinned() for leaf in batch["x"]] for batch in batches] == [[True, True]] * 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_used_loader_can_be_copied(clone):
    def scenario(loader_class):
        generator = torch.Generator().manual_seed(1)
        loader = loader_class(numbers(6), 2, True, num_workers=1, generator=generator)
        first = list(loader)
        twin = clone(loader)
        assert twin.generator is twin.sampler.generator
        return first, list(twin), list(loader)

    assert_matches_torch(scenario)


def test_a_copy_keeps_our_options_and_has_its_own_workers():
    loader = seqloader.DataLoader(numbers(6), num_workers=1, persistent_workers=True, max_errors=2)
    iterator = iter(loader)
    with pytest.raises(NotImplementedError):
        pickle.dumps(iterator)
    for twin in (copy.copy(loader), pickle.loads(pickle.dumps(loader))):
        with twin:
            assert (twin.max_errors, flatten(twin)) == (2, list(range(6)))
    assert flatten(iterator) == list(range(6))


def test_the_profiler_sees_each_batch():
    with torch.autograd.profiler.profile() as profile:
        list(seqloader.DataLoader(range(3)))
    assert sum("enumerate(DataLoader)" in event.name for event in profile.function_events) >= 3


def test_a_subclass_may_use_our_attribute_names_for_its_own():
    class Theirs(seqloader.DataLoader):
        def __init__(self, dataset):
            super().__init__(dataset)
            self.pipeline, self.errors = "steps", 0

    loader = Theirs(range(2))
    assert (loader.pipeline, loader.errors, flatten(loader)) == ("steps", 0, [0, 1])


def test_torchs_private_way_to_stop_workers():
    loader = seqloader.DataLoader(numbers(4), num_workers=1, persistent_workers=True)
    iter(loader)._shutdown_workers()
    assert not multiprocessing.active_children()
    assert flatten(loader) == [0, 1, 2, 3]


@pytest.mark.parametrize("dataset", [np.ones((4, 2)), [(np.ones(2), 1, 0.5)] * 4])
def test_the_default_device_is_honoured(dataset):
    def devices(loader_class):
        iterator = iter(loader_class(dataset, 2))
        with torch.device("meta"):
            batch = next(iterator)
        return [leaf.device for leaf in batch]

    assert devices(seqloader.DataLoader) == devices(TorchLoader)


def test_our_samplers_in_the_wrong_place_are_refused():
    with pytest.raises(ValueError, match="SortishSampler yields single indices"):
        seqloader.DataLoader(range(2), batch_sampler=seqloader.SortishSampler([1, 2], 2))
    by_tokens = seqloader.TokenBatchSampler([1, 2], 4)
    with pytest.raises(ValueError, match="Pass it as batch_sampler="):
        seqloader.DataLoader(np.arange(2), sampler=by_tokens)
    assert flatten(seqloader.DataLoader(np.arange(2), None, sampler=by_tokens)) == [1, 0]


def test_numpy_integers_count_as_integers():
    one = np.int64(1)
    assert flatten(seqloader.DataLoader(range(2), max_errors=one, seed=one)) == [0, 1]


def test_a_subclass_may_forward_attributes_to_its_dataset():
    class Forwarding(seqloader.DataLoader):
        def __getattr__(self, name):
            return getattr(self.dataset, name)

    loader = Forwarding([5, 6], 2)
    assert ([batch.tolist() for batch in loader], loader.index(6)) == ([[5, 6]], 1)


def test_a_subclass_that_skips_the_constructor_can_be_copied():
    class Wrapper(seqloader.DataLoader):
        def __init__(self, batches):
            self.batches = batches

        def __iter__(self):
            return iter(self.batches)

    assert list(iter(copy.deepcopy(Wrapper([1, 2])))) == [1, 2]
