"""A pipeline's order and randomness depend on its seeds and its epoch, and on nothing else."""

from collections import Counter

import numpy as np
import pytest
import seqtools
from torch.utils import data

import seqloader
from seqloader import Pipeline, mix, stages
from tests.support import AFRESH, assert_same, flatten, random_states

ALL = list(range(60))


def noise(item, random):
    return item, random.random()


def test_seeded_orders_do_not_change_between_releases():
    shuffled = Pipeline(range(8)).shuffle(seed=0)
    assert [list(shuffled), list(shuffled.epoch(1))] == [
        [7, 0, 1, 6, 5, 2, 3, 4],
        [3, 2, 1, 0, 6, 4, 7, 5],
    ]
    assert list(stages.split(range(8), [3, 5], seed=0)[0]) == [3, 4, 6]
    assert "".join(mix(["abc", "XY"], [1, 1], seed=0)) == "YbacX"


def test_a_pipeline_is_pure():
    before = random_states()
    pipeline = Pipeline(ALL).shuffle(seed=1).random_map(noise, seed=2)
    first, second = (list(epoch) for epoch in pipeline.epochs(2))
    assert list(pipeline) == list(pipeline.epoch(1).epoch(0)) == first
    assert list(pipeline.epoch(1)) == second
    assert [item for item, _ in first] != [item for item, _ in second]
    assert len({draw for _, draw in first + second}) == 120
    assert_same(random_states(), before)


def test_neighbouring_seeds_and_epochs_are_unrelated():
    orders = {tuple(Pipeline(ALL).shuffle(seed=s).epoch(e)) for s in range(3) for e in range(3)}
    assert len(orders) == 9


def test_a_samples_randomness_follows_it_through_shuffles_and_shards():
    expected = list(Pipeline(ALL).random_map(noise).epoch(2))
    shards = [Pipeline(ALL).shuffle().shard(2, n).random_map(noise).epoch(2) for n in (0, 1)]
    assert sorted([*shards[0], *shards[1]]) == expected
    assert len(set(Pipeline(ALL).gather([0, 0, 0]).random_map(noise))) == 3


@pytest.mark.parametrize("source", [Pipeline(ALL), Pipeline(ALL).shuffle().map(int)])
def test_splits_and_filters_keep_their_items_in_every_epoch(source):
    parts = [*source.split([0.5, 0.3, 0.2], seed=1), source.filter(lambda n: n % 4 == 0)]
    contents = [sorted(part) for part in parts]
    assert [len(part) for part in parts] == [30, 18, 12, 15]
    assert sorted(contents[0] + contents[1] + contents[2]) == ALL
    assert (contents[0] != ALL[:30], contents[3]) == (True, ALL[::4])
    for part, items in zip(parts, contents, strict=True):
        assert list(part.epoch(3)) == [n for n in source.epoch(3) if n in items]
    assert sorted(source.split([0.5, 0.3, 0.2], seed=2)[0]) != contents[0]


def test_filter_reads_once_and_shows_its_progress(capsys):
    reads = []
    kept = Pipeline(ALL).filter(lambda n: reads.append(n) or n < 5)
    assert [list(epoch) for epoch in kept.epochs(2)] == [ALL[:5]] * 2
    assert reads == ALL
    assert "60/60" in capsys.readouterr().err


def test_mix_follows_its_weights_and_repeats_evenly():
    blend = Pipeline(mix(["abc", range(100), []], [1, 3, 0], seed=4, length=40))
    first, second = (Counter(epoch) for epoch in blend.epochs(2))
    assert sorted(first[letter] for letter in "abc") == [3, 3, 4]
    assert [count for item, count in first.items() if isinstance(item, int)] == [1] * 30
    assert first.keys() != second.keys()
    assert {type(item) for item in blend[:20]} == {type(item) for item in blend[20:]} == {int, str}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda s: seqtools.smap(int, s),
        lambda s: seqtools.gather(s, ALL),
        lambda s: seqtools.add_cache(s, 99),
        lambda s: seqtools.unbatch(seqtools.batch(s, 6), 6),
        lambda s: seqtools.concatenate([s[:9], s[9:]]),
        lambda s: data.ConcatDataset([Pipeline(s)]),
        lambda s: seqtools.case(seqtools.smap(lambda n: n % 2, s), s, s),
    ],
)
def test_the_epoch_reaches_through_other_libraries_views(wrap):
    shuffled = stages.shuffle(ALL)
    pipeline = Pipeline(wrap(shuffled))
    assert list(pipeline) == list(shuffled)
    assert list(pipeline.epoch(1)) == list(Pipeline(shuffled).epoch(1)) != list(shuffled)


class Pulled(data.SequentialSampler):
    pass


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True, "sampler": Pulled(ALL)},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": AFRESH},
    ],
)
def test_a_loader_tells_its_pipeline_each_epoch(options):
    pipeline = Pipeline(np.arange(60)).shuffle().random_map(lambda n, random: n + random.random())
    loader = seqloader.DataLoader(pipeline, 7, **options)
    for epoch in pipeline.epochs(3):
        assert flatten(loader) == list(epoch)
        assert "sampler" in options or loader.pipeline[0].tolist() == list(epoch[:7])
    assert loader.dataset is pipeline


def test_torchs_random_split_of_a_shuffle_leaks_nothing():
    train, held_out = data.random_split(Pipeline(ALL).random_map(noise).shuffle(), [40, 20])
    loader = seqloader.DataLoader(train, None)
    first, second = list(loader), list(loader)
    assert first != second
    assert not {item for item, _ in first + second} & {item for item, _ in held_out}


