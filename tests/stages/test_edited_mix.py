"""A continuous mix that is edited between a checkpoint and its resumption."""

import json
import pickle
import random
import warnings
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

import seqloader
from seqloader import DataLoader, ShardSampler

SOURCES = {"web": range(300), "code": range(1000, 1070), "maths": range(2000, 2041)}
SOURCES["law"] = range(3000, 3007)
STEP = 12
LOADERS = {
    "in order": lambda data, *at: {"sampler": ShardSampler(data, *at, shuffle=False)},
    "shuffled": lambda data, *at: {"sampler": ShardSampler(data, *at), "seed": 1},
    "torch's": lambda data, *at: {"sampler": DistributedSampler(data, *at), "seed": 1},
    "unseeded": lambda *_: {"shuffle": True},
    "generator": lambda *_: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
}


def blend(weights, length=240, sources=SOURCES, **options):
    names = weights.get(0, weights)
    given = {name: sources[name] for name in names}
    return seqloader.mix(given, weights, length=length, continuous=True, **options)


def run(data, steps, state=None, kind="in order", ranks=1, **options):
    """The steps of all ranks, and rank 0's state after them."""
    by_rank = []
    for rank in reversed(range(ranks)):
        loader = DataLoader(data, STEP // ranks, **LOADERS[kind](data, ranks, rank), **options)
        loader.load_state_dict(state or {})
        batches = []
        while len(batches) < steps:
            batches += islice(loader, steps - len(batches))
        by_rank.insert(0, batches)
    items = [torch.stack(step, 1).flatten(0, 1).tolist() for step in zip(*by_rank, strict=True)]
    return [item for step in items for item in step], loader.state_dict()


def edit(*args, **options):
    with pytest.warns(UserWarning, match="The mix has been edited"):
        return run(*args, **options)


def series(name, count):
    """The first items that the mix takes of a source, whatever the weights."""
    return list(blend({each: each == name for each in SOURCES}, count))


def of(name, items):
    return [item for item in items if item in SOURCES[name]]


@pytest.mark.parametrize("seed", [0, 1, 7])
@pytest.mark.parametrize("kind", LOADERS)
def test_edit_after_edit_repeats_and_loses_nothing(kind, seed):
    draw, read, state = random.Random(seed), [], None
    torch.manual_seed(seed)
    options = {"run_length": STEP} if seed == 7 and kind != "unseeded" else {}
    for count in (2, 2, 3, 3, 4):
        names = draw.sample(list(SOURCES)[:count], count) if state else list(SOURCES)[:count]
        weights = {name: draw.randint(1, 5) for name in names}
        if seed % 3 == 1:
            weights = {0: weights, len(read) + 60: dict.fromkeys(names, 1)}
        length = 240 if seed % 3 == 1 else 240 + 60 * count
        ranks = 1 if kind in ("unseeded", "generator") else draw.choice([1, 2, 3])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The mix has been edited")
            items, state = run(
                blend(weights, length, **options), draw.randint(1, 45), state, kind, ranks
            )
        read += items
    if not state["position"]["batches"] or state["position"]["taken"] % length == 0:
        items, state = run(blend(weights, length, **options), 1, state, kind)
        read += items
    # A long rest of the epoch takes all that a shuffle had left for later.
    read += edit(blend(dict.fromkeys(SOURCES, 1), 6000, **options), 150, state, kind)[0]
    for name in SOURCES:
        its = of(name, read)
        assert Counter(its) == Counter(series(name, len(its)))
        assert kind != "in order" or its == series(name, len(its))


@pytest.mark.parametrize("kind", ["in order", "shuffled"])
def test_an_edited_run_restarts_in_silence_on_other_ranks_and_workers(kind):
    _, first = run(blend({"web": 3, "code": 1}), 7, kind=kind, ranks=2)
    edited = blend({"maths": 2, "code": 1, "web": 1}, 360).map(int)
    whole, _ = edit(edited, 45, first, kind)
    start, second = edit(edited, 5, first, kind, 3)
    second = json.loads(json.dumps(second))
    rest, _ = run(edited, 40, second, kind, 2, num_workers=1)
    assert np.array_equal(*(np.sort(np.reshape(x, (-1, STEP))) for x in (start + rest, whole)))
    assert len(of("maths", whole)) / len(whole) == pytest.approx(0.5, abs=0.05)


def test_new_weights_are_a_phase_from_the_saved_item_on():
    _, state = run(blend({"web": 3, "code": 1}), 25)
    edited = blend({"web": 1, "code": 1, "maths": 2})
    loader = DataLoader(edited, STEP, sampler=ShardSampler(edited, 1, 0, shuffle=False))
    with pytest.warns(UserWarning, match=r"item 300 on, source 'maths' is added.*1.0, 1.0, 2.0"):
        loader.load_state_dict(state)
    schedule = {0: {"web": 3, "code": 1, "maths": 0}, 300: {"web": 1, "code": 1, "maths": 2}}
    expected = list(blend(schedule, 480))
    assert torch.cat(list(pickle.loads(pickle.dumps(loader)))).tolist() == expected[300:]
    loader.set_epoch(0)
    assert torch.cat(list(loader.pipeline)).tolist() == expected[:240]
    assert list(edited) == list(blend({"web": 1, "code": 1, "maths": 2}))


@pytest.mark.parametrize("steps", [20, None])
def test_a_greater_length_goes_on_from_the_end_of_an_epoch(steps):
    loader = DataLoader(blend({"web": 3, "code": 1}, 235), STEP)
    list(islice(loader, steps))
    longer = DataLoader(data := blend({"web": 3, "code": 1}, 600), STEP)
    with warnings.catch_warnings(action="ignore"):
        longer.load_state_dict(loader.state_dict())
    assert torch.cat(list(longer)).tolist()[:365] == list(data[235:])


@pytest.mark.parametrize("kind", ["in order", "shuffled", "torch's"])
def test_the_samples_of_skipped_steps_stay_skipped(kind):
    old = blend({"web": 3, "code": 1})
    whole, _ = run(old, 11, kind=kind, ranks=2)
    read, state = run(old, 5, kind=kind, ranks=2)
    state = seqloader.skip_steps(seqloader.skip_steps(state, range(9, 11)), range(5, 6))
    items, state = run(old, 1, state, kind, 2)
    read += items + whole[60:72] + whole[108:]
    read += edit(blend(dict.fromkeys(SOURCES, 1), 6000), 100, state, kind, 3)[0]
    for name in SOURCES:
        assert Counter(of(name, read)) == Counter(series(name, len(of(name, read))))


def test_a_state_of_the_last_release_can_be_edited():
    _, state = run(blend({"web": 3, "code": 1}), 7)
    edited = blend({"maths": 1, "web": 1, "code": 1})
    earlier = {key: value for key, value in state.items() if key != "mix"} | {"version": 2}
    assert edit(edited, 30, earlier)[0] == edit(edited, 30, state)[0]


def documents(start, stop):
    return [[1000 * n + k for k in range(3 + n * n % 11)] for n in range(start, stop)]


def pair(first, second=range(50), **options):
    return seqloader.mix([first, second], [1, 0], length=240, continuous=True, **options)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (pair(range(9)), pair(range(50), range(9)), "was 9 items, but here it is 50"),
        (pair(range(9)), pair(range(12)), r"source\[:9\] and source\[9:\]"),
        (pair(range(9)), pair(range(9), seed=1), "seed=0"),
        (pair(range(9)), pair(range(9), run_length=12), "run_length=1,"),
        (blend({"web": 1, "code": 1}), blend({"web": 1, "law": 1}), "'code'.*weight 0"),
        (
            pair(seqloader.windows([[1, 2, 3], [4]], 2)),
            pair(seqloader.windows([[4], [1, 2, 3]], 2)),
            "checksum",
        ),
    ],
)
def test_a_mistake_is_refused(old, new, message):
    list(loader := DataLoader(old, STEP))
    with pytest.raises(ValueError, match=message):
        DataLoader(new, STEP).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("kind", ["in order", "shuffled"])
