import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import seqloader

RANDOM = np.random.default_rng(0)
ROWS = [
    {"input_ids": [number] * (length := number % 7), "n": length, "raw": RANDOM.bytes(500).hex()}
    for number in range(300)
]


def write(path):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(ROWS), path, 100)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in ROWS))


def tokens_in(rows):
    return [row["input_ids"].tolist() for row in rows]


@pytest.mark.parametrize("lengths", [None, "n"])
@pytest.mark.parametrize("form", ["parquet", "jsonl"])
def test_shards_are_packed_like_a_list(form, lengths, folder, open_shards, small_blocks):
    write(folder / f"a.{form}")
    rows = seqloader.pack_sequences(open_shards(folder)[10:], 16, lengths=lengths)
    assert tokens_in(rows) == tokens_in(seqloader.pack_sequences(ROWS[10:], 16))


def test_lengths_take_one_column_once(folder, server, open_shards, small_blocks, tmp_path):
    write(folder / "a.parquet")
    shards = open_shards(server.url)
    assert shards[0]["n"] == 0
    server.sent.clear()
    first = list(seqloader.SortSampler(shards, key="input_ids"))
    assert first == list(seqloader.SortSampler([row["n"] for row in ROWS]))
    assert 0 < server.bytes_sent() < (folder / "a.parquet").stat().st_size / 20
    for block in tmp_path.glob("cache/*.block"):
        block.unlink()
    shards = open_shards(server.url)
    assert shards[0]["n"] == 0
    server.sent.clear()
    assert list(seqloader.SortSampler(shards, key="input_ids")) == first
    assert server.sent == []