def test_a_selector_is_reshuffled_with_its_values():
    shuffled = Pipeline(ALL).shuffle()
    odd_or_minus = shuffled.map(lambda n: n % 2).pipe(seqtools.switch, shuffled, [-1] * 60)
    assert list(odd_or_minus.epoch(1)) == [n if n % 2 else -1 for n in shuffled.epoch(1)]


def test_a_stage_added_to_an_epoch_joins_that_epoch():
    late = Pipeline(ALL).epoch(2)[5:].shuffle().random_map(noise)
    assert list(late) == list(Pipeline(ALL)[5:].shuffle().random_map(noise).epoch(2))
    shuffled = Pipeline(ALL).shuffle()
    assert list(shuffled.epoch(1).concat(shuffled.epoch(2))[60:]) == list(shuffled.epoch(2))


def test_successive_random_maps_draw_different_numbers():
    (_, first), second = Pipeline([0]).random_map(noise).random_map(noise)[0]
    assert first != second


@pytest.mark.parametrize(
    "join",
    [
        lambda p: p.concat(p),
        lambda p: mix([p, p], [3, 1]),
        lambda p: p.batch(2),
        lambda p: p[[0, 0]],
    ],
)
def test_no_two_items_share_a_stream_on_any_rank(join):
    ranks = [join(Pipeline(ALL).shard(2, rank)).random_map(noise) for rank in (0, 1)]
    draws = [draw for rank in ranks for _, draw in rank]
    assert len(set(draws)) == len(draws)


def test_a_gathered_sample_keeps_its_stream():
    assert Pipeline(ALL)[[3]].random_map(noise)[0] == Pipeline(ALL).random_map(noise)[3]


def test_a_cache_after_a_split_lasts_from_epoch_to_epoch():
    reads = []
    cached = Pipeline(ALL).split([8, 52])[0].map(reads.append).pipe(seqtools.add_cache, 99)
    assert [len(list(epoch)) for epoch in cached.shuffle().epochs(3)] == [8] * 3
    assert len(reads) == 8


@pytest.mark.parametrize(
    "extend",
    [
        lambda p: p.pipe(lambda q: stages.smap(int, stages.shuffle(q))),
        lambda p: p.pipe(lambda q: seqtools.smap(int, stages.shuffle(q))),
        lambda p: p.pipe(lambda q: stages.prefetch(stages.shuffle(q), 1, "thread")),
        lambda p: mix([p, ALL], [1, 1]),
        lambda p: seqloader.prefetch(p, 0).shuffle(),
    ],
)
def test_every_way_of_adding_stages_keeps_the_epoch(extend):
    with extend(Pipeline(ALL).epoch(2)) as late, extend(Pipeline(ALL)) as early:
        assert list(late) == list(early.epoch(2)) != list(early)


def test_a_prefetch_leaves_each_input_at_its_own_epoch():
    pairs = Pipeline(ALL).shuffle().epoch(3).zip(other := Pipeline(ALL).shuffle())
    with pairs.prefetch(1) as ahead:
        assert list(ahead) == list(pairs)
    assert [second for _, second in pairs] == list(other)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("source", [Pipeline(ALL).shuffle(), mix([ALL[:30], ALL[30:]], [1, 1])])
def test_a_sampler_that_goes_by_index_finds_the_same_samples_in_every_epoch(source, options):
    lengths = [n + 1 for n in source]
    for sampling in (
        {"sampler": data.SubsetRandomSampler(range(9))},
        {"batch_sampler": seqloader.TokenBatchSampler(lengths, 60)},
    ):
        with seqloader.DataLoader(source, collate_fn=len_and_max, **sampling, **options) as loader:
            assert sorted(loader) == sorted(loader)


def test_an_unknown_sampler_over_a_shuffle_is_refused_with_a_cure():
    pipeline = Pipeline(ALL).shuffle()
    with pytest.raises(ValueError, match=r"the list that picks them.*Subset"):
        iter(seqloader.DataLoader(pipeline, sampler=[4, 2]))
    moved = pipeline.epoch(1)
    held = seqloader.DataLoader(data.Subset(moved, range(len(moved))), sampler=[4, 2])
    assert flatten(held) == flatten(held) == [moved[4], moved[2]]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("seed", [None, 0])
def test_the_epoch_reaches_under_seqtools_prefetch(seed, workers):
    pipeline = Pipeline(ALL).shuffle()
    view = seqtools.smap(int, seqtools.prefetch(pipeline, 1))
    loader = seqloader.DataLoader(view, 7, seed=seed, num_workers=workers)
    assert [flatten(loader) for _ in range(3)] == list(map(list, pipeline.epochs(3)))


@pytest.mark.posix
def test_a_seed_refuses_the_processes_of_seqtools_prefetch():
    view = seqtools.prefetch(Pipeline(ALL).shuffle(), 1, method="process")
    with pytest.raises(ValueError, match="neither seed= nor the epoch"):
        iter(seqloader.DataLoader(view, seed=0))


def len_and_max(samples):
    return len(samples), max(samples)


def test_a_subclass_cannot_change_how_a_pipeline_is_read():
    with pytest.raises(TypeError, match="Shifted cannot define __getitem__"):
        type("Shifted", (Pipeline,), {"__getitem__": lambda self, index: index + 1})


def test_a_subclass_with_its_own_constructor_is_told_each_epoch():
    class Ready(Pipeline):
        def __init__(self):
            super().__init__(stages.shuffle(ALL))

    loader = seqloader.DataLoader(Ready(), 7)
    assert [flatten(loader) for _ in range(2)] == [list(epoch) for epoch in Ready().epochs(2)]
