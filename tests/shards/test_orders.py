import gzip
import threading
import zlib
from contextlib import suppress
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import seqloader
from benchmarks.shards import size_of
from seqloader import DataLoader, DistributedSampler, Pipeline, ShardSampler
from seqloader.orders.lanes import Blocks, in_lanes
from tests.shards.files import bytes_in, ids, ids_in, write_many
from tests.support import TorchLoader

PER_BLOCK, COUNT = 18, 7200


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """400 compressed files of one block each, which need no server to be fetched."""
    folder = tmp_path_factory.mktemp("blocks")
    write_many(folder, "jsonl", COUNT // PER_BLOCK, PER_BLOCK)
    for path in list(folder.iterdir()):
        path.with_suffix(".jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    seqloader.open_shards(folder, cache_dir=folder / ".cache").publish_index()
    return folder


@pytest.fixture
def shards(written, small_blocks):
    return seqloader.open_shards(written, cache_dir=written / ".cache")


def most_blocks_open(order):
    """The most blocks that a cache has to hold, to read that order without fetching any twice."""
    changes, blocks = np.zeros(len(order) + 1, int), np.array(order) // PER_BLOCK
    for block in np.unique(blocks):
        places = np.flatnonzero(blocks == block)
        changes[[places[0], places[-1] + 1]] += 1, -1
    return changes.cumsum().max()


def count_blocks(order):
    return len({number // PER_BLOCK for number in order})


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 5 * 10**7))),
    st.integers(8, 20),
    st.booleans(),
)
def test_an_order_has_each_sample_once(blocks, lanes, is_shuffled):
    counts, sizes = np.array(blocks, np.int64).reshape(-1, 2).T
    order = in_lanes(Blocks(counts, sizes, None, is_shuffled), lanes, 0, 0)
    assert sorted(order) == list(range(counts.sum()))


def test_each_seed_keeps_its_order_even_of_a_billion():
    blocks = Blocks(np.full(100_000, 10_000), np.full(100_000, 4_000_000))
    order = np.asarray(in_lanes(blocks, 8, 1, 2)[777_000_000:777_000_100], "<i8")
    assert zlib.crc32(order.data) == 3091059485


def test_files_on_disk_get_torchs_full_shuffle(folder, open_shards, tmp_path):
    write_many(folder, "tar")
    ours, theirs = (
        ids_in(cls(open_shards(folder), 8, True, generator=torch.Generator().manual_seed(0)))
        for cls in (DataLoader, TorchLoader)
    )
    assert ours == theirs
    assert bytes_in(tmp_path / "cache") < 5000
    assert "full shuffle" in DataLoader(open_shards(folder)).explain()


def as_id(sample):
    return {"id": sample["id"]}


VIEWS = {
    "plain": lambda shards: shards,
    "map": lambda shards: Pipeline(shards).map(as_id),
    "slice": lambda shards: shards[1000::2],
    "split": lambda shards: Pipeline(shards).split([0.7, 0.3])[0],
    "random_split": lambda shards: seqloader.random_split(shards, [0.7, 0.3])[0],
    "concat": lambda shards: seqloader.ConcatDataset([shards[:3600], shards[3600:]]),
    "shuffled": lambda shards: Pipeline(shards).shuffle().map(as_id),
}


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("view", VIEWS)
def test_a_shuffle_follows_the_blocks(view, seed, shards):
    dataset = VIEWS[view](shards)
    loader = DataLoader(dataset, 600, shuffle=True, seed=seed)
    first, second = ids_in(loader), ids_in(islice(loader, 1))
    assert len(set(first)) == len(first) == len(dataset)
    assert first[:600] != second
    assert most_blocks_open(first) < 70
    assert count_blocks(first[1000:1050]) > 15


@pytest.mark.parametrize("ranks", [2, 3, 8, 16])
def test_ranks_read_blocks_of_their_own(ranks, shards):
    shares = [list(ShardSampler(shards, ranks, rank)) for rank in range(ranks)]
    assert sorted(number for share in shares for number in share) == list(range(COUNT))
    assert sum(map(count_blocks, shares)) <= COUNT // PER_BLOCK + max(9, ranks)
    theirs = DataLoader(shards, 50, sampler=DistributedSampler(shards, ranks, 1))
    assert ids_in(islice(theirs, 2)) == shares[1][:100]


