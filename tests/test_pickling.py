"""Our objects pickle as their arguments and state, and still copy and subclass as any others do."""

import copy
import io
import pickle
import threading

import numpy as np
import pytest
import torch

import seqloader
from seqloader import ArrayDataset, Pipeline, ShardSampler
from tests.versions import needs_torch


def pickled(value):
    return pickle.loads(pickle.dumps(value))


each_copier = pytest.mark.parametrize("copier", [pickled, copy.copy, copy.deepcopy])


class Scaled(ArrayDataset):
    def __init__(self, factor):
        super().__init__(np.arange(3))
        self._factor = factor

    def __getitem__(self, index):
        return super().__getitem__(index)[0] * self._factor


class Slotted(Scaled):
    __slots__ = ("_factor",)


class DropsItsLock(Scaled):
    def __init__(self, factor):
        super().__init__(factor)
        self.lock = threading.Lock()

    def __getstate__(self):
        return {**vars(self), "lock": None}


class RenewsItsLock(DropsItsLock):
    def __setstate__(self, state):
        vars(self).update(state, lock=threading.Lock())


class CallsOurs(DropsItsLock):
    def __setstate__(self, state):
        super().__setstate__(state)
        self.lock = threading.Lock()


class Renewing:
    def __setstate__(self, state):
        vars(self).update(state, lock=threading.Lock())


class WithMixin(DropsItsLock, Renewing):
    pass


class Reduced(Scaled):
    def __reduce__(self):
        return Reduced, (self._factor,)


@each_copier
@pytest.mark.parametrize(
    "cls", [Scaled, Slotted, DropsItsLock, RenewsItsLock, CallsOurs, WithMixin, Reduced]
)
def test_a_subclass_keeps_its_attributes_and_its_own_pickling(cls, copier):
    clone = copier(cls(10))
    assert type(clone) is cls
    assert [clone[index] for index in range(len(clone))] == [0, 10, 20]
    has_lock = getattr(clone, "lock", None) is not None
    assert has_lock == (cls in (RenewsItsLock, CallsOurs, WithMixin))


@each_copier
def test_attributes_that_the_user_has_set_are_kept(copier):
    sampler = ShardSampler(range(6), 2, 1)
    sampler.seed, sampler._note = 5, "mine"
    clone = copier(sampler)
    assert clone._note == "mine"
    assert list(clone) == list(ShardSampler(range(6), 2, 1, seed=5))


def test_a_subclass_gains_nothing_that_its_caches_would_hash():
    pickled(Scaled(2))
    assert [name for name in vars(Scaled) if not name.startswith("__")] == []


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(5))


@each_copier
def test_the_pipeline_of_a_stream_is_copied(copier):
    pipeline = copier(seqloader.DataLoader(Stream(), 2, seed=1).pipeline)
    assert [batch.tolist() for batch in pipeline] == [[0, 1], [2, 3], [4]]


class Holder:
    """A dataset that holds a pipeline over itself."""

    def __init__(self):
        self.values = [1, 2, 3, 4]
        self.pipeline = Pipeline(self).shuffle(seed=1).map(self.double).batch(2)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index]

    def double(self, value):
        return 2 * value


def test_a_pipeline_may_refer_back_to_its_holder():
    holder = Holder()
    expected = repr(list(holder.pipeline))
    assert repr(list(pickled(holder).pipeline)) == expected
    assert repr(list(pickled(holder.pipeline))) == expected


class Counted:
    reads = 0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        Counted.reads += 1
        return [7] * (index + 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Pipeline(Counted()).filter(bool, progress=False),
        lambda: seqloader.pack_sequences(Counted(), 8),
        lambda: seqloader.windows(Counted(), 3),
        lambda: seqloader.SortSampler(Counted(), key=len),
    ],
)
def test_unpickling_reads_no_sample(make):
    original = make()
    before, clone = Counted.reads, pickled(original)
    assert len(clone) == len(original)
    assert Counted.reads == before


@needs_torch("2.6")
def test_torch_load_fills_in_only_the_samplers_that_it_is_allowed():
    (sampler := ShardSampler([0] * 6, 2, 1)).set_epoch(3)
    torch.save(sampler, file := io.BytesIO())
    with torch.serialization.safe_globals([ShardSampler]):
        assert list(torch.load(io.BytesIO(file.getvalue()))) == list(sampler)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(io.BytesIO(file.getvalue()))


def test_a_report_and_an_error_keep_what_they_say(tmp_path):
    profile = Pipeline(range(3)).map(abs).profile(2)
    assert (pickled(profile), pickled(profile).bottleneck) == (profile, profile.bottleneck)
    assert pickled(profile)._repr_html_() == profile._repr_html_()
    error = seqloader.DamagedCacheError(tmp_path, "it is empty")
    assert (type(pickled(error)), str(pickled(error))) == (type(error), str(error))
