import bz2
import gzip
import importlib
import io
import itertools
import json
import lzma
import pickle
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import seqloader
from benchmarks.file_server import FileServer
from seqloader.shards import compression, decoding, json_lines, records, tar
from seqloader.vision import Decode
from tests.shards.files import FORMATS, ids, tar_bytes, write, write_many

pytestmark = pytest.mark.usefixtures("small_blocks")
COMPRESSORS = {
    "gz": gzip.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "bz2": bz2.compress,
    "xz": lzma.compress,
}


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("is_remote", [False, True])
def test_it_is_a_sequence(form, is_remote, folder, server, open_shards):
    numbers = write_many(folder, form)
    shards = open_shards(server.url if is_remote else folder)
    assert (len(shards), ids(shards)) == (200, numbers)
    assert ids([shards[-1], shards[np.int32(77)]]) == [199, 77]
    assert ids(shards[195::2]) == ids(seqloader.take(shards, [195, -3, 199]))
    assert shards.file_of(50).endswith(f"001.{form}")
    assert list(open_shards(shards.files, columns=["id"])[3])[-1:] == ["id"]
    with pytest.raises(IndexError, match="index 200 is out of range for 200"):
        shards[200]
    with pytest.raises(ValueError, match=f"000.{form}.*'nope'"):
        open_shards(shards.files, columns=["id", "nope"])[0]


@pytest.mark.parametrize("form", ["tar", "jsonl"])
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_are_read_whole_or_refused(form, suffix, folder, open_shards):
    write(plain := folder / f"a.{form}", range(60))
    data, path = plain.read_bytes(), folder / f"b.{form}.{suffix}"
    path.write_bytes(both := COMPRESSORS[suffix](data[:999]) + COMPRESSORS[suffix](data[999:]))
    assert list(open_shards([path, plain])) == list(open_shards(plain)) * 2
    later = COMPRESSORS[suffix](data[999:])
    for spoilt in (both[:-9], data, both + b"?" + later[1:], both + later[:3]):
        path.write_bytes(spoilt)
        with pytest.raises(ValueError, match=f"{path.name} is cut short, damaged or not compr"):
            open_shards(path)


def test_xz_may_have_padding_between_its_streams(folder, open_shards):
    stream = lzma.compress(b'{"id": 1}\n')
    (folder / "a.jsonl.xz").write_bytes(stream + bytes(4) + stream + bytes(200_000) + stream)
    assert ids(open_shards(folder)) == [1, 1, 1]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_file_of_no_bytes_is_refused(suffix, folder, open_shards):
    (folder / f"a.jsonl.{suffix}").touch()
    with pytest.raises(ValueError, match="is empty"):
        open_shards(folder)


def write_members(path, *parts):
    names = map(".".join, itertools.product(*parts))
    path.write_bytes(tar_bytes([(name, b"1") for name in names]))


NUMBERS, WORDS = [f"{n:03}" for n in range(50)], [f"x{n}" for n in range(50)]


@pytest.mark.parametrize(
    "parts",
    [
        (["cam_12"], NUMBERS, ["cls", "jpg"]),
        (["cam_12", "cam_13"], NUMBERS[:2], ["cls", "jpg"]),
        (["cam"], WORDS, ["cls", "jpg"]),
        (["cam"], NUMBERS, ["jpg"]),
        (["cat", "dog"], NUMBERS, ["jpg"]),
        (["cam0", "cam1"], WORDS, ["cls", "jpg"]),
        (["ann.lee", "ann.ray", "bob.doe"], ["cls", "jpg"]),
    ],
)
def test_samples_with_dots_in_their_names_are_not_merged(parts, folder, open_shards):
    write_members(folder / "a.tar", *parts)
    for _ in ("scanned", "from the cached index"):
        with pytest.raises(ValueError, match=r"a\.tar.*would be one sample.*columns="):
            open_shards(folder)


@pytest.mark.parametrize(
    ("keys", "fields"),
    [
        ("a", ["left.jpg", "right.jpg"]),
        ("a", ["left.jpg", "left.json", "right.jpg", "right.json"]),
        ("ab", ["cam0.jpg", "cam0.json", "cam1.jpg", "cam1.json"]),
        ("ab", [f"{n}.jpg" for n in NUMBERS[:8]]),
        ("ab", [*(f"{n}.jpg" for n in NUMBERS), "json"]),
        ("a", ["0.jpg", "0.txt", "1.jpg", "1.txt", "json.gz"]),
    ],
)
def test_fields_may_have_dots(keys, fields, folder, open_shards):
    write_members(folder / "a.tar", keys, fields)
    assert [list(sample) for sample in open_shards(folder)] == [["__key__", *fields]] * len(keys)


