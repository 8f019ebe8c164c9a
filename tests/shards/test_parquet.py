import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import seqloader
from tests.shards.files import ids, write
from tests.support import TorchLoader, assert_same

pytestmark = pytest.mark.usefixtures("small_blocks")


def listed(value):
    if isinstance(value, dict):
        return {name: listed(part) for name, part in value.items()}
    return (
        list(map(listed, value))
        if isinstance(value, list)
        else getattr(value, "tolist", lambda: value)()
    )


def test_parquet_gives_pyarrows_values_with_arrays(folder, open_shards):
    columns = {
        "n": pa.array([1, 2, 3], pa.uint8()),
        "maybe": [1.5, None, 2],
        "s": pa.array(["a", "b\0", "a"]).dictionary_encode(),
        "when": [datetime.datetime(2020, 1, 2)] * 3,
        "cost": [decimal.Decimal("1.10")] * 3,
        "ids": pa.array([[1, 2], [], [3]], pa.list_(pa.int32())),
        "holes": [[1, None], None, [2]],
        "pair": pa.array([[1, 2]] * 3, pa.list_(pa.float32(), 2)),
        "audio": [{"array": [0.5], "path": "p"}] * 3,
        "audio.x": [[[1], [2, 3]]] * 3,
        "map": pa.array([[("k", 1)]] * 3, pa.map_(pa.string(), pa.int8())),
        "last": [True, False, True],
    }
    pq.write_table(table := pa.table(columns), folder / "a.parquet", 2)
    pq.write_table(table[:0], folder / "b.parquet")
    shards = open_shards(folder)
    assert listed(list(shards)) == table.to_pylist()
    first = shards[0]
    assert (first["ids"].dtype, first["pair"].dtype) == (np.int32, np.float32)
    assert type(first["audio"]["array"]) is type(first["audio.x"][1]) is np.ndarray
    first["ids"][:] = 0
    assert shards[0]["ids"].tolist() == [1, 2]
    assert list(open_shards(folder, columns=["last", "map"])[1].items()) == [
        ("last", False),
        ("map", [("k", 1)]),
    ]


@pytest.mark.parametrize("batch_size", [3, 64])
def test_parquet_is_read_by_column_into_torchs_batches(batch_size, folder, open_shards):
    for file, kind in enumerate([pa.float32(), pa.float32(), pa.float64()]):
        numbers = np.arange(50) + 50 * file
        columns = {"id": numbers.astype("u2"), "x": pa.array(numbers / 7, kind), "b": numbers > 9}
        columns |= {"row": list(numbers.repeat(3).reshape(-1, 3).astype("i4"))}
        columns |= {"s": list(map(str, numbers)), "d": [{"k": int(n)} for n in numbers]}
        pq.write_table(pa.table(columns), folder / f"{file}.parquet", 20)
    loader = seqloader.DataLoader(shards := open_shards(folder), batch_size)
    assert_same(list(loader), list(TorchLoader(shards, batch_size)))
    assert "one copy per column" in loader.explain()


def test_only_the_columns_asked_for_are_fetched(folder, server, open_shards):
    images = [np.random.default_rng(n).bytes(20_000) for n in range(100)]
    pq.write_table(pa.table({"id": range(100), "image": images}), folder / "a.parquet", 25)
    assert ids(open_shards(server.url, columns=["id"])) == list(range(100))
    assert server.bytes_sent() < 60_000


@pytest.mark.parametrize("place", ["end", "footer", "page"])
def test_damaged_parquet_is_named(place, folder, open_shards):
    write(path := folder / "a.parquet", range(9))
    data = path.read_bytes()
    spoilt = {"end": data[:-3], "footer": data[:4] + bytes(len(data) - 12) + data[-8:]}
    path.write_bytes(spoilt.get(place, data[:4] + b"\xff" * 30 + data[34:]))
    with pytest.raises(ValueError, match=r"a\.parquet (is damaged|does not end)"):
        open_shards(path)[0]


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary(), pa.large_binary()])
@pytest.mark.parametrize("values", [["", "é漢", "a\0b", ""], ["", ""]])
def test_parquets_text_and_bytes_are_pyarrows(kind, values, folder, open_shards):
    pq.write_table(table := pa.table({"x": pa.array(values).cast(kind)}), folder / "a.parquet", 3)
    assert list(open_shards(folder)) == table.to_pylist()


def test_a_codec_may_follow_the_suffix(folder, open_shards):
    suffixes = ["parq", "snappy.parquet", "pq.gz"]
    suffixes += [f"parquet.{codec}" for codec in ("gzip", "gz", "snappy", "zstd", "zst", "lz4")]
    for number, suffix in enumerate(suffixes):
        pq.write_table(pa.table({"id": [number]}), folder / f"{number}.{suffix}")
    assert ids(open_shards(folder)) == list(range(len(suffixes)))
