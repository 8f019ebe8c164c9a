import datetime
import decimal
import gzip
import lzma
import os
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import seqloader
from seqloader.reading.arrow import ArrowArray, numbers_of
from seqloader.shards import arrow_entries, row_groups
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
    rows, expected = listed(list(shards)), table.to_pylist()
    assert np.isnan(rows[1].pop("maybe"))
    assert (expected[1].pop("maybe"), expected[1]["holes"]) == (None, None)
    expected[1]["holes"] = []
    assert rows == [row | {"cost": 1.1} for row in expected]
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


@pytest.fixture
def small_pieces(monkeypatch):
    for module in (arrow_entries, row_groups):
        monkeypatch.setattr(module, "PIECE_BYTES", 20_000)
    monkeypatch.setattr(row_groups, "_HELD_BYTES", 20_000)
    monkeypatch.setattr(row_groups, "_BUFFER_BYTES", (1000, 10_000))
    monkeypatch.setattr(row_groups, "_DICTIONARY_BYTES", 1000)


def varied_table(length):
    random, numbers = np.random.default_rng(0), range(length)
    words = [f"word {number % 7}" for number in numbers]
    return pa.table({
        "id": numbers,
        "blob": [random.bytes(number % 300) for number in numbers],
        "word": words,
        "maybe": pa.array([word if "3" in word else None for word in words], pa.large_string()),
        "kind": pa.array(words).dictionary_encode(),
        "ids": [list(range(number % 5)) for number in numbers],
        "image": [{"bytes": random.bytes(99), "path": word, "size": [1, 2]} for word in words],
        "tags": [words[number : number + number % 3] for number in numbers],
        "map": pa.array([[(word, word)] for word in words], pa.map_(pa.string(), pa.string())),
    })  # fmt: skip


@pytest.mark.parametrize("group", [7, 150, 1500])
@pytest.mark.parametrize("options", [{}, {"use_dictionary": False}, {"data_page_version": "2.0"}])
def test_pieces_give_the_same_rows(group, options, folder, open_shards, small_pieces):
    table = varied_table(1500 if group > 7 else 100)
    pq.write_table(table, folder / "a.parquet", group, **options)
    shards = open_shards(folder)
    assert listed(list(shards)) == table.to_pylist()
    assert shards.lengths("ids").tolist() == [number % 5 for number in range(len(table))]
    some = open_shards(folder, columns=["word", "id", "blob"])
    order = np.random.default_rng(0).permutation(len(table)).tolist()
    loader = seqloader.DataLoader(some, 90, sampler=order)
    assert_same(list(loader), list(TorchLoader(some, 90, sampler=order)))
    assert "one copy per column" in loader.explain()


def write_large(path, **options):
    random = np.random.default_rng(0)
    images = [{"bytes": random.bytes(1000), "path": "a.jpg"} for _ in range(1000)]
    options |= {"data_page_size": 5000, "write_batch_size": 5, "dictionary_pagesize_limit": 5000}
    pq.write_table(table := pa.table({"id": range(1000), "image": images}), path, **options)
    return table.to_pylist()


def test_a_large_row_group_is_fetched_once_and_in_parts(folder, server, open_shards, small_pieces):
    rows = write_large(path := folder / "a.parquet")
    assert list(open_shards(server.url)) == rows
    assert max(count for _, _, count in server.sent) <= 20_000
    assert server.bytes_sent() < 1.1 * path.stat().st_size


def test_a_refusal_within_a_row_group_is_not_damage(folder, server, open_shards, small_pieces):
    write_large(folder / "a.parquet")
    shards = open_shards(server.url)
    server.fault = lambda request: 403 if server.bytes_sent() > 500_000 else None
    with pytest.raises(PermissionError, match=r"a\.parquet"):
        shards[0]


@pytest.mark.parametrize("rows", [2000, 200_000])
@pytest.mark.parametrize("is_nested", [False, True])
def test_text_that_repeats_is_cached_once(rows, is_nested, folder, open_shards, monkeypatch):
    monkeypatch.setattr(row_groups, "PIECE_BYTES", 200_000)
    column = pa.DictionaryArray.from_arrays(np.arange(rows, dtype="i4") % 2, ["x" * 100_000, "y"])
    column = pa.StructArray.from_arrays([column], ["text"]) if is_nested else column
    pq.write_table(pa.table({"prompt": column}), folder / "a.parquet", store_schema=False)
    shards = open_shards(folder, cache_limit="3MB")
    assert [shards[row]["prompt"] for row in (0, -1)] == [column[0].as_py(), column[1].as_py()]


@pytest.mark.parametrize("limit", [3_000_000, 30_000_000])
def test_a_block_that_outgrows_the_cache_is_refused(
    limit, folder, open_shards, small_pieces, monkeypatch, tmp_path, caplog
):
    monkeypatch.setattr(arrow_entries, "_EXCESS_BYTES", 5_000_000)
    pq.write_table(
        pa.table({"x": ["x" * 10_000] * 4000}),
        folder / "a.parquet",
        use_dictionary=False,
        column_encoding="DELTA_BYTE_ARRAY",
        data_page_size=1 << 30,
    )
    with pytest.raises(OSError, match=r"a\.parquet takes about 4\d\.\d MB.*cache_limit"):
        open_shards(folder, cache_limit=limit)[0]
    assert not list((tmp_path / "cache").glob("*.part"))
    assert open_shards(folder, cache_limit="90MB")[-1] == {"x": "x" * 10_000}
    assert "cache_limit of 90 MB may hold too few" in caplog.text