@pytest.mark.parametrize(("columns", "sizes"), [(["*"], [40, 60]), (["*.jpg"], [20, 30])])
def test_a_pattern_takes_videos_of_any_length(columns, sizes, folder, open_shards):
    frames = [f"{key}.{n}" for key, length in (("a", 20), ("b", 30)) for n in range(length)]
    write_members(folder / "a.tar", frames, ["jpg", "npy"])
    assert [len(sample) - 1 for sample in open_shards(folder, columns=columns)] == sizes


@pytest.mark.parametrize(
    ("names", "message"),
    [(["0.jpg", "0.npy", "1.jpg", "1.npy"], "one sample"), (["0.jpg", ""], "'a' has no suffix")],
)
def test_columns_settle_what_a_tar_leaves_in_doubt(names, message, folder, open_shards):
    (folder / "a.tar").write_bytes(tar_bytes([(f"a.{name}".strip("."), b"1") for name in names]))
    with pytest.raises(ValueError, match=message):
        open_shards(folder)
    assert list(open_shards(folder, columns=["0.jpg"])) == [{"__key__": "a", "0.jpg": b"1"}]


def special(name, kind):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, "a.txt" if kind != tarfile.DIRTYPE else ""
    return info


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_a_tar_follows_webdatasets_convention(form, folder, open_shards):
    deep = "v1.0/" + "é" * 45 + "/" + "n" * 90
    members = [special("d.x", tarfile.DIRTYPE), ("d.x/._a.JPG", b"mac"), ("d.x/a.JPG", b"1")]
    members += [("d.x/._a.seg.png", b"mac"), ("d.x/a.seg.png", b""), ("README", b"r")]
    members += [(".DS_Store", b"s"), (f"{deep}.bin", bytes(5000)), ("../../up.txt", b"u")]
    (folder / "a.tar").write_bytes(tar_bytes(members, form) + tar_bytes([("z.txt", b"z")]))
    assert list(open_shards(folder)) == [
        {"__key__": "d.x/a", "jpg": b"1", "seg.png": b""},
        {"__key__": deep, "bin": bytes(5000)},
        {"__key__": "../../up", "txt": b"u"},
        {"__key__": "z", "txt": b"z"},
    ]
    assert not list(folder.parent.parent.glob("up*"))


WHOLE = tar_bytes([("a.txt", b"a" * 600), ("b.txt", b"b")])
HUGE = tarfile.TarInfo("huge.bin")
HUGE.size = 1 << 40
BAD_TARS = {
    "in data": (WHOLE[:900], "cut short"),
    "between members": (WHOLE[:1536], "cut short"),
    "in a header": (WHOLE[:1600], "cut short"),
    "empty": (b"", "cut short"),
    "a changed name": (WHOLE[:1536] + b"c" + WHOLE[1537:], "no tar header at byte 1,536"),
    "a web page": (b"<html>" * 200, "no tar header at byte 0"),
    "twice": (tar_bytes([("a.txt", b""), ("a.TXT", b"")]), "two members"),
    "apart": (tar_bytes([("a.x", b""), ("b.x", b""), ("a.y", b"")]), "--sort=name"),
    "a link": (tar_bytes([("a.txt", b""), special("b.txt", tarfile.LNKTYPE)]), "dereference"),
    "huge": (HUGE.tobuf(tarfile.GNU_FORMAT), "over 1.0 GB"),
    "huge by pax": (HUGE.tobuf(tarfile.PAX_FORMAT), "over 1.0 GB"),
}


@pytest.mark.parametrize("case", BAD_TARS)
def test_a_bad_tar_is_refused_by_name(case, folder, open_shards):
    write(folder / "a.tar", range(3))
    (folder / "bad.tar").write_bytes(BAD_TARS[case][0])
    with pytest.raises(ValueError, match=BAD_TARS[case][1]) as caught:
        open_shards(folder)
    assert "bad.tar" in str(caught.value)


VALUES = st.dictionaries(st.text(max_size=3), st.integers() | st.text(max_size=30), max_size=2)
GAPS = st.sampled_from(["\n", "\r\n", "\n\n", " \n \t\r\n  ", "\n" + " " * 40])


