"""CSV and TSV: the right rows and types, or a refusal that names the cause and the argument."""

import csv
import gzip
import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import seqloader
from seqloader.shards import csv_files, csv_text

ROWS = [
    {"id": 1, "name": "Zoé", "price": 1.5},
    {"id": 2, "name": "two\nlines", "price": 1234.25},
    {"id": 3, "name": "NA", "price": -3.0},
]
TEXT = 'id,name,price\n1,Zoé,1.5\n2,"two\nlines",1234.25\n3,NA,-3\n'
BODY = TEXT.partition("\n")[2]
SEMICOLONS = TEXT.replace(",", ";")


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(csv_files, "BLOCK_BYTES", 200)


@pytest.fixture
def read(folder, open_shards):
    def opened(content, name="a.csv", **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_shards(folder / name, **options)

    return opened


def column(shards, name):
    return [row[name] for row in shards]


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.rstrip(),
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n").replace("two\r", "two"),
        TEXT.replace("\n", "\r").replace("two\r", "two\n"),
        "\n,,\n" + TEXT.replace("\n3", "\n,,\n\n , \n3") + ",,\n" * 200,
        TEXT.replace("\n", ",,\n").replace("two,,", "two"),
        "sep=;\r\n" + SEMICOLONS,
        TEXT.replace("id,name,", '"id", name, ').replace(",1.5", ", 1.5 "),
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_gives_its_rows(content, read):
    assert list(read(content)) == ROWS


@pytest.mark.parametrize(
    ("content", "message", "cure"),
    [
        (SEMICOLONS.replace("\nl", " l"), "delimiter=';'", None),
        (SEMICOLONS, "delimiter=';'", {"delimiter": ";"}),
        (TEXT.replace(",", "\t"), r"delimiter='\\t'", {"delimiter": "\t"}),
        ("a b\n1 2\n3 4\n", "delimiter=' '", None),
        ('"a";"b"\n1;2\n', "delimiter=", None),
        ("Sales\n" + TEXT, "line 2 has 3 fields .* skip_lines=", {"skip_lines": 1}),
        ("Sales,,\n,,\n" + TEXT, "may be a title.* skip_lines=1", {"skip_lines": 1}),
        ("Names,\nfirst,last\nA,B\n", "no name for column 2.* skip_lines=1", None),
        ("Sales,of,May\n" + TEXT, "may be a title.* skip_lines=1", {"skip_lines": 1}),
        ("Sales\na;b\n1;2\n3;4\n", "delimiter=';', and skip_lines=", None),
        ("Price, EUR;n\n1,5;2\n3,5;4\n", "delimiter=';'", None),
        (BODY, "no header, pass names=", {"names": ["id", "name", "price"]}),
        (
            TEXT.replace("price", "id"),
            "'id' more than once",
            {"names": [*ROWS[0]], "skip_lines": 1},
        ),
        (TEXT.encode("cp1252"), "line 2 .* encoding=", {"encoding": "cp1252"}),
        (TEXT.encode("utf-16"), 'encoding="utf-16"', {"encoding": "utf-16"}),
        (TEXT.encode("utf-16-le"), 'encoding="utf-16-le"', {"encoding": "utf-16-le"}),
        (TEXT.replace("1.5", '"1,5"').replace("4.25", "4"), "line 2 has '1,5' .* decimal=", None),
        (TEXT.replace("1234.25", '"1,234.25"'), "line 3 .* thousands=", {"thousands": ","}),
        (TEXT + '4,"open,1\n5,b,2\n', "line 6 has a quote that is never closed", None),
        (TEXT.replace("Zoé", '"Zoé'), "line 2 .* closes it on line 3", None),
        (TEXT + "4,b\n", "line 6 has 2 fields where 3", None),
        (TEXT + TEXT, "line 6 has the names of the columns", None),
        (gzip.compress(TEXT.encode(), mtime=0), "Add .gz", None),
        ("", "has no header", None),
    ],
)
def test_a_refusal_names_the_argument_that_cures_it(content, message, cure, read):
    with pytest.raises(ValueError, match=message):
        read(content)
    if cure:
        assert list(read(content, **cure)) == ROWS


def test_numbers_and_dates_as_a_german_spreadsheet_writes_them(read):
    text = "day;sum\n01.02.2024;1.234,5\n31.12.2024;-7\n"
    shards = read(text, delimiter=";", decimal=",", thousands=".", date_format="%d.%m.%Y")
    assert column(shards, "sum") == [1234.5, -7]
    assert column(shards, "day") == [np.datetime64("2024-02-01"), np.datetime64("2024-12-31")]
    with pytest.raises(ValueError, match=r"line 2 has '1\.5'"):
        read("a;b\n1.5;x\n", delimiter=";", decimal=",", thousands=".")


def test_files_that_only_look_mistaken_are_read(read):
    assert column(read("text\nhello there\nyes; no\nfine\n"), "text")[1] == "yes; no"
    assert np.isnan(column(read('x\n1.5\n""\n2\n'), "x")).tolist() == [False, True, False]
    assert read("land,1960\nPeru,1.5\n", skip_lines=0)[0] == {"land": "Peru", "1960": 1.5}
    assert read(",a\n0,5\n")[0] == {"Unnamed: 0": 0, "a": 5}
    assert read('a\tb\n"Hi" she said\t5"\n', "a.tsv", quote="")[0]["a"] == '"Hi" she said'
    assert list(read('a,b\n1,"1,5"\n', columns=["a"])) == [{"a": 1}]
    assert len(read("a,b")) == 0


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize(
    ("early", "late", "expected"),
    [
        ("1", "2.5", [1.0, 2.5]),
        ("01", "x", ["01", "x"]),
        ("", "x", ["", "x"]),
        ("1", "True", [True, True]),
        ("1", str(2**53 + 1), [1, 2**53 + 1]),
        ("1", str(2**64 - 1), [np.uint64(1), np.uint64(2**64 - 1)]),
        ("-1", str(2**64 - 1), ["-1", str(2**64 - 1)]),
        (str(2**53 + 1), "0.5", [str(2**53 + 1), "0.5"]),
        ("0xFFFFFFFFFFFFFFFF", "1", ["0xFFFFFFFFFFFFFFFF", "1"]),
        (
            "2024-01-02",
            "2024-01-02 03:04:05.5",
            [np.datetime64("2024-01-02"), np.datetime64("2024-01-02T03:04:05.5")],
        ),
    ],
)
def test_a_column_has_one_type_in_all_blocks(early, late, expected, is_split, folder, open_shards):
    first, last = "n,v\n" + f"1,{early}\n" * 90, f"2,{late}\n"
    for number, text in enumerate([first, "n,v\n" + last] if is_split else [first + last]):
        (folder / f"{number}.csv").write_text(text)
    shards = open_shards(folder)
    found = [shards[0]["v"], shards[90]["v"]]
    assert (found, list(map(type, found))) == (expected, list(map(type, expected)))


def test_dtypes_are_kept_and_checked_by_the_scan(read):
    text = "zip,n,x\n" + "02134,1.0,0.5\n,,\n" * 40
    shards = read(text, dtypes={"zip": str, "n": "int16", "x": "float32"})
    batch = next(iter(seqloader.DataLoader(shards, batch_size=40)))
    assert (batch["zip"][0], batch["n"].dtype, batch["x"].dtype) == (
        "02134",
        torch.int16,
        torch.float32,
    )
    with pytest.raises(ValueError, match=r"a\.csv, line 82 has '70000' in the column 'n'.*dtypes="):
        read(text + "1,70000,1\n", dtypes={"n": "int16"})
    with pytest.raises(ValueError, match="line 82 has '1e60'"):
        read(text + "1,1,1e60\n", dtypes={"x": "float32"})


def test_other_options_scan_the_same_file_again(folder, open_shards):
    (folder / "a.csv").write_text("a,b\nc,d\ne,f\n")
    assert list(open_shards(folder))[-1] == {"a": "e", "b": "f"}
    lower = open_shards(folder, skip_lines=1)
    assert list(lower) == list(pickle.loads(pickle.dumps(lower))) == [{"c": "e", "d": "f"}]
    assert list(open_shards(folder))[-1] == {"a": "e", "b": "f"}


def test_the_same_bytes_under_other_options_do_not_share_a_block(folder, open_shards):
    (folder / "a.csv").write_text("a;b\n1.234;x\n2.500;y\n")
    assert open_shards(folder, delimiter=";")[0]["a"] == 1.234
    assert open_shards(folder, delimiter=";", decimal=",", thousands=".")[0]["a"] == 1234


FIELDS = st.text(st.sampled_from('ab"",\r\n é'), max_size=40).map("x{}".format)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.tuples(FIELDS, FIELDS), max_size=30), st.sampled_from(["\r\n", "\n"]))
def test_blocks_end_where_rows_do(tmp_path_factory, rows, ending):
    text = io.StringIO()
    csv.writer(text, lineterminator=ending, quoting=csv.QUOTE_ALL).writerows([("a", "b"), *rows])
    path = tmp_path_factory.mktemp("cut") / "a.csv"
    path.write_bytes((text.getvalue() + f'5" nail,x{ending}' * 25).encode())
    shards = seqloader.open_shards(path, cache_dir=path.parent / "cache")
    assert [tuple(row.values()) for row in shards] == rows + [('5" nail', "x")] * 25
    assert len(shards.ends) > 1


