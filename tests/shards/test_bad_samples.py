"""A bad sample is named by its place in its file, and `max_errors` can pass over a bad file."""

import gzip
import pickle
from collections import Counter

import pytest

import seqloader
from tests.shards.files import FORMATS, ids, ids_in, tar_bytes, write_many

pytestmark = pytest.mark.usefixtures("small_blocks")
PLACES = {"tar": "__key__ '125'", "jsonl": "line 26", "parquet": "row 25"}


def fail_at_125(sample):
    if int(sample["id"]) == 125:
        raise OSError("not an image")
    return {"id": int(sample["id"])}


def told(error):
    return "\n".join([str(error), *getattr(error, "__notes__", [])])


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("is_remote", "workers"), [(False, 0), (True, 0), (True, 1)])
def test_a_bad_sample_is_named_after_a_filter(
    form, is_remote, workers, folder, server, open_shards, caplog
):
    write_many(folder, form)
    shards = seqloader.Pipeline(open_shards(server.url if is_remote else folder))
    kept = shards.filter(lambda sample: int(sample["id"]) % 2, progress=False).map(fail_at_125)
    place = f"002.{form}, {PLACES[form]}"
    loader = seqloader.DataLoader(kept, 10, shuffle=True, num_workers=workers, max_errors=1)
    list(loader)
    assert place in caplog.text
    assert place in told(loader.errors[0].error)
    for read in (lambda: list(seqloader.DataLoader(kept, 10)), lambda: kept[62]):
        with pytest.raises(OSError, match="not an image") as caught:
            read()
        assert told(caught.value).count(place) == 1


def test_a_sample_that_does_not_collate_is_named(folder, open_shards):
    members = [("a.cls", b"1"), ("a.txt", b"a"), ("b.cls", b"2"), ("c.cls", b"3"), ("c.txt", b"c")]
    (folder / "a.tar").write_bytes(tar_bytes(members))
    with pytest.raises(KeyError, match=r"index 1 \(from .*a\.tar, __key__ 'b'\)"):
        list(seqloader.DataLoader(open_shards(folder), 3))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("form", "is_remote"), [("tar", False), ("jsonl", True), ("parquet", True)]
)
def test_a_shard_that_is_lost_counts_as_one_error(
    form, shuffle, is_remote, folder, server, open_shards, caplog
):
    numbers = write_many(folder, form, each=100)
    shards = open_shards(server.url if is_remote else folder)
    (folder / f"001.{form}").unlink()
    epochs = []
    for workers in (0, 2):
        loader = seqloader.DataLoader(shards, 8, shuffle, num_workers=workers, seed=0, max_errors=1)
        epochs.append(read := ids_in(loader))
        assert (len(read), set(read)) == (400, set(numbers[:100] + numbers[200:]))
        assert max(Counter(read).values()) <= 9
        assert [type(each.error) for each in loader.errors] == [FileNotFoundError]
    assert epochs[0] == epochs[1]
    assert caplog.text.count("stand in for all that cannot be read from") == 2


def test_a_second_lost_shard_is_a_second_error(folder, open_shards):
    write_many(folder, "tar")
    shards = open_shards(folder)
    for name in ("001.tar", "002.tar"):
        (folder / name).unlink()
    assert len(ids_in(seqloader.DataLoader(shards, 8, max_errors=2))) == 200
    with pytest.raises(FileNotFoundError, match=r"002\.tar\) more than max_errors=1"):
        list(seqloader.DataLoader(shards, 8, max_errors=1))


def test_a_damaged_block_is_not_fetched_again_for_each_sample(folder, server, open_shards):
    write_many(folder, "jsonl", each=100)
    shards = open_shards(server.url)
    server.fault = lambda request: "corrupt" if "001" in request.path else None
    asked = []
    fault, server.fault = server.fault, lambda request: asked.append(request.path) or fault(request)
    loader = seqloader.DataLoader(shards, 4, max_errors=1)
    assert len(ids_in(loader)) == 400
    assert len(loader.errors) == 1
    assert asked.count("/001.jsonl") < 100


@pytest.mark.parametrize("form", ["tar", "parquet"])
def test_files_that_cannot_be_indexed_can_be_left_out(form, folder, open_shards, caplog):
    numbers = write_many(folder, form)
    for path in (folder / f"001.{form}", folder / f"002.{form}"):
        path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(ValueError, match="pass max_errors= to open_shards"):
        open_shards(folder)
    with pytest.raises(ValueError, match="one bad file more than max_errors=1"):
        open_shards(folder, max_errors=1)
    shards = open_shards(folder, max_errors=2)
    assert sorted(shards.errors) == [str(folder / f"00{n}.{form}") for n in (1, 2)]
    assert f"002.{form} is left out" in caplog.text
    assert ids(shards) == ids(pickle.loads(pickle.dumps(shards))) == numbers[:50] + numbers[150:]
    with pytest.raises(ValueError, match=f"001.{form}"):
        open_shards(folder / f"001.{form}", max_errors=1)


@pytest.mark.parametrize("how", ["batches", "samples", "tokens"])
def test_a_rank_that_has_only_a_lost_shard_borrows_from_the_others(how, folder, open_shards):
    write_many(folder, "jsonl.gz", files=10, each=100)
    for path in folder.iterdir():
        path.write_bytes(gzip.compress(path.read_bytes()))
    shards = open_shards(folder)
    (folder / "007.jsonl.gz").unlink()
    training = shards[:800]  # the last two files are held out

    def read(rank, workers=0):
        options = {"sampler": seqloader.ShardSampler(training, 8, rank), "batch_size": 20}
        if how == "samples":
            options["batch_size"] = None
        elif how == "tokens":
            sampler = seqloader.TokenBatchSampler([1] * 800, 20, num_replicas=8, rank=rank)
            options = {"batch_sampler": sampler}
        data = training if how == "tokens" else shards
        loader = seqloader.DataLoader(data, **options, num_workers=workers, max_errors=1)
        return ids(loader) if how == "samples" else ids_in(loader), len(loader.errors)

    shares = [read(rank) for rank in range(8)]
    [unlucky] = [rank for rank, (_, errors) in enumerate(shares) if errors]
    assert [len(share) for share, _ in shares] == [100] * 8
    assert {number for share, _ in shares for number in share} == set(range(700))
    assert read(unlucky, workers=2) == shares[unlucky]
