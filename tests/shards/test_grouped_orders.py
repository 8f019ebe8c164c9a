"""Orders that group samples, by length or into batches and windows, keep to the blocks."""

import gzip
import json
import pickle
import time
from functools import partial
from itertools import chain, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seqloader
from benchmarks.file_server import FileServer
from benchmarks.lengths import padding_percent
from seqloader import DataLoader, Pipeline, ShardSampler, SortishSampler, TokenBatchSampler
from seqloader.orders import lanes
from seqloader.shards import records
from tests.shards.earlier_orders import ids_of, lists, resumed
from tests.shards.files import write_many
from tests.shards.test_orders import COUNT, PER_BLOCK, count_blocks, most_blocks_open

LENGTHS = np.random.default_rng(0).integers(10, 200, COUNT)
BLOCKS = COUNT // PER_BLOCK


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Compressed files of one block each, which need no server to be fetched."""
    folder = tmp_path_factory.mktemp("grouped")
    for first in range(0, COUNT, PER_BLOCK):
        rows = ({"id": n, "txt": "." * 200} for n in range(first, first + PER_BLOCK))
        text = "".join(json.dumps(row) + "\n" for row in rows)
        (folder / f"{first:04}.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    return seqloader.open_shards(folder, cache_dir=folder / ".cache")


@pytest.fixture
def shards(opened, small_blocks):
    return opened


def tokens(data, ranks=1, rank=0, lengths=LENGTHS, **options):
    sampler = TokenBatchSampler(lengths[: len(data)], 800, num_replicas=ranks, rank=rank)
    return DataLoader(data, batch_sampler=sampler, collate_fn=ids_of, **options)


def sortish(data, ranks=1, rank=0, lengths=LENGTHS, **options):
    sampler = SortishSampler(lengths[: len(data)], 7, num_replicas=ranks, rank=rank)
    return DataLoader(data, 7, sampler=sampler, collate_fn=ids_of, **options)


@pytest.mark.parametrize(("ranks", "padding"), [(1, 3), (3, 7), (8, 12)])
@pytest.mark.parametrize("make", [tokens, sortish])
def test_lengths_are_sorted_within_the_window(make, ranks, padding, shards):
    samplers = [make(shards, ranks, rank).batch_sampler for rank in range(ranks)]
    shares, later = ([list(sampler) for sampler in samplers] for _ in range(2))
    assert {len(share) for share in shares + later} == {len(samplers[0])}
    assert later != shares
    orders = [list(chain(*share)) for share in shares]
    assert sorted(chain(*orders)) == list(range(COUNT))
    assert sum(map(count_blocks, orders)) < 1.15 * BLOCKS
    assert most_blocks_open(orders[0]) <= 4 + 5 * lanes.lanes_for(ranks) // ranks
    assert LENGTHS[shares[0][0]].max() == LENGTHS[later[0][0]].max() == LENGTHS.max()
    assert padding_percent(LENGTHS, list(chain(*shares))) < padding


@settings(max_examples=15)
@given(st.integers(0, 400), st.integers(1, 5), st.integers(0, 9))
def test_any_part_is_read_whole_and_within_the_budget(opened, count, ranks, seed):
    random = np.random.default_rng(seed)
    part, lengths = opened[random.integers(COUNT, size=count)], random.integers(1, 9, count) ** 3
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lanes, "WINDOW_BYTES", 20_000)
        for make in (sortish, tokens):
            shares = [list(make(part, ranks, n, lengths).batch_sampler) for n in range(ranks)]
            assert set(map(len, shares)) == {len(make(part, ranks, 0, lengths))}
            read = list(chain(*chain(*shares)))
            assert set(read) == set(range(count))
            assert len(read) < count + ranks
    assert all(len(batch) * lengths[batch].max() <= 800 for batch in chain(*shares))


def test_files_on_disk_keep_the_full_sort(folder, open_shards, small_blocks):
    count = len(write_many(folder, "jsonl", 4, 400))
    for make in (tokens, sortish):
        assert list(make(open_shards(folder)).batch_sampler) == list(
            make(range(count)).batch_sampler
        )


def mixed(data, ranks=1, rank=0, shuffle=False, **options):
    parts = Pipeline(data[: len(data) // 2]), Pipeline(data[len(data) // 2 :])
    parts = [(part.shuffle() if shuffle else part).batch(10, collate_fn=ids_of) for part in parts]
    blend = seqloader.mix(parts, [1, 1], **options)
    return DataLoader(blend, None, sampler=ShardSampler(blend, ranks, rank))


def as_document(sample):
    return [sample["id"]] * 2


def windowed(data, ranks, rank):
    windows = seqloader.windows(Pipeline(data).map(as_document), 20, lengths=[2] * len(data))
    windows = windows.map(lambda window: window[::2])
    return DataLoader(windows, None, sampler=ShardSampler(windows, ranks, rank))


GROUPINGS = {
    "mix": mixed,
    "mix of shuffles": partial(mixed, shuffle=True),
    "continuous": partial(mixed, continuous=True),
    "continuous of shuffles": partial(mixed, shuffle=True, continuous=True),
    "windows": windowed,
}


@pytest.mark.parametrize("name", GROUPINGS)
def test_whole_batches_keep_to_the_blocks(name, shards):
    loaders = [GROUPINGS[name](shards, 2, rank) for rank in range(2)]
    orders = [list(chain(*lists(loader))) for loader in loaders]
    if "continuous" not in name:  # whose sources do not end their passes together
        assert sorted(chain(*orders)) == list(range(COUNT))
    assert sum(map(count_blocks, orders)) < 1.3 * BLOCKS
    # A block that is needed again much later is fetched again, and need not be held meanwhile.
    assert max(count_blocks(orders[0][n : n + 600]) for n in range(0, 3000, 300)) < 140
    assert lists(islice(loaders[0], 5)) != np.reshape(orders[0][:50], (5, 10)).tolist()


@pytest.mark.parametrize("make", [tokens, sortish, mixed, GROUPINGS["mix of shuffles"]])
def test_an_epoch_resumes_on_any_number_of_ranks(make, shards):
    data, seen, states = shards[:1800], [], [{}]
    for ranks, steps in [(2, 11), (2, 10), (3, 6), (1, None)]:
        loaders = resumed(make, data, ranks, states)
        seen += [batch for loader in loaders for batch in lists(islice(loader, steps))]
        states = [loader.state_dict() for loader in loaders]
    assert sorted(chain(*seen)) == list(range(1800))


@pytest.mark.parametrize("make", [tokens, sortish, mixed, GROUPINGS["continuous of shuffles"]])
def test_a_pickle_keeps_the_order(make, shards):
    loader = make(shards)
    assert lists(islice(pickle.loads(pickle.dumps(loader)), 9)) == lists(islice(loader, 9))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A server of files whose index is published, and their size."""
    folder = tmp_path_factory.mktemp("served")
    write_many(folder, "jsonl", 8, 600)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "BLOCK_BYTES", 8000)
        seqloader.open_shards(folder, cache_dir=folder / ".cache").publish_index()
    with FileServer(folder) as server:
        yield server, sum(path.stat().st_size for path in folder.glob("*.jsonl"))


@pytest.mark.parametrize("make", [partial(tokens, num_workers=2), sortish])
def test_an_epoch_fetches_the_data_about_once(make, served, open_shards, small_blocks):
    server, stored = served
    loader = make(open_shards(server.url + "/{000..007}.jsonl", cache_limit=stored // 4))
    server.sent.clear()
    assert sorted(chain(*lists(loader))) == list(range(4800))
    assert server.bytes_sent() < 1.3 * stored


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("make", [tokens, partial(tokens, num_workers=1), mixed])
def test_blocks_are_fetched_before_they_are_read(make, served, open_shards, small_blocks):
    server, _ = served
    loader = make(open_shards(server.url + "/{000..007}.jsonl"))
    server.sent.clear()
    next(batches := iter(loader))
    wait_for(lambda: len(server.sent) > 100)  # three batches lie in fewer than 50
    del batches