@pytest.mark.parametrize("ranks", [1, 4, 16])
def test_a_mix_keeps_the_locality(ranks, shards):
    blend = seqloader.mix(
        [shards[:3600], shards[3600:], [{"id": -1, "txt": ""}]], [15, 4, 1], length=4000
    )
    shares = [
        ids_in(DataLoader(blend, 250, sampler=ShardSampler(blend, ranks, rank)))
        for rank in range(ranks)
    ]
    everything = np.concatenate(shares)
    assert np.bincount(everything // 3600 + 1).tolist() == [200, 3000, 800]
    assert len(set(everything)) == 3801
    assert 0.6 < np.mean(np.array(shares[0][:200]) // 3600 == 0) < 0.9
    # A random 3,800 would lie in all 400 blocks, and each rank's in most of them.
    assert sum(map(count_blocks, shares)) < 290 + 12 * ranks
    assert most_blocks_open(shares[0]) < 130


SAMPLING = {
    "ours": lambda data, ranks, rank: {"sampler": ShardSampler(data, ranks, rank)},
    "torch's": lambda data, ranks, rank: {"sampler": DistributedSampler(data, ranks, rank)},
    "seeded": lambda data, ranks, rank: {"shuffle": True, "seed": 0},
    "unseeded": lambda data, ranks, rank: {"shuffle": True},
}


@pytest.mark.parametrize(
    "runs",
    [
        [("ours", 2), ("ours", 2), ("ours", 4)],
        [("ours", 3), ("ours", 1), ("ours", 6)],
        [("torch's", 2), ("torch's", 2), ("unseeded", 1)],
        [("unseeded", 1), ("unseeded", 1), ("torch's", 4)],
        [("seeded", 1), ("seeded", 1)],
    ],
    ids=lambda runs: " ".join(f"{kind} {ranks}" for kind, ranks in runs),
)
def test_an_epoch_resumes_on_any_number_of_ranks(runs, shards):
    seen, state, data = [], {}, shards[:2400]
    for number, (kind, ranks) in enumerate(runs, 1):
        shares, saved = [], state
        for rank in range(ranks):
            loader = DataLoader(data, 10, **SAMPLING[kind](data, ranks, rank))
            loader.load_state_dict(saved)
            shares.append(ids_in(islice(loader, 60 // ranks if number < len(runs) else None)))
            state = loader.state_dict()
        seen += shares
    assert sorted(number for share in seen for number in share) == list(range(2400))
    if ranks == 4:
        assert sum(map(count_blocks, shares)) < count_blocks(np.concatenate(shares)) + 9


def test_a_state_is_refused_if_the_blocks_are_others(folder, server, open_shards):
    write_many(folder, "tar")
    loader = DataLoader(open_shards(server.url), shuffle=True, seed=0)
    next(iter(loader))
    with pytest.raises(ValueError, match="list of shards"):
        DataLoader(open_shards(folder), shuffle=True, seed=0).load_state_dict(loader.state_dict())


def test_a_limit_under_the_working_set_is_refused(written, open_shards, small_blocks):
    shards = open_shards(written, cache_limit=150_000)
    for shuffle in (ShardSampler, Pipeline.shuffle, lambda data: DataLoader(data, shuffle=True)):
        with pytest.raises(ValueError, match=r"at least 2\d\d kB, and it is 150 kB"):
            shuffle(Pipeline(shards))
    enough = open_shards(written, cache_limit=300_000)
    assert "a shuffle needs 2" in DataLoader(enough, shuffle=True).explain()
    with pytest.raises(ValueError, match=r"Mixing .* at least 5\d\d kB"):
        seqloader.mix([enough, open_shards(written, cache_limit=300_000)], [1, 1])


def test_workers_keep_within_the_limit(folder, server, open_shards, small_blocks, tmp_path):
    numbers, peaks, done = write_many(folder, "jsonl", 24, 180), [], threading.Event()
    loader = DataLoader(open_shards(server.url, cache_limit=250_000), 20, True, num_workers=2)

    def watch():
        while not done.wait(0.01):
            with suppress(OSError):
                peaks.append(size_of(tmp_path / "cache"))

    server.sent.clear()
    batches = iter(loader)
    threading.Thread(target=watch).start()
    try:
        assert sorted(ids_in(batches)) == numbers
    finally:
        done.set()
    assert 200_000 < max(peaks) <= 250_000
    assert server.bytes_sent() < 1.2 * bytes_in(folder)


def test_a_resume_fetches_only_what_it_reads(folder, server, open_shards, small_blocks, tmp_path):
    write_many(folder, "jsonl", 60, 15)
    loader = DataLoader(open_shards(server.url), 20, shuffle=True, seed=0)
    list(islice(loader, 42))
    resumed = DataLoader(open_shards(server.url, cache_dir=tmp_path / "b"), 20, True, seed=0)
    resumed.load_state_dict(loader.state_dict())
    list(loader)  # so that it has nothing left to fetch
    server.sent.clear()
    files = {f"/{number // 15:03}.jsonl" for number in ids_in(resumed)}
    assert sorted(path for path, _, _ in server.sent) == sorted(files)


def test_an_order_that_ignores_the_blocks_warns(written, open_shards, small_blocks, monkeypatch):
    monkeypatch.setattr("seqloader.shards.dataset._WASTE_TO_WARN_OF", 10)
    shards = open_shards(written, cache_limit=200_000)
    with pytest.warns(UserWarning, match="jumps from block to block"):
        assert len(ids(shards[::PER_BLOCK][:120])) == 120


def test_a_continuous_mix_keeps_the_locality(shards):
    schedule = {0: [3, 1], 1003: [1, 1]}
    blend = seqloader.mix([shards[:3600], shards[3600:]], schedule, length=2000, continuous=True)
    loaders = [DataLoader(blend, 250, sampler=ShardSampler(blend, 4, n, False)) for n in range(4)]
    shares = [ids_in(loader) + ids_in(loader) for loader in loaders]
    assert len(set(np.concatenate(shares))) == 4000
    assert sum(map(count_blocks, shares)) < 330  # against 1,460 for a full shuffle
    assert most_blocks_open(shares[0]) < 40


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_state_needs_its_files_in_their_order(shuffle, is_remote, folder, server, open_shards):
    numbers = write_many(folder / "first", "tar", first=1000)
    write_many(folder / "copy", "tar", first=1000)

    def loader_over(place, files):
        paths = [f"{server.url if is_remote else folder}/{place}/{n:03}.tar" for n in files]
        return seqloader.DataLoader(open_shards(paths), 10, shuffle=shuffle, seed=0)

    first = next(iter(before := loader_over("first", range(4))))
    with pytest.raises(ValueError, match=r"list of shards was '4 from 000.tar to 003.tar"):
        loader_over("first", [0, 2, 1, 3]).load_state_dict(before.state_dict())
    (after := loader_over("copy", range(4))).load_state_dict(before.state_dict())
    assert sorted(ids_in([first, *after])) == numbers