@pytest.mark.parametrize("steps", [1, 4, 7])
def test_windows_that_grow_at_their_end_finish_their_pass(kind, steps):
    def windows_of(count, length):
        rows = seqloader.windows(documents(0, count), 4)
        return len(rows), seqloader.mix([rows], [1], length=length, continuous=True)

    read, state = run(windows_of(90, 120)[1], steps, kind=kind)
    items, state = edit(windows_of(100, 120)[1], 1, state, kind, 2)
    size, grown = windows_of(108, 1200)
    read += items + edit(grown, 60, state, kind)[0]
    every = sorted(row.tolist() for row in seqloader.windows(documents(0, 108), 4))
    assert sorted(read[:size]) == sorted(read[size : 2 * size]) == every


@pytest.mark.parametrize("stage", [seqloader.windows, seqloader.pack_sequences])
def test_rows_that_new_documents_would_change_are_refused_with_a_cure_that_works(stage):
    def mixed(*parts):
        rows = [stage(part, 16).map(first_token) for part in parts]
        return seqloader.mix(rows, list(map(len, rows)), length=240, continuous=True)

    old, new = documents(0, 90), documents(90, 120)
    read, state = run(mixed(old), 2)
    for grown in [old[:40] + new + old[40:]] + [old + new] * (stage is seqloader.pack_sequences):
        with pytest.raises(ValueError, match=r"documents\[:90\] and of documents\[90:\]"):
            run(mixed(grown), 1, state)
    read += edit(mixed(old, new), 9, state)[0]
    for part in (old, new):
        rows = sorted(stage(part, 16).map(first_token))
        assert sorted([each for each in read if each in rows][: len(rows)]) == rows


