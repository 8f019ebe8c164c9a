"""Arrow's files and streams, and the folders that Hugging Face saves them in."""

import pyarrow as pa
import pytest

import seqloader
from seqloader.shards import arrow_files

WORDS = ["cat", "dog", "eel"]
TABLE = pa.table(
    {
        "id": range(600),
        "x": pa.array([n / 2 for n in range(600)], pa.float32()),
        "kind": pa.array(WORDS * 200).dictionary_encode(),
    }
)


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(arrow_files, "BLOCK_BYTES", 2000)


def write(path, batches, new=pa.ipc.new_stream, **options):
    with new(str(path), batches[0].schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for batch in batches:
            writer.write_batch(batch)


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_each_block_is_read_by_itself(new, compression, folder, server, open_shards):
    empty = TABLE.to_batches()[0][:0]
    write(folder / "a.arrow", [empty, *TABLE.to_batches(50), empty], new, compression=compression)
    shards = open_shards(f"{server.url}/a.arrow")
    assert len(shards.ends) > 3
    assert [shards[n] for n in reversed(range(600))] == TABLE.to_pylist()[::-1]
    assert next(iter(seqloader.DataLoader(shards, 8)))["x"].numpy().dtype == "float32"


def test_a_stream_may_change_its_dictionary(folder, open_shards):
    batches = [pa.record_batch({"k": pa.array([w] * 900).dictionary_encode()}) for w in WORDS]
    write(folder / "a.arrows", batches)
    assert [row["k"] for row in open_shards(folder)[::900]] == WORDS


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_a_file_that_is_cut_short_is_refused(new, folder, open_shards):
    write(path := folder / "a.feather", TABLE.to_batches(50), new)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"a\.feather cannot be read as Arrow"):
        open_shards(path)


def test_joined_streams_are_refused(folder, open_shards):
    write(path := folder / "a.arrow", TABLE.to_batches())
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(ValueError, match="goes on after its stream ends"):
        open_shards(path)


def test_a_saved_dataset_has_the_files_that_its_state_lists(folder, open_shards):
    datasets = pytest.importorskip("datasets")
    saved = datasets.Dataset.from_dict({"id": range(30)})
    saved.save_to_disk(folder, num_shards=2)
    saved.save_to_disk(folder, num_shards=3)  # which leaves the two
    datasets.load_from_disk(folder).map(lambda row: {"id": -row["id"]})  # which is cached there
    assert [row["id"] for row in open_shards(folder)] == list(range(30))
    (folder / "data-00001-of-00003.arrow").unlink()
    with pytest.raises(FileNotFoundError, match="data-00001-of-00003"):
        open_shards(folder)


def test_the_splits_of_a_saved_dataset_are_not_joined_unasked(folder, open_shards):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"id": range(30)})
    rows.train_test_split(10).save_to_disk(folder / "two")
    with pytest.raises(ValueError, match=r"splits \['test', 'train'\]"):
        open_shards(folder / "two")
    assert len(open_shards(folder / "two/train")) == 20
    assert len(open_shards([folder / "two/train", folder / "two/test"])) == 30
    datasets.DatasetDict(train=rows).save_to_disk(folder / "one")
    assert len(open_shards(folder / "one")) == 30


@pytest.mark.parametrize("stray", ["notes.csv", "notes.arrow"])
def test_a_stray_table_beside_other_shards_is_refused(stray, folder, open_shards):
    (folder / "a.jsonl").write_text("1\n")
    (folder / stray).write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match=rf"{stray}.*\*\.tar"):
        open_shards(folder)