@settings(max_examples=40)
@given(
    st.lists(st.tuples(VALUES, GAPS)), st.sampled_from(["", "\ufeff", "\ufeff\n"]), st.booleans()
)
def test_json_lines_are_what_json_gives(tmp_path_factory, lines, start, is_ended):
    text = "".join(json.dumps(value, ensure_ascii=False) + gap for value, gap in lines)
    folder = tmp_path_factory.mktemp("lines")
    (folder / "a.ndjson").write_bytes((start + (text if is_ended else text.rstrip())).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_lines, "CHUNK_BYTES", 17)
        patch.setattr(records, "BLOCK_BYTES", 50)
        shards = seqloader.open_shards(folder, cache_dir=folder / ".cache")
        assert list(shards) == [value for value, _ in lines]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json.gz"])
@pytest.mark.parametrize("bad", [b'{"id": 7', b'{"id": "\xe9"}', b"[" * 100_000])
def test_a_bad_line_is_named_and_can_be_replaced(name, bad, folder, open_shards):
    lines = [b'{"id": %d, "pad": "%s"}' % (number, b"." * 200) for number in range(99)]
    data = b"\n\n".join([*lines[:70], bad, *lines[71:]])
    (folder / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    shards = open_shards(folder)
    with pytest.raises(ValueError, match=f"{name}, line 141 is not JSON"):
        shards[70]
    loader = seqloader.DataLoader(shards, 10, max_errors=1)
    assert (len(list(loader)), [each.index for each in loader.errors]) == (10, [70])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ('{"a": 1}\n'.encode("utf-16"), "UTF-16"),
        (json.dumps([{"a": 1}], indent=1).encode(), "many lines"),
        (gzip.compress(b"{}"), "is compressed"),
        (b"{}\r{}\r", "CR alone"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_json_lines_says_what_it_is(data, cause, folder, open_shards):
    (folder / "a.jsonl").write_bytes(data)
    with pytest.raises(ValueError, match=f"a.jsonl .*{cause}"):
        open_shards(folder)


def test_a_sample_past_the_limit_is_refused(folder, open_shards, monkeypatch):
    for module in (json_lines, tar, decoding):
        monkeypatch.setattr(module, "MAX_SAMPLE_BYTES", 2_000_000)
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(b"1\n\n2\n" + b"3" * 4_000_000))
    with pytest.raises(ValueError, match=r"a.jsonl.gz, line 4 is over"):
        open_shards(folder / "a.jsonl.gz")
    (folder / "a.tar").write_bytes(tar_bytes([(f"a.{n}", bytes(800_000)) for n in range(3)]))
    with pytest.raises(ValueError, match=r"'a.2' in .*a.tar is over"):
        open_shards(folder / "a.tar")
    with pytest.raises(ValueError, match="decompressed, it is over"):
        seqloader.decode_sample({"txt.gz": gzip.compress(bytes(3_000_000))})


def test_decoding_never_unpickles():
    def saved(save):
        save(buffer := io.BytesIO())
        return buffer.getvalue()

    jpeg, pickled = saved(lambda to: Image.new("L", (8, 6)).save(to, "jpeg")), pickle.dumps([1])
    sample = {"__key__": "k", "jpg": jpeg, "cls": b"3\n", "txt.gz": gzip.compress("é".encode())}
    sample |= {
        "npy": saved(lambda to: np.save(to, [1])),
        "npz": saved(lambda to: np.savez(to, a=2)),
    }
    decoded = seqloader.decode_sample(sample | dict.fromkeys(["pkl", "pyd", "pth"], pickled))
    assert (decoded.pop("jpg").mode, decoded.pop("npy"), decoded.pop("npz")) == ("RGB", 1, {"a": 2})
    assert list(decoded.values()) == ["k", 3, "é", pickled, pickled, pickled]
    assert Decode()(seqloader.decode_sample(sample, keep=["jpg"])["jpg"]).size == (8, 6)
    with pytest.raises(ValueError, match="decoding 'npy' of 'k'"):
        seqloader.decode_sample(sample | {"npy": saved(lambda to: np.save(to, [{}]))})


@pytest.mark.parametrize(
    ("start", "stop"),
    [(20 * 2048, 30 * 2048), (20 * 2048 - 512, None), (0, None)],
    ids=["in the middle", "from inside a member", "all of it"],
)
def test_a_tar_with_a_hole_of_zeros_is_refused(start, stop, folder, open_shards):
    write(path := folder / "a.tar", range(40))
    data = bytearray(path.read_bytes())
    data[start:stop] = bytes(len(data[start:stop]))
    path.write_bytes(data)
    with pytest.raises(
        ValueError, match=rf"a\.tar has [\d,]+ zeros from byte {start and '40,960'}"
    ):
        open_shards(path)


def test_zeros_that_no_record_explains_are_refused(folder, open_shards):
    write(path := folder / "a.tar", range(40))
    path.write_bytes(path.read_bytes().ljust(20 << 20, b"\0"))
    with pytest.raises(ValueError, match="zeros from byte 81,920"):
        open_shards(path)


@pytest.mark.parametrize("factor", [1, 3, 20, 126, 128, 1000, 4097, 32768])
@pytest.mark.parametrize("samples", [3, 40])
def test_a_tar_may_have_any_blocking_factor(factor, samples, folder, open_shards):
    write(path := folder / "a.tar", range(samples))
    data = path.read_bytes()[: samples * 2048 + 1024]
    path.write_bytes(data + bytes(-len(data) % (factor * 512)))
    assert ids(open_shards(path)) == list(range(samples))


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_tar_may_be_padded_too(suffix, folder, open_shards):
    data = COMPRESSORS[suffix](tar_bytes([("1.id", b"1")]))  # as bsdtar writes it to a pipe
    (folder / f"a.tar.{suffix}").write_bytes(data.ljust(10240, b"\0"))
    assert ids(open_shards(folder)) == [1]


def test_zstd_may_have_a_long_window(folder, open_shards):
    zstd = importlib.import_module(compression.DECOMPRESSORS[".zst"])
    with zstd.open(
        folder / "a.zst", "wb", options={zstd.CompressionParameter.window_log: 31}
    ) as to:
        to.write(b'{"id": 1}\n' * 9)
    assert ids(open_shards(folder)) == [1] * 9


@pytest.mark.parametrize("suffix", ["gz", "zst", "bz2"])
@pytest.mark.parametrize("line", [b"\n", b" \r\n", b"1\n"])
def test_a_file_that_would_far_outgrow_the_cache_is_refused_from_its_start(
    suffix, line, folder, open_shards, monkeypatch
):
    monkeypatch.setattr(compression, "_FORETOLD_FROM_BYTES", 1_000_000)
    piece = COMPRESSORS[suffix](line * (300_000 // len(line)))
    (folder / f"a.jsonl.{suffix}").write_bytes(piece * 30_000 + b"never reached")
    with pytest.raises(ValueError, match=r"would expand to .* cache_limit is 10 MB"):
        open_shards(folder, cache_limit="10MB")


@pytest.mark.parametrize("form", ["tar", "jsonl"])
def test_a_scan_keeps_where_the_samples_start(form, folder, tmp_path, open_shards):
    numbers = write_many(folder, form)
    shards = open_shards(folder)
    kept = set((tmp_path / "cache").glob("*.block"))
    assert ids(shards) == numbers
    assert kept == set((tmp_path / "cache").glob("*.block"))
    assert len(kept) > 8


def test_a_json_array_among_json_lines_is_refused(folder, open_shards):
    (path := folder / "a.json").write_text(json.dumps([{"id": 0}, {"id": 1}]))
    write(folder / "0.jsonl", [0])
    with pytest.raises(ValueError, match=r"a\.json holds one JSON array"):
        open_shards([folder / "0.jsonl", path])


NAMES = st.sampled_from(["", "./", "a.b/", "é" * 30 + "/", "d/" * 60]), st.sampled_from("xyz")
SUFFIXES = st.sampled_from([["jpg"], ["jpg", "CLS"], ["cls", "jpg"], ["seg.png", "json"]])
CONTENTS = st.sampled_from([b"", b"1", b"2" * 512, b"3" * 700, tar_bytes([("in.txt", b"")])[:512]])


@settings(max_examples=60)
@given(
    st.lists(st.tuples(*NAMES, SUFFIXES, CONTENTS), min_size=1, max_size=3),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT]),
)
def test_a_fetched_tar_gives_what_tarfile_does(tmp_path_factory, kinds, form):
    members, expected = [], []
    for number, (folder, stem, suffixes, data) in enumerate(kinds * 4):
        key = f"{folder}{stem}{number**2}"
        members += [(f"{key}.{suffix}", data) for suffix in suffixes]
        expected.append({"__key__": key} | dict.fromkeys(map(str.lower, suffixes), data))
    folder = tmp_path_factory.mktemp("tar")
    (folder / "a.tar").write_bytes(tar_bytes(members, form))
    with FileServer(folder) as server:
        shards = seqloader.open_shards(f"{server.url}/a.tar", cache_dir=folder / ".cache")
        assert shards.__getitems__(range(len(shards))) == expected
