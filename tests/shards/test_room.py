"""An order that would fetch blocks again and again is refused, or warns before it reads."""

import re
from itertools import chain, islice

import pytest

import seqloader
from benchmarks.file_server import FileServer
from seqloader import DataLoader, Pipeline, ShardSampler
from seqloader.shards import records
from tests.shards.earlier_orders import ids_of, lists
from tests.shards.files import write_many

pytestmark = pytest.mark.usefixtures("small_blocks")
ONE_SHUFFLE = 260_000


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("room")
    write_many(folder, "jsonl", 8, 450)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "BLOCK_BYTES", 4000)
        seqloader.open_shards(folder, cache_dir=folder / ".cache").publish_index()
    with FileServer(folder) as server:
        yield server, sum(path.stat().st_size for path in folder.glob("*.jsonl"))


@pytest.fixture
def opened(served, open_shards):
    url = served[0].url + "/{000..007}.jsonl"
    return lambda limit: Pipeline(open_shards(url, cache_limit=limit))


def needed_by(refused):
    with pytest.raises(ValueError, match="needs a cache_limit") as caught:
        refused()
    return re.search(r"at least ([\d.]+ \w+)", str(caught.value))[1]


@pytest.mark.parametrize("continuous", [False, True])
def test_each_part_of_one_dataset_needs_room_in_a_mix(continuous, opened, served):
    def halves(limit):
        data = opened(limit)
        return seqloader.mix([data[:1800], data[1800:]], [1, 1], continuous=continuous)

    server, stored = served
    blend = halves(needed_by(lambda: halves(ONE_SHUFFLE)))
    server.sent.clear()
    assert len(list(DataLoader(blend, 60, collate_fn=ids_of))) == 60
    assert server.bytes_sent() < 1.3 * stored


def test_small_parts_and_a_cache_that_holds_all_need_no_more(opened, served):
    data = opened(ONE_SHUFFLE)
    assert len(seqloader.mix([data[n : n + 40] for n in range(0, 3600, 400)], [1] * 9)) == 360
    data = opened(int(1.1 * served[1]))
    assert len(seqloader.mix([data[n::9] for n in range(9)], [1] * 9)) == 3600


@pytest.mark.parametrize("parts", [1, 2])
def test_batches_of_a_shuffle_need_more_room_on_fewer_ranks(parts, opened):
    def loader(limit, ranks, rank, state):
        data = opened(limit)
        shares = [data[n::parts].shuffle().batch(10, collate_fn=ids_of) for n in range(parts)]
        batches = seqloader.mix(shares, [1, 1]) if parts > 1 else shares[0]
        made = DataLoader(batches, None, sampler=ShardSampler(batches, ranks, rank))
        made.load_state_dict(state)
        return made

    before = [loader(parts * ONE_SHUFFLE, 4, rank, {}) for rank in range(4)]
    seen = [lists(islice(each, 2)) for each in before]
    state = before[0].state_dict()
    limit = needed_by(lambda: next(iter(loader(parts * ONE_SHUFFLE, 2, 0, state))))
    seen += [lists(loader(limit, 2, rank, state)) for rank in range(2)]
    assert sorted(chain(*chain(*seen))) == list(range(3600))


SCATTERED = {
    "stage": lambda data: data[:1800].shuffle().concat(data[1800:].shuffle()).shuffle(),
    "loader": lambda data: DataLoader(data[:1800].shuffle().concat(data[1800:].shuffle()), 9, True),
    "packing": lambda data: seqloader.pack_sequences(data, 8, lengths=[2] * len(data)),
}


@pytest.mark.parametrize("name", SCATTERED)
def test_an_order_that_cannot_keep_to_the_blocks_warns_as_it_is_made(name, opened, served, recwarn):
    SCATTERED[name](opened(2 * served[1]))
    assert not recwarn
    with pytest.warns(match="cannot keep to the blocks"):
        SCATTERED[name](opened(ONE_SHUFFLE))
