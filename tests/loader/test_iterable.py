import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

import seqloader
from tests.support import assert_epochs_match_torch, assert_matches_torch, flatten, random_draws

WORKER_OPTIONS = [
    {},
    {"num_workers": 1},
    {"num_workers": 3, "prefetch_factor": 1},
    {"num_workers": 2, "persistent_workers": True},
]


class Shards(data.IterableDataset):
    """Worker w yields `lengths[w]` samples."""

    def __init__(self, lengths):
        self.lengths = lengths

    def __iter__(self):
        info = data.get_worker_info()
        worker = info.id if info else 0
        salt = torch.rand(())  # drawn at `iter()`, so that its timing shows
        return ((worker, salt, *random_draws(n)) for n in range(self.lengths[worker]))


@pytest.mark.timeout(120)
@settings(max_examples=50)
@given(
    st.lists(st.integers(0, 9), min_size=3, max_size=3),
    st.sampled_from([(None, False), (1, False), (2, False), (4, False), (2, True), (4, True)]),
    st.sampled_from(WORKER_OPTIONS),
)
@pytest.mark.programs
def test_uneven_shards_match_torch(lengths, batching, options):
    batch_size, drop_last = batching
    assert_epochs_match_torch(
        Shards(lengths), batch_size=batch_size, drop_last=drop_last, **options
    )


class Counting(data.IterableDataset):
    def __init__(self, stop=None):
        self.stop = stop

    def __iter__(self):
        return itertools.islice(itertools.count(), self.stop)


@pytest.mark.parametrize("options", WORKER_OPTIONS)
def test_an_endless_stream_starts_over_after_a_break(options):
    def scenario(loader_class):
        loader = loader_class(Counting(), 2, **options)
        return [list(itertools.islice(loader, 5)) for _ in range(2)]

    assert_matches_torch(scenario)


class Faulty(data.IterableDataset):
    """Its own iterator: it goes on after an error, and starts over after its end."""

    def __iter__(self):
        self.position = 0
        return self

    def __next__(self):
        self.position += 1
        if self.position == 4:
            raise KeyError("bad record")
        if self.position == 8:
            self.position = 0
            raise StopIteration
        return self.position


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_goes_on_after_an_error_and_ends_once(workers):
    iterator = iter(seqloader.DataLoader(Faulty(), 2, num_workers=workers))
    assert next(iterator).tolist() == [1, 2]
    with pytest.raises(KeyError, match="stream position 3"):
        next(iterator)
    assert flatten(iterator) == [5, 6, 7]


def test_an_error_in_iter_reaches_the_caller(make_loader):
    class Unreachable(data.IterableDataset):
        def __iter__(self):
            raise ConnectionError("no server")

    with pytest.raises(ConnectionError, match="no server"):
        list(make_loader(Unreachable()))


def test_lengths():
    class Sized(Counting):
        def __len__(self):
            return self.stop

    loader = seqloader.DataLoader(Sized(3), 1, num_workers=2)
    assert len(loader) == 3
    with pytest.warns(UserWarning, match="reported to be 3"):
        assert flatten(loader) == [0, 0, 1, 1, 2, 2]
    for unsized in (seqloader.DataLoader(Counting()), iter(seqloader.DataLoader(Sized(3)))):
        with pytest.raises(TypeError):
            len(unsized)


def test_its_pipeline_iterates_but_cannot_be_indexed():
    pipeline = seqloader.DataLoader(Counting(3), 2).pipeline
    assert flatten(pipeline) == [0, 1, 2]
    with pytest.raises(TypeError, match="IterableDataset"):
        pipeline[0]


@pytest.mark.parametrize("options", WORKER_OPTIONS)
@pytest.mark.parametrize("shuffle", [None, True, False])
def test_iter_datapipes(options, shuffle):
    def scenario(loader_class):
        pipe = IterableWrapper(range(20)).shuffle().sharding_filter().map(random_draws)
        loader = loader_class(pipe, 3, shuffle, **options)
        return [list(loader) for _ in range(3)]

    for epoch in assert_matches_torch(scenario):
        assert sorted(flatten(batch[0] for batch in epoch)) == list(range(20))


@pytest.mark.parametrize("options", WORKER_OPTIONS)
def test_map_datapipes(options):
    pipe = SequenceWrapper(range(20)).map(random_draws)
    assert_epochs_match_torch(pipe, batch_size=3, shuffle=True, **options)