def first_token(row):
    return int((row["input_ids"] if isinstance(row, dict) else row)[0])


def test_documents_of_one_length_do_not_show_where_they_were_added():
    before, after = ([[n] * 4 for n in range(start, 20)] for start in (5, 0))
    _, state = run(pair(seqloader.windows(before, 4), []), 1)
    with pytest.raises(ValueError, match="no telling which"):
        run(pair(seqloader.windows(after, 4), []), 1, state)


@pytest.mark.parametrize("kind", LOADERS)
def test_each_step_can_have_one_source(kind):
    data = blend({"web": 3, "code": 1}, run_length=STEP)
    ranks = (1, 1) if kind in ("unseeded", "generator") else (2, 3)
    start, state = run(data, 7, kind=kind, ranks=ranks[0])
    read = start + run(data, 249, state, kind, ranks[1])[0]
    steps = np.reshape(read, (-1, STEP)) // 1000
    assert (steps == steps[:, :1]).all()
    assert steps[:, 0].sum() == 64
    assert sorted(of("code", read)) == sorted(series("code", 64 * STEP))
    assert data.source_counts(17) == {name: len(of(name, data[:17])) for name in ("web", "code")}


def test_steps_that_would_span_two_runs_are_refused():
    data = blend({"web": 3, "code": 1}, run_length=STEP)
    with pytest.raises(ValueError, match="two sources"):
        iter(DataLoader(data, 8))
    next(iter(loader := DataLoader(data, 4)))
    with pytest.raises(ValueError, match="gives 4"):
        DataLoader(data, 6).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="such as 252"):
        blend({"web": 1}, 241, run_length=STEP)
    with pytest.raises(ValueError, match="continuous=True"):
        seqloader.mix(["a"], [1], run_length=2)


@pytest.mark.parametrize("continuous", [False, True])
def test_a_batch_of_arrays_says_its_sources_and_is_read_by_column(continuous):
    sources = [seqloader.windows(np.arange(1000 * n, 1000 * n + 400), 4) for n in range(3)]
    plain, paired = (
        seqloader.mix(sources, [1, 2, 3], continuous=continuous, with_source=each)
        for each in (False, True)
    )
    loader = DataLoader(pickle.loads(pickle.dumps(paired)), 16)
    for (rows, numbers), expected in zip(loader, DataLoader(plain, 16), strict=True):
        assert torch.equal(rows, expected)
        assert torch.equal(numbers, rows[:, 0] // 1000)
    assert "read by the batch on" in " ".join(loader.explain().split())


@pytest.mark.parametrize("workers", [0, 1])
def test_packed_rows_keep_the_arguments_of_their_batch(workers):
    sources = [seqloader.pack_sequences(documents(n, n + 20), 16) for n in (0, 100)]
    plain, paired = (seqloader.mix(sources, [1, 1], with_source=each) for each in (False, True))
    batch, numbers = next(iter(DataLoader(paired, 8, num_workers=workers)))
    torch.testing.assert_close(dict(batch), dict(next(iter(DataLoader(plain, 8)))))
    assert torch.equal(numbers, batch["input_ids"][:, 0] // 100_000)
