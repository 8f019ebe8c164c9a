import pickle
import tracemalloc
import zlib
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seqloader
from seqloader import DataLoader, Pipeline, ShardSampler
from tests.support import flatten

SOURCES = range(1000), range(1000, 1070), range(2000, 2003)
SCHEDULE = {0: [6, 3, 1], 333: [0, 1, 1], 1001: [1, 1, 0]}


def blend(weights=(6, 3, 1), length=2000, sources=SOURCES, seed=0):
    return seqloader.mix(sources, weights, length=length, seed=seed, continuous=True)


def items_of(pipeline):
    return np.concatenate([np.empty(0, int), *pipeline.batch(4096)])


def counts_in(items):
    return np.bincount(np.asarray(items) // 1000, minlength=3).tolist()


weights = st.lists(st.sampled_from([0, 1e-3, 0.3, 1, 7]), min_size=3, max_size=3).filter(any)
schedules = st.builds(
    lambda first, later: later | {0: first},
    weights,
    st.dictionaries(st.integers(1, 3000), weights, max_size=3),
)


@settings(max_examples=40)
@given(schedules, st.integers(1, 1500))
def test_the_epochs_go_through_each_source_in_whole_passes(schedule, length):
    epochs = list(blend(schedule, length).epochs(3))
    items = np.concatenate(list(map(items_of, epochs)))
    assert items.tolist() == items_of(blend(schedule, 5000))[: 3 * length].tolist()
    for source in SOURCES:
        its = items[items // 1000 == source[0] // 1000]
        for start in range(0, len(its), len(source)):
            one_pass = its[start : start + len(source)]
            assert len(set(one_pass)) == len(one_pass)
            assert set(one_pass) <= set(source)
    assert epochs[2].source_counts() == counts_in(items[2 * length :])
    assert epochs[1].map(abs).source_counts(77) == counts_in(items[length:][: min(77, length)])
    assert epochs[1][length // 2] == items[length + length // 2]


def test_shares_follow_the_schedule_at_every_point_and_on_every_rank():
    items = items_of(blend({0: [6, 3, 1], 50_001: [0, 1, 3]}, 100_000))
    running = (items[:50_001, None] // 1000 == np.arange(3)).cumsum(axis=0)
    assert np.abs(running - np.arange(1, 50_002)[:, None] * [0.6, 0.3, 0.1]).max() < 40
    assert counts_in(items[50_001:]) == pytest.approx([0, 12_500, 37_500], abs=20)
    for rank in range(16):
        assert counts_in(items[rank:48_000:16]) == pytest.approx([1800, 900, 300], rel=0.2)


def test_passes_and_seeds_differ():
    items = items_of(blend([1, 0, 0]))
    assert (items[:1000] == items[1000:]).mean() < 0.02
    assert (items == items_of(blend([1, 0, 0], seed=1))).mean() < 0.02


def test_a_later_phase_or_source_leaves_the_past_alone():
    schedule = {0: [6, 3, 1, 0], 777: [1, 0, 0, 5]}
    longer = items_of(blend(schedule, sources=[*SOURCES, range(3000, 3050)]))
    assert longer[:777].tolist() == items_of(blend())[:777].tolist()
    assert (longer[777:] >= 3000).mean() > 0.8


def test_a_trillion_items_take_no_memory_and_keep_their_order():
    sources = [range(n * 10**11, (n + 1) * 10**11) for n in range(3)]
    tracemalloc.start()
    try:
        mixed = blend({0: [6, 3, 1], 10**9: [1, 1, 1]}, 10**12, sources).epoch(1)
        items = pickle.loads(pickle.dumps(mixed))[7 * 10**11 :][:100]
        assert zlib.crc32(np.array(list(items), "<i8").data) == 3986897504
        assert sum(mixed.source_counts()) == 10**12
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("num_workers", [0, 2])
def test_sources_that_reshuffle_are_held_still(num_workers):
    documents = [[number] for number in range(600)]
    sources = seqloader.pack_sequences(documents, 2), Pipeline(documents).shuffle()
    for source, tokens in zip(sources, [lambda row: row["input_ids"], np.array], strict=True):
        mixed = seqloader.mix([source], [1], length=len(source) // 3, continuous=True).map(tokens)
        loader = DataLoader(mixed, 50, num_workers=num_workers, persistent_workers=num_workers > 0)
        seen = [token for _ in range(3) for batch in loader for token in batch.flatten().tolist()]
        assert sorted(seen) == list(range(600))


def test_a_repeated_item_gets_new_random_numbers_which_a_greater_length_keeps():
    short, long = (
        list(blend([0, 0, 1], length).random_map(lambda _, random: random.random())[:50])
        for length in (50, 10**10)
    )
    assert short == long
    assert len(set(short)) == 50


def loader_of(mixed, ranks=None, rank=0):
    sampler = ranks and ShardSampler(mixed, ranks, rank, shuffle=False)
    return DataLoader(mixed.map(int), 10, sampler=sampler)


def state_after(steps, loader):
    list(islice(loader, steps))
    return loader.state_dict()


@pytest.mark.parametrize(("before", "after"), [(None, None), (2, 2), (2, 3), (None, 4), (2, None)])
def test_a_run_resumes_with_a_greater_length_and_a_longer_schedule(before, after):
    state = state_after(30 // (before or 1), loader_of(blend(length=400), before))
    extended, rest = blend(SCHEDULE, 1500), []
    for rank in range(after or 1):
        loader = loader_of(extended, after, rank)
        loader.load_state_dict(state)
        rest += flatten(loader)
    assert sorted(rest) == sorted(items_of(extended)[300:])


@pytest.mark.parametrize(
    ("steps", "changed", "message"),
    [
        (None, {"seed": 1, "length": 395}, "continuous mix was"),
        (30, {"length": 200}, "Keep length=395"),
    ],
)
def test_a_state_is_refused_if_its_past_would_change(steps, changed, message):
    state = state_after(steps, loader_of(blend(length=395)))
    with pytest.raises(ValueError, match=message):
        loader_of(blend(**changed)).load_state_dict(state)


def test_a_sampler_that_would_hold_it_at_its_first_epoch_is_refused():
    sampler = seqloader.SortishSampler([1] * 100, 10)
    with pytest.raises(ValueError, match="would never be read"):
        iter(DataLoader(blend(length=100), 10, sampler=sampler))


def test_it_reports_each_source():
    mixed = Pipeline(SOURCES[0]).mix(SOURCES[1], weights=[3, 1], length=1024, continuous=True)
    assert "256 items, 3.66 passes" in DataLoader(mixed).explain()
    assert Pipeline("ab").mix("c", weights=[3, 1], length=8).source_counts() == [6, 2]
    with pytest.raises(TypeError, match="ends in shuffle"):
        mixed.shuffle().source_counts()


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({5: [1, 1, 1]}, "starts at 0"),
        ({"web": [1, 1, 1]}, "starts at 0"),
        ({0: [1, 1, 1], 0.5: [1, 1, 1]}, "key of the schedule"),
        ({0: [1, 1, 1], 5: [1, 1]}, "one weight for each"),
        ({0: [1, 1, 1], 1: 2}, "list of numbers"),
    ],
)
def test_a_bad_schedule_is_refused(weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        blend(weights)
    with pytest.raises(ValueError, match="needs continuous=True"):
        seqloader.mix(SOURCES, weights)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("weights", [[3, 1], {"code": 1, "web": 3}])
def test_a_dict_names_the_sources(weights, continuous):
    options = {"length": 256, "continuous": continuous}
    named = seqloader.mix({"web": SOURCES[0], "code": SOURCES[1]}, weights, **options)
    assert list(named) == list(seqloader.mix(SOURCES[:2], [3, 1], **options))
    assert named.epoch(1).map(abs).source_counts() == {"web": 192, "code": 64}
    assert "mix(web" in repr(named)


def test_a_schedule_may_go_by_names_even_if_they_are_numbers():
    sources = dict(enumerate(SOURCES))
    by_name = {start: dict(enumerate(shares)) for start, shares in SCHEDULE.items()}
    assert list(blend(by_name, sources=sources)) == list(blend(SCHEDULE))
    assert list(blend(by_name[0], sources=sources)) == list(blend())


@pytest.mark.parametrize(
    ("sources", "weights", "message"),
    [
        ({"web": [1], "code": [2]}, {"web": 1, "cod": 1}, r"names are \['web', 'code'\]"),
        ({"web": [1], "code": []}, [1, 1], "'code' is empty"),
        ([[1], [2]], {"web": 1, "code": 1}, "sources as a dict"),
        ([[1], [2]], {0: {0: 3, 1: 1}}, "sources as a dict"),
        ("ab", [1, 1], "not a str"),
        ({"web": [1], "code": [2]}.items(), [1, 1], "not a dict_items"),
    ],
)
def test_names_that_do_not_fit_are_refused(sources, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        blend(weights, sources=sources)
