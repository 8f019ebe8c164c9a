"""An epoch that 3346460 began, with no regard for the blocks, ends in the order that it had."""

import pickle
from itertools import chain, islice

import pytest

from seqloader.loader.position import batches_left
from tests.shards import earlier_orders as earlier
from tests.shards.earlier_orders import COUNT, OURS, lists, recorded, resumed


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return earlier.write_shards(tmp_path_factory.mktemp("earlier"))


@pytest.fixture
def shards(written, small_blocks):
    return written


@pytest.mark.parametrize("make", OURS, ids=lambda make: make.__name__)
def test_the_epoch_ends_as_it_began_though_it_stops_again(make, shards):
    ranks, runs = OURS[make], recorded(make)
    loaders = resumed(make, shards, ranks, [run["state"] for run in runs])
    if ranks > 1:
        assert list(map(batches_left, loaders)) == [len(run["rest"]) for run in runs]
    firsts = [lists(islice(loader, 3)) for loader in loaders]
    loaders = resumed(make, shards, ranks, [loader.state_dict() for loader in loaders])
    for first, loader, run in zip(firsts, loaders, runs, strict=True):
        assert first + lists(loader) == run["rest"]


@pytest.mark.parametrize("make", [earlier.tokens, earlier.sortish, earlier.mix])
def test_the_next_epoch_is_in_todays_order(make, shards):
    [loader, _] = resumed(make, shards, 2, [run["state"] for run in recorded(make)])
    length = len(loader)
    list(loader)
    (fresh := make(shards, 2, 0)).set_epoch(1)
    assert lists(loader) == (batches := lists(fresh))
    assert len(batches) == length


@pytest.mark.parametrize("make", [earlier.tokens, earlier.sortish, earlier.mix])
def test_the_epoch_ends_on_other_ranks(make, shards):
    runs = recorded(make)
    seen = [batch for run in runs for batch in run["read"]]
    loaders = resumed(make, shards, 3, [runs[0]["state"]])
    seen += [batch for loader in loaders for batch in lists(islice(loader, 2))]
    for loader in resumed(make, shards, 2, [loaders[0].state_dict()]):
        seen += lists(loader)
    assert sorted(chain(*seen)) == list(range(COUNT))


def test_a_continuous_mix_keeps_its_blend_for_good(shards):
    [run] = recorded(earlier.continuous)
    [between] = resumed(earlier.continuous, shards, 1, [run["state between"]])
    assert lists(between) == run["next"]
    [loader] = resumed(earlier.continuous, shards, 1, [run["state"]])
    list(loader)
    [later] = resumed(earlier.continuous, shards, 1, [loader.state_dict()])
    assert lists(pickle.loads(pickle.dumps(later))) == lists(later) == lists(loader) == run["next"]
