"""A `.json` file is an array of objects or JSON Lines, as its start says."""

import gzip
import json

import pytest

from seqloader.shards import json_array

ROWS = [{"id": 2**63 + 1, "text": "é", "x": 1}, {"x": 0.5, "id": 1, "text": None}]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.json", json.dumps(ROWS).encode()),
        ("a.json", json.dumps(ROWS, indent=2).replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.json", json.dumps(ROWS).replace("}, ", "},\n").encode()),
        ("a.json.gz", gzip.compress(json.dumps(ROWS).encode(), mtime=0)),
    ],
)
def test_an_array_is_a_table(name, data, folder, server, open_shards):
    (folder / name).write_bytes(data)
    (folder / "0.json").write_text("[]")
    shards = open_shards([f"{server.url}/0.json", f"{server.url}/{name}"])
    assert list(shards) == ROWS
    assert type(shards[0]["x"]) is float


@pytest.mark.parametrize("samples", [ROWS, [ROWS, ROWS], [[1, 2], [3]], [[], ROWS]])
def test_json_lines_in_a_json_file_stay_lines(samples, folder, open_shards):
    (folder / "a.json").write_text("".join(f"{json.dumps(each)}\n" for each in samples))
    assert list(open_shards(folder / "a.json")) == samples


@pytest.mark.parametrize("suffix", [".json", ".json.gz"])
def test_an_array_past_the_limit_is_refused(suffix, folder, open_shards, monkeypatch):
    monkeypatch.setattr(json_array, "MAX_ARRAY_BYTES", 1000)
    data = json.dumps(ROWS * 100).encode()
    (path := folder / f"a{suffix}").write_bytes(gzip.compress(data) if "gz" in suffix else data)
    with pytest.raises(ValueError, match=r"JSON array of over 1.* JSON Lines"):
        open_shards(path)


def test_a_column_of_mixed_values_is_refused_unless_it_is_text_or_left_out(folder, open_shards):
    (path := folder / "a.json").write_text('[{"a": 1, "b": 1}, {"a": 2, "b": "x"}]')
    with pytest.raises(ValueError, match=r"""Item 1 of .* has "x" for 'b'.*dtypes="""):
        open_shards(path)
    assert open_shards(path, columns=["a"])[1] == {"a": 2}
    assert [row["b"] for row in open_shards(path, dtypes={"b": str})] == ["1", "x"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[{}]", "all empty"),
        ('[{"a": 1}, 2]', "Item 1 .* not an object"),
        ('[{"a": 1},\n{"a"', "not one JSON array"),
    ],
)
def test_what_is_no_array_of_objects_is_refused(text, message, folder, open_shards):
    (folder / "a.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        open_shards(folder / "a.json")


def test_json_lines_get_the_columns_of_their_folders(folder, open_shards):
    for year, line in ((2023, '{"a": 1}'), (2024, '{"a": 2, "year": "own"}')):
        (folder / f"year={year}").mkdir()
        (folder / f"year={year}" / "part-0.jsonl").write_text(line)
    assert list(open_shards(folder)) == [{"a": 1, "year": 2023}, {"a": 2, "year": "own"}]
    assert open_shards(folder, columns=["year"])[0] == {"year": 2023}