@pytest.mark.parametrize(
    ("name", "encoding", "is_cut"),
    [("a.csv", "cp1252", True), ("a.csv.gz", "utf-8", False), ("a.csv", "utf-16", False)],
)
def test_a_remote_file_is_shuffled_whole(name, encoding, is_cut, folder, server, open_shards):
    data = "".join(["id,text\r\n", *(f'{n},"é\r\n{n}"\r\n' for n in range(300))]).encode(encoding)
    (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    shards = open_shards(f"{server.url}/{name}", encoding=encoding)
    batches = seqloader.DataLoader(shards, batch_size=64, shuffle=True, seed=0)
    pairs = [pair for b in batches for pair in zip(b["id"].tolist(), b["text"], strict=True)]
    assert sorted(pairs) == [(n, f"é\r\n{n}") for n in range(300)]
    assert (len(shards.ends) > 10) == is_cut


def test_a_copy_that_differs_from_its_published_index_is_refused(read, tmp_path, open_shards):
    [index] = read("a,b\n1,2\n").publish_index()
    (copy := tmp_path / "copy").mkdir()
    (copy / "a.csv").write_text("a,b\n1,3\n")
    (tmp_path / index).rename(copy / "seqloader-index.npz")
    with pytest.raises(OSError, match="does not hold the bytes"):
        open_shards(copy)[0]


def test_an_open_quote_is_refused_at_the_limit_of_a_row(read, monkeypatch):
    monkeypatch.setattr(csv_text, "MAX_ROW_BYTES", 1000)
    with pytest.raises(ValueError, match=r"line 3 starts a row of over .* quote"):
        read('a,b\n1,x\n2,"y\n' + "3,z\n" * 1000)


def test_files_whose_headers_differ_are_refused(folder, open_shards):
    (folder / "a.csv").write_text("x,y\n1,2\n")
    (folder / "b.csv").write_text("x,z\n1,2\n")
    with pytest.raises(ValueError, match=r"b\.csv"):
        open_shards(folder)


def test_the_options_are_checked(read):
    for options in ({"delimiter": "::"}, {"encoding": "hex"}, {"decimal": ",", "thousands": ","}):
        with pytest.raises(ValueError, match=next(iter(options))):
            read(TEXT, **options)
    with pytest.raises(ValueError, match=r"delimiter.* CSV"):
        read('{"a": 1}\n', "a.jsonl", delimiter=";")


def test_a_wrong_delimiter_under_a_title_is_not_one_column(read):
    text = "Title\na,b\n1,2\n3,4\n"
    with pytest.raises(ValueError, match=r"delimiter=','.* names= and skip_lines=1"):
        read(text, delimiter=";")
    assert read(text, delimiter=";", names=["all"], skip_lines=1)[0] == {"all": "a,b"}


def test_a_date_format_is_used_or_refused(read):
    assert read("a,b\nx,20240102\n", date_format="%Y%m%d")[0]["b"] == np.datetime64("2024-01-02")
    with pytest.raises(ValueError, match=r"No column .* date_format="):
        read("a,b\n1,01/02/2024\n", date_format="%Y.%m.%d")
    with pytest.raises(ValueError, match="line 3 has '01/13/2024'"):
        read("a,b\n1,01/02/2024\n2,01/13/2024\n", date_format="%d/%m/%Y")


@pytest.mark.parametrize("dtypes", [None, {"b": "datetime64[ms]"}])
def test_a_time_with_an_offset_comes_in_utc(dtypes, read):
    shards = read("a,b\n1,2024-01-02T03:00:00+02:00\n", dtypes=dtypes)
    assert shards[0]["b"] == np.datetime64("2024-01-02T01:00")


def test_missing_integers_are_refused_before_any_batch(read):
    text = "a,b\n" + "1,2\n" * 90 + "1,NA\n"
    with pytest.raises(ValueError, match="'b' has missing integers"):
        next(iter(seqloader.DataLoader(read(text), 2)))
    assert read(text, fill={"b": -1})[90] == {"a": 1, "b": -1}
