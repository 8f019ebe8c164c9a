"""`samples_at` and `skip_steps`, against what real loaders deliver on each rank."""

import copy
import json
import random
from itertools import count, islice, zip_longest

import fsspec
import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler

import seqloader
from seqloader import (
    BatchLimit,
    DataLoader,
    DevicePrefetch,
    Pipeline,
    ShardSampler,
    SortishSampler,
    TokenBatchSampler,
    skip_steps,
)

N = 59
LENGTHS = [1 + n * 7 % 11 for n in range(N)]
SCHEDULE = {0: [3, 1], 30: [1, 3]}


def by(sampler, data=range(N), size=3, **options):
    return DataLoader(data, size, sampler=sampler, seed=1, collate_fn=list, **options)


def scheduled(ranks, rank):
    mix = seqloader.mix([range(100)] * 2, SCHEDULE, length=N, continuous=True)
    return by(ShardSampler(mix, ranks, rank), mix)


LOADERS = {
    "pad": lambda *ranks: by(ShardSampler(range(N), *ranks)),
    "exact": lambda *ranks: by(ShardSampler(range(N), *ranks, tail="exact")),
    "drop": lambda *ranks: by(ShardSampler(range(N), *ranks, tail="drop"), drop_last=True),
    "torch": lambda *ranks: by(DistributedSampler(range(N), *ranks)),
    "sortish": lambda n, rank: by(SortishSampler(LENGTHS, 3, num_replicas=n, rank=rank)),
    "tokens": lambda n, rank: DataLoader(
        range(N),
        batch_sampler=TokenBatchSampler(LENGTHS, 22, num_replicas=n, rank=rank),
        collate_fn=list,
    ),
    "schedule": scheduled,
}


