"""A reply that is damaged on its way must not be kept, whatever it was for."""

import os
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import seqloader
from seqloader.shards.urls import key_of
from tests.shards.files import FORMATS, ids, ids_in, write_many
from tests.support import wait_until

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.fixture
def spoil(folder, server):
    """Has the server send other bytes for a file under the same ETag, and gives what ends that."""

    def spoil(name, change, replies=1000):
        path, left = folder / name, [replies]
        good, status = path.read_bytes(), path.stat()
        bad = change(good)
        assert (len(bad), bad == good) == (len(good), False)
        (other := folder.with_name("spoilt")).mkdir()
        (other / name).write_bytes(bad)
        os.utime(other / name, ns=(status.st_atime_ns, status.st_mtime_ns))

        def redirect(request):
            is_read = request.command == "GET" and request.headers["Range"] != "bytes=0-0"
            is_spoilt = request.path == f"/{name}" and is_read and left[0] > 0
            left[0] -= is_spoilt
            request.directory = str(other if is_spoilt else folder)

        server.fault = redirect
        return lambda: left.__setitem__(0, 0)

    return spoil


def forget_requests(server):
    wait_until(lambda: all(each.name != "seqloader-shards" for each in threading.enumerate()))
    server.sent.clear()


def unnoticed_by_a_scan(data):
    return (
        data.replace(b"parquet-cpp", b"parquet-cpq")
        if data[:4] == b"PAR1"
        else (data.replace(b"0x.", b"0y.", 1))
    )


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("by_loader", [False, True])
def test_a_bad_scan_is_dropped(form, by_loader, folder, server, open_shards, spoil):
    def read(shards):
        return ids_in(seqloader.DataLoader(shards, 10)) if by_loader else ids(shards)

    numbers = write_many(folder, form, 2)
    mend = spoil(f"000.{form}", unnoticed_by_a_scan)
    first, second = open_shards(server.url), open_shards(server.url)
    mend()
    with pytest.raises(OSError, match=rf"000\.{form} does not hold.* Call open_shards\(\) again"):
        read(first)
    forget_requests(server)
    healed = open_shards(server.url)
    assert {path for path, _, count in server.sent if count > 1} == {f"/000.{form}"}
    assert (read(healed), healed[0]["txt"][:2] in ("0x", b"0x")) == (numbers, True)
    with pytest.raises(OSError, match="does not hold"):
        read(second)  # which must not drop the right index
    forget_requests(server)
    open_shards(server.url)
    assert [count for _, _, count in server.sent if count > 1] == []


@pytest.mark.parametrize("form", FORMATS)
def test_one_bad_reply_does_not_make_a_file_damaged_or_empty(
    form, folder, server, open_shards, spoil
):
    numbers = write_many(folder, form, 1, 3)
    spoil(f"000.{form}", lambda data: (b"\n" if form == "jsonl" else b"\0") * len(data), 1)
    assert ids(open_shards(server.url)) == numbers


def test_a_damaged_column_name_is_not_kept(folder, server, open_shards, spoil):
    pq.write_table(pa.table({"label": [1]}), folder / "a.parquet", store_schema=False)
    spoil("a.parquet", lambda data: data.replace(b"label", b"lobel"), 1)
    with pytest.raises(ValueError, match="no column 'label'"):
        open_shards(server.url, columns=["label"])
    assert open_shards(server.url, columns=["label"])[0] == {"label": 1}


@pytest.mark.parametrize("change", [unnoticed_by_a_scan, lambda data: bytes(len(data))])
def test_a_bad_footer_is_fetched_again(change, folder, server, open_shards, spoil):
    numbers = write_many(folder, "parquet", 1)
    shards = open_shards(server.url)
    spoil("000.parquet", change, 1)
    assert ids(shards) == numbers


def test_a_bad_footer_in_the_cache_is_replaced(folder, server, open_shards):
    numbers = write_many(folder, "parquet", 1)
    shards = open_shards(server.url)
    shards._cache.update(f"{key_of(*shards._files[0], 'footer')}.block", lambda _: b"wrong")
    assert ids(shards) == numbers


def test_a_bad_copy_of_a_published_index_is_fetched_again(
    folder, server, open_shards, spoil, caplog
):
    write_many(folder, "tar")
    name = Path(*open_shards(folder).publish_index()).name
    spoil(name, lambda data: data[:100] + bytes(9) + data[109:], 1)
    assert len(open_shards(server.url)) == 200
    assert {path for path, _, count in server.sent if count > 1} == {f"/{name}"}
    assert "cannot be used" not in caplog.text