def test_page_checksums_are_verified(folder, open_shards):
    table = pa.table({"x": [b"one", b"two"]})
    options = {"compression": None, "write_statistics": False, "write_page_checksum": True}
    pq.write_table(table, path := folder / "a.parquet", **options)
    path.write_bytes(path.read_bytes().replace(b"two", b"ten"))
    assert pq.read_table(path)["x"][1].as_py() == b"ten"
    with pytest.raises(ValueError, match=r"a\.parquet is damaged.*checksum"):
        open_shards(path)[0]


@pytest.mark.parametrize("part", ["the scan", "the footer", "a page"])
def test_bytes_spoilt_on_their_way_are_fetched_again(
    part, folder, server, open_shards, small_pieces
):
    rows, spoilt = write_large(path := folder / "a.parquet", write_page_checksum=True), []
    shards = None if part == "the scan" else open_shards(server.url)

    def once(request):
        start = int(re.match(r"bytes=(\d+)", request.headers["Range"] or "bytes=0")[1])
        first = 500_000 if part == "a page" else path.stat().st_size - 20_000
        if start > first and not spoilt:
            spoilt.append(start)
            return "corrupt"
        return None

    server.fault = once
    assert list((shards or open_shards(server.url))[::-1]) == rows[::-1]
    assert spoilt


@pytest.mark.parametrize(("name", "compress"), [("gzip", gzip.compress), ("xz", lzma.compress)])
def test_a_file_that_is_compressed_whole_says_so(name, compress, folder, open_shards):
    write(plain := folder / "a.parquet", range(99))
    (path := folder / f"a.parquet.{name}").write_bytes(compress(plain.read_bytes()))
    with pytest.raises(ValueError, match=f"compressed as a whole with {name}"):
        open_shards(path)


@pytest.mark.parametrize("plaintext_footer", [False, True])
def test_an_encrypted_file_says_so(plaintext_footer, folder, open_shards):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, master):
            return key.hex()

    settings = encryption.EncryptionConfiguration(
        "footer", column_keys={"key": ["id"]}, plaintext_footer=plaintext_footer
    )
    properties = encryption.CryptoFactory(lambda _: Keys()).file_encryption_properties(
        encryption.KmsConnectionConfig(), settings
    )
    pq.write_table(pa.table({"id": [1]}), folder / "a.parquet", encryption_properties=properties)
    with pytest.raises(ValueError, match=r"a\.parquet is encrypted"):
        open_shards(folder)


def test_a_codec_that_pyarrow_lacks_is_not_damage(folder, open_shards):
    pq.write_table(pa.table({"id": [1]}), path := folder / "a.parquet", compression="snappy")
    # In the footer, the column's name is followed by its codec's number: here LZO for Snappy.
    path.write_bytes(path.read_bytes().replace(b"id\x15\x02\x16", b"id\x15\x06\x16"))
    with pytest.raises(ValueError, match=r"pyarrow .* cannot read .*a\.parquet \(.*(LZO|lzo)"):
        open_shards(path)[0]


LIMITED = """
import resource, sys, seqloader, pyarrow.parquet
shards = seqloader.open_shards(sys.argv[1], cache_dir=sys.argv[2], columns=["many"])
single = seqloader.open_shards(sys.argv[1], cache_dir=sys.argv[2], columns=["single"])
with open("/proc/self/statm") as file:
    held = int(file.read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (held + 200_000_000,) * 2)
print(len(shards[-1]["many"]["bytes"]))
try:
    single[0]
except MemoryError as error:
    print(error)
"""


@pytest.mark.programs
@pytest.mark.skipif(sys.platform != "linux", reason="it limits memory as Linux does")
def test_a_row_group_may_be_larger_than_memory_but_a_row_may_not(folder, tmp_path):
    many = pa.chunked_array([pa.array([{"bytes": bytes(100_000)}] * 100)] * 30)
    single = pa.array([bytes(250_000_000)] + [None] * 2999)
    options = {"use_dictionary": False, "write_batch_size": 10, "write_statistics": False}
    pq.write_table(pa.table({"many": many, "single": single}), folder / "a.parquet", **options)
    output = subprocess.check_output(
        [sys.executable, "-c", LIMITED, folder, tmp_path / "cache"],
        env=os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system"},  # others reserve a gigabyte
        text=True,
    )
    assert re.match(r"100000\nThere is too little memory to decode .*a\.parquet", output)


@pytest.mark.parametrize("kind", ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8"])
@pytest.mark.parametrize("start", [0, 3, 8, 13, 40])
def test_numbers_are_read_from_any_part_of_an_array(kind, start):
    values = np.random.default_rng(0).integers(0, 2 if kind == "?" else 99, 80).astype(kind)
    lists = pa.ListArray.from_arrays(range(0, 81, 2), values)[start:]
    assert_same(numbers_of(pa.array(values)[start:71]), values[start:71])
    read = ArrowArray(lists).reader()
    assert_same([read(row) for row in range(len(lists))], list(values.reshape(-1, 2)[start:]))