def on_ranks(make, ranks, state=None):
    loaders = [make(ranks, rank) for rank in range(ranks)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def run(loaders, steps=None):
    """For each step, each rank's batch."""
    return [list(step) for step in islice(zip_longest(*loaders, fillvalue=[]), steps)]


def told(loader, step, ranks, **options):
    found = loader.samples_at(step, **options)
    return [[each.document for each in found if each.rank == rank] for rank in range(ranks)]


def flat(steps):
    return [index for step in steps for batch in step for index in batch]


def check_told(loader, steps, **options):
    assert [told(loader, n, len(step), **options) for n, step in enumerate(steps)] == steps
    with pytest.raises(IndexError, match="ends before step"):
        loader.samples_at(len(steps), **options)


@pytest.mark.parametrize("kind", LOADERS)
def test_one_process_tells_every_step_of_every_rank(kind):
    loaders, alone = on_ranks(LOADERS[kind], 4), LOADERS[kind](1, 0)
    before = alone.state_dict()
    for epoch in range(2):
        check_told(alone, steps := run(loaders), epoch=epoch, num_replicas=4)
        check_told(loaders[1], steps, epoch=epoch)
    assert [s.document for s in alone.samples_at(2, epoch=1, rank=3, num_replicas=4)] == steps[2][3]
    assert alone.state_dict() == before


@pytest.mark.parametrize("epoch", [0, 1])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_skip_leaves_each_rank_its_other_batches(kind, epoch):
    loaders = on_ranks(LOADERS[kind], 2)
    expected = [run(loaders) for _ in range(3)]
    del expected[epoch][3:5], expected[0][0]
    run(loaders := on_ranks(LOADERS[kind], 2), 1)
    state = skip_steps(loaders[0].state_dict(), range(3, 5), epoch=epoch)
    loaders = on_ranks(LOADERS[kind], 2, state)
    assert loaders[0]._count_batches_left() == len(expected[0])
    assert [run(loaders) for _ in range(3)] == expected


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", LOADERS)
def test_skips_and_steps_hold_through_resumes_on_other_ranks(kind, seed):
    make, draw, epoch = LOADERS[kind], random.Random(seed), seed % 2
    loaders = on_ranks(make, 2)
    state, spiked = loaders[0].state_dict(), [run(loaders), run(loaders)][epoch]
    first = draw.randrange(len(spiked) - 2)
    state = skip_steps(state, range(first, first + 2), epoch=epoch)
    epochs = [[], []]
    while state["epoch"] < 2:
        loaders, steps = on_ranks(make, draw.randint(1, 4), state), epochs[state["epoch"]]
        foretold, wanted = copy.deepcopy(loaders[-1]), draw.randint(1, 3)
        for step in (more := run(loaders, wanted)):
            assert told(foretold, len(steps), len(step)) == step
            steps.append(step)
        assert more or loaders[0].epoch > state["epoch"]
        state = loaders[0].state_dict()
    for number, steps in enumerate(epochs):
        check_told(make(1, 0), steps, epoch=number, state=state)
        check_told(loaders[0], steps, epoch=number)
    seen, skipped = flat(epochs[epoch]), flat(spiked[first : first + 2])
    if kind == "exact":
        assert sorted(seen + skipped) == list(range(N))
    elif kind != "schedule":  # whose two sources have the same numbers
        assert set(seen).isdisjoint(skipped)
        assert kind == "drop" or set(seen + skipped) == set(range(N))


def test_a_second_skip_counts_the_steps_of_the_run_with_the_first():
    loader = DataLoader(range(8), None)
    loader.load_state_dict(skip_steps(loader.state_dict(), range(2, 4)))
    assert next(iter(loader)) == 0
    loader.load_state_dict(skip_steps(loader.state_dict(), range(1, 3)))
    assert list(loader) == [5, 6, 7]
    assert list(loader) == list(range(8))


@pytest.mark.parametrize(
    "sampler", [lambda: RandomSampler(range(N)), lambda: WeightedRandomSampler(LENGTHS, N)]
)
@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("has_generator", [False, True])
def test_a_drawn_order_is_told_and_skipped_in_its_epoch(sampler, seed, has_generator):
    def make():
        its = sampler()
        its.generator = torch.Generator().manual_seed(3) if has_generator else None
        return DataLoader(range(N), 4, sampler=its, seed=seed, collate_fn=list)

    batches = iter(loader := make())
    first, state = next(batches), loader.state_dict()
    generators = [torch.default_generator, *filter(None, [getattr(loader.sampler, "generator", 0)])]
    before = [each.get_state() for each in generators]
    asked = told(loader, 5, 1), told(make(), 5, 1, state=state)
    assert all(map(torch.equal, before, (each.get_state() for each in generators)))
    steps = [first, *batches]
    assert asked == ([steps[5]], [steps[5]])
    (resumed := make()).load_state_dict(skip_steps(state, range(5, 6)))
    assert list(resumed) == steps[1:5] + steps[6:]
    if seed is None or has_generator:
        with pytest.raises(ValueError, match="seed="):
            loader.samples_at(0)
    else:
        assert told(loader, 0, 1) == [next(iter(loader))]


def documents(base):
    return [np.arange(length) + base + 100 * n for n, length in enumerate(LENGTHS)]


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("is_batched_by_stage", [False, True])
def test_spans_of_documents_make_up_each_row(continuous, is_batched_by_stage):
    corpus = {"web": documents(10_000), "code": documents(20_000), "books": documents(30_000)}
    web, _ = Pipeline(corpus["web"]).filter(lambda d: len(d) > 1, progress=False).split([0.8, 0.2])
    code = Pipeline(corpus["code"]).windows(13, 9, separator=0)
    packed = web.pack_sequences(8, overflow="split").map(lambda row: row["input_ids"])
    sources = {
        "web": packed,
        "code": code.windows(8, separator=0),
        "books": Pipeline(corpus["books"]).shuffle().windows(8),
    }
    mix = seqloader.mix(sources, dict.fromkeys(sources, 1), length=40, continuous=continuous)
    loader = DataLoader(mix, 4, shuffle=True, seed=0)
    if is_batched_by_stage:
        loader = DataLoader(mix.batch(4), None, seed=0)
    for epoch in range(2):
        for step, batch in enumerate(loader):
            rows = [[] for _ in batch]
            for each in loader.samples_at(step):
                rows[each.row] += corpus[each.source][each.document][each.span].tolist()
            assert rows == [row[row > 0].tolist() for row in batch], (epoch, step)


def test_a_step_far_into_an_endless_mix_is_told_and_skipped():
    sources = {"a": range(1000), "b": range(1000, 3000)}
    mix = seqloader.mix(sources, {"a": 1, "b": 2}, length=10**12, continuous=True)
    loader = DataLoader(mix, 2, sampler=ShardSampler(mix, shuffle=False), seed=0)
    found = loader.samples_at(10**9, rank=5, num_replicas=64)
    wanted = [mix[10**9 * 128 + 5 + 64 * row] for row in range(2)]
    assert [sources[each.source][each.document] for each in found] == wanted
    loader.load_state_dict(skip_steps(loader.state_dict(), range(1, 10**9)))
    assert torch.cat(list(islice(loader, 2))).tolist() == [
        mix[n] for n in (0, 1, 2 * 10**9, 2 * 10**9 + 1)
    ]


def test_files_and_lines_are_shown(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text('{"n": 1}\n{"n": 2}\n{"n": 3}\n')
    found = DataLoader(seqloader.open_shards(f"{tmp_path}/*.jsonl"), 2).samples_at(1)
    assert [each.file for each in found] == [
        f"{tmp_path}/a.jsonl, line 3",
        f"{tmp_path}/b.jsonl, line 1",
    ]
    assert repr(found).splitlines()[1].split() == ["rank", "row", "document", "file"]


def test_wrappers_tell_and_skip_their_own_steps():
    def make():
        return DevicePrefetch(BatchLimit(by(ShardSampler(range(N)), num_workers=1), 4), "cpu")

    with make() as loader:
        state = loader.state_dict()
        for _ in range(2):
            for step, batch in enumerate(loader):
                assert told(loader, step, 1) == [batch]
        with pytest.raises(IndexError, match="BatchLimit"):
            loader.samples_at(4)
        expected = [told(loader, step, 1, state=state)[0] for step in (0, 2, 3)]
    with make() as loader:
        loader.load_state_dict(skip_steps({"data": state}, range(1, 2))["data"])
        assert list(loader)[:3] == expected


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return count()


@pytest.mark.parametrize(
    ("loader", "told_why", "skipped_why"),
    [
        (DataLoader(Stream()), "stream", "stream"),
        (DataLoader(range(9), sampler=[3, 1], seed=0), "pulling", "sampler"),
        (DataLoader(range(9), shuffle=True), "seed=", "seed="),
        (BatchLimit(DataLoader(range(9)), 2, "continue"), "mode=", "mode="),
    ],
)
def test_an_order_that_cannot_be_known_is_refused(loader, told_why, skipped_why):
    with pytest.raises(ValueError, match=told_why):
        loader.samples_at(0)
    with pytest.raises(ValueError, match=skipped_why):
        skip_steps(loader.state_dict(), range(1))


def test_steps_that_cannot_be_skipped_are_refused():
    run([loader := DataLoader(range(9), 2)], 2)
    state = loader.state_dict()
    for given, steps, why in [
        (state, range(1, 3), "behind"),
        (state, range(4, 6), "ends before step 5"),
        (state, (3, 4), "must be a range"),
        ({"model": {}}, range(3, 4), "no state"),
        ([state, state], range(3, 4), "several loaders"),
    ]:
        with pytest.raises(ValueError, match=why):
            skip_steps(given, steps)
    with pytest.raises(ValueError, match="skips steps"):
        DataLoader(range(9), 2, sampler=[0]).load_state_dict(skip_steps(state, range(3, 4)))
    with pytest.raises(ValueError, match="state="):
        loader.samples_at(0, num_replicas=2)
    with pytest.raises(ValueError, match="no rank 1"):
        loader.samples_at(0, rank=1)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("skipped", [range(2, 4), range(5, 7)])
def test_skipped_samples_stay_out_of_a_mix_that_is_edited(shuffle, skipped):
    def making(sources, length):
        def make(ranks, rank):
            mix = seqloader.mix(sources, [1] * len(sources), length=length, continuous=True)
            return by(ShardSampler(mix, ranks, rank, shuffle, tail="exact"), mix)

        return make

    sources = {"a": range(40), "b": range(100, 140)}
    old, new = making(sources, 60), making({"c": range(200, 400)} | sources, 300)
    spiked = run(on_ranks(old, 2))
    before = run(loaders := on_ranks(old, 2), 2)
    state = skip_steps(loaders[0].state_dict(), skipped)
    with pytest.warns(UserWarning, match="edited"):
        loaders = on_ranks(new, 3, state)
    after = run(loaders, 1)
    after += run(loaders := on_ranks(new, 4, loaders[0].state_dict()))
    everything = flat(before + spiked[skipped.start : skipped.stop] + after)
    assert len(everything) == 300
    once = [index for index in everything if index < 40]
    assert sorted(once[:40]) == list(range(40))
    starts, steps = {"a": 0, "b": 100, "c": 200}, before + after
    for step in range(2 * shuffle, len(steps)):
        found = loaders[0].samples_at(step, epoch=0)
        assert [starts[each.source] + each.document for each in found] == flat([steps[step]])
    with pytest.raises(ValueError, match="another mix"):
        loaders[0].samples_at(0, state=state)
    if shuffle:
        with pytest.raises(ValueError, match="before an edit"):
            loaders[0].samples_at(0, epoch=0)


def test_a_row_with_its_source_is_told_once():
    mix = seqloader.mix({"a": range(9), "b": range(9)}, [1, 1], continuous=True, with_source=True)
    rows, numbers = next(iter(loader := DataLoader(mix, 4)))
    wanted = [("ab"[number], row) for number, row in zip(numbers, rows.tolist(), strict=True)]
    assert [(each.source, each.document) for each in loader.samples_at(0)] == wanted


@pytest.mark.parametrize("name", ["pack_sequences", "windows"])
def test_documents_of_a_token_cache_lead_back_to_their_lines(name, tmp_path):
    for n in range(2):
        lines = (json.dumps({"n": 10 * n + line}) for line in range(1, 6))
        (tmp_path / f"{n}.jsonl").write_text("\n".join(lines))

    def tokenise(batch):
        return [{"input_ids": [int(each["n"])] * 3} for each in batch]

    shards = seqloader.open_shards(f"{tmp_path}/*.jsonl")
    cached = seqloader.map_to_cache(tokenise, shards, tmp_path / "tokens", progress=False)
    loader = DataLoader(getattr(seqloader, name)(cached, 6), 2, shuffle=True, seed=0)
    batch = next(iter(loader))
    tokens = (batch if name == "windows" else batch["input_ids"]).flatten()[::3].tolist()
    wanted = [f"{tmp_path}/{n // 10}.jsonl, line {n % 10}" for n in tokens]
    assert [each.file for each in loader.samples_at(0)] == wanted


def test_remote_shards_skip_what_the_ranks_of_the_spike_had(tmp_path):
    files = fsspec.filesystem("memory")
    for n in range(12):
        lines = (json.dumps({"n": 5 * n + line}) for line in range(5))
        files.pipe(f"/{tmp_path.name}/{n:02}.jsonl", "\n".join(lines).encode())
    shards = seqloader.open_shards(f"memory://{tmp_path.name}/*.jsonl", cache_dir=tmp_path)
    data = Pipeline(shards).map(lambda row: int(row["n"]))

    def make(ranks, rank):
        return by(ShardSampler(data, ranks, rank, tail="exact"), data)

    loaders = on_ranks(make, 2)
    state, _, spiked = loaders[0].state_dict(), run(loaders), run(loaders)
    check_told(make(1, 0), spiked, epoch=1, num_replicas=2)
    run(loaders := on_ranks(make, 3, skip_steps(state, range(4, 6), epoch=1)))
    check_told(loaders[0], steps := run(loaders), epoch=1)
    assert sorted(flat(steps + spiked[4:6])) == list(range(60))
    files.rm(f"/{tmp_path.name}", recursive=True)


@pytest.mark.parametrize("spikes", [[(3, 5), (8, 9)], [(8, 9), (3, 5)], [(3, 4), (8, 9), (3, 5)]])
def test_each_edit_of_a_state_counts_the_steps_of_the_run_that_saved_it(spikes):
    state = seqloader.DataLoader(range(10), seed=0).state_dict()
    for spike in spikes:
        state = seqloader.skip_steps(state, range(*spike))
    (loader := seqloader.DataLoader(range(10), seed=0)).load_state_dict(state)
    assert [step.document for step in loader.samples_at(3, state={"loader": state})] == [5]
    assert list(map(int, loader)) == [0, 1, 2, 5, 6, 7, 9]
