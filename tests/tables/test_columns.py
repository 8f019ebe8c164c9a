"""A column keeps one type in every batch, from a DataFrame, an Arrow table or Parquet files."""

import copy
import datetime
import decimal
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, random_split

import seqloader
from seqloader import ArrayDataset, DataLoader, PadCollate, Pipeline
from seqloader.shards import arrow_entries, parquet, row_groups
from tests.support import TorchLoader, assert_same

ROWS = 600
NUMBERS = np.arange(ROWS)
HOLES = NUMBERS % 7 == 3
MATRICES = np.arange(ROWS * 6, dtype=np.float32).reshape(ROWS, 2, 3)
CITIES = np.array(["Oslo", "Lima", "Bern"])[NUMBERS % 3]


@pytest.fixture(params=["arrow", "mapped", "polars", "parquet", "pieces"])
def opened(request, tmp_path, monkeypatch):
    """What makes a dataset of an Arrow table, in one of the ways in which it can be kept."""
    monkeypatch.setattr(parquet, "BLOCK_BYTES", 1000)
    if request.param == "pieces":
        for module in (arrow_entries, row_groups):
            monkeypatch.setattr(module, "PIECE_BYTES", 300)

    def open_table(table, **options):
        table = pa.table(table)
        if request.param == "mapped":
            with pa.ipc.new_file(path := str(tmp_path / "a.arrow"), table.schema) as writer:
                writer.write_table(table, 70)
            table = pa.ipc.open_file(pa.memory_map(path)).read_all()
        if request.param in ("arrow", "mapped", "polars"):
            return ArrayDataset(
                pl.from_arrow(table) if request.param == "polars" else table, **options
            )
        for start in range(0, len(table), 250):
            pq.write_table(table[start:][:250], tmp_path / f"{start:03}.parquet", 90)
        return seqloader.open_shards(tmp_path / "*.parquet", cache_dir=tmp_path / ".c", **options)

    open_table.kind = request.param
    return open_table


def check(dataset, expected, sizes=(5, 300), **options):
    """Each batch of a shuffle is those arrays at the rows that its column `n` names."""
    for size in sizes:
        loader, seen = DataLoader(dataset, size, shuffle=True, seed=0, **options), []
        for batch in loader:
            seen += (rows := batch.pop("n").tolist())
            assert list(batch) == list(expected)
            for name, column in expected.items():
                if isinstance(column, list):
                    assert batch[name] == [column[row] for row in rows]
                else:
                    assert isinstance(batch[name], np.ndarray) == (column.dtype.kind in "mM")
                    np.testing.assert_array_equal(
                        np.asarray(batch[name]), column[rows], strict=True
                    )
        assert sorted(seen) == list(range(ROWS))
        assert "in every batch" not in loader.explain()


def test_numbers_and_dates_keep_their_dtypes(opened):
    expected = {code: (NUMBERS % 100).astype(code) for code in ("i1", "u1", "i4", "f4", "f8", "?")}
    expected |= {"id": NUMBERS + 2**62, "hash": NUMBERS.astype("u8") + np.uint64(2**63)}
    expected |= {unit: NUMBERS.astype(unit) for unit in ("M8[D]", "M8[us]", "M8[ns]", "m8[ms]")}
    dataset = opened({"n": NUMBERS} | expected)
    check(dataset, expected)
    check(dataset, expected, [64], vectorize=False)
    check(dataset, expected, [64], num_workers=1)


def test_a_batch_is_what_torch_makes_of_the_rows(opened):
    table = {"n": NUMBERS, "x": NUMBERS.astype("f4"), "city": CITIES, "v": list(MATRICES[:, 0])}
    table["inner"] = [{"a": int(n), "b": {"c": str(n)}} for n in NUMBERS]
    dataset = opened(table)
    assert_same(list(DataLoader(dataset, 256)), list(TorchLoader(dataset, 256)))
    joined = ConcatDataset([dataset, dataset])
    assert_same(list(DataLoader(joined, 256)), list(TorchLoader(joined, 256)))


def test_missing_values(opened):
    arrays = {
        "x": NUMBERS.astype("f4"),
        "at": NUMBERS.astype("M8[us]"),
        "age": NUMBERS.astype("i2"),
    }
    arrays |= {"ok": NUMBERS > 9, "price": NUMBERS / 2, "city": CITIES, "note": CITIES}
    table = {"n": NUMBERS} | {name: pa.array(each, mask=HOLES) for name, each in arrays.items()}
    fill = {"age": -1, "ok": True, "price": 0, "note": ""}
    fillers = {"x": np.nan, "at": "NaT", "city": None} | fill
    expected = {
        name: np.where(HOLES, np.array(fillers[name], each.dtype), each)
        for name, each in arrays.items()
    }
    expected["city"] = [
        None if hole else str(city) for city, hole in zip(CITIES, HOLES, strict=True)
    ]
    expected["note"] = expected["note"].tolist()
    check(opened(table, fill=fill), expected)


@pytest.mark.parametrize("collate", [None, PadCollate()])
def test_missing_integers_are_refused_before_the_first_batch(opened, collate):
    dataset = opened({"n": NUMBERS, "age": pa.array(NUMBERS, mask=NUMBERS == ROWS - 1)})
    part, _ = Pipeline(dataset).split([0.5, 0.5])
    for data in (dataset, part):
        with pytest.raises(ValueError, match=r"'age' has missing integers.*fill=\{'age': 0\}"):
            next(iter(DataLoader(data, 4, collate_fn=collate)))
    assert [dataset[-2]["age"], dataset[-1]["age"]] == [ROWS - 2, None]
    mended = Pipeline(dataset).map(lambda row: row["age"] or -1)
    assert next(iter(DataLoader(mended, ROWS)))[-2:].tolist() == [ROWS - 2, -1]


def test_missing_integers_are_refused_in_any_part_of_a_join():
    whole, holed = (ArrayDataset(pa.table({"age": [1, last]})) for last in (2, None))
    parts = [*[whole] * 150, Subset(holed, [0, 1])]
    for joined in (ConcatDataset(parts), Pipeline(whole).concat(*parts)):
        with pytest.raises(ValueError, match="'age' has missing integers"):
            next(iter(DataLoader(joined, 2)))


def test_missing_integers_that_no_footer_counts_are_refused_by_name(tmp_path):
    table = pa.table({"age": [1, None]})
    pq.write_table(table, tmp_path / "a.parquet", write_statistics=False)
    shards = seqloader.open_shards(tmp_path / "a.parquet", cache_dir=tmp_path / "cache")
    with pytest.raises(ValueError, match="'age' has missing integers"):
        list(DataLoader(shards, 2))


def test_dtypes_convert_columns(opened):
    table = {"n": NUMBERS, "x": NUMBERS / 7, "age": pa.array(NUMBERS, mask=HOLES), "zip": NUMBERS}
    table |= {"at": (NUMBERS * 1500).astype("M8[ms]"), "v": MATRICES.tolist()}
    table["id"] = [decimal.Decimal(int(n) + 2**60) for n in NUMBERS]
    dtypes = {"x": torch.float32, "age": "Float32", "zip": "string", "at": "datetime64[s]"}
    expected = {
        "x": (NUMBERS / 7).astype("f4"),
        "age": np.where(HOLES, np.nan, NUMBERS).astype("f4"),
    }
    expected |= {"zip": list(map(str, NUMBERS)), "at": table["at"].astype("M8[s]")}
    expected |= {"v": MATRICES, "id": NUMBERS + 2**60}
    check(opened(table, dtypes=dtypes | {"v": ("float32", (2, 3))}), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtypes": {"n": "int8"}}, "'n' of int64 does not fit int8"),
        ({"dtypes": {"city": int}}, "'city' .* does not fit int64"),
        ({"dtypes": {"n": "category"}}, "name the column in categories="),
        ({"fill": {"n": 0.5}}, "fill of the column 'n' must be a value of int64"),
        ({"fill": {"city": 0}}, "fill of the column 'city'"),
        ({"fill": {"nope": 0}}, "fill names 'nope'"),
        ({"categories": "city"}, "list of one or more names"),
        ({"categories": ["x"]}, "text or integers, and 'x' is of double. If .* pass dtypes="),
        ({"categories": ["city"], "fill": {"city": "none"}}, "first free code is the number"),
        ({"categories": {"city": ["Oslo", "Bern"]}}, "'city' has the value 'Lima'"),
        ({"columns": ["nope"]}, "'nope'"),
    ],
)
def test_an_option_that_does_not_fit_is_named(opened, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        list(opened({"n": NUMBERS, "x": NUMBERS / 2, "city": CITIES}, **options))


def test_tensors_and_fixed_lists_are_stacked(opened):
    lists = pa.array(MATRICES.tolist(), pa.list_(pa.list_(pa.float32(), 3), 2))
    table, expected = {"n": NUMBERS, "lists": lists}, {"lists": MATRICES}
    if opened.kind != "polars":
        for name, values in {"tensor": MATRICES, "turned": MATRICES.transpose(0, 2, 1)}.items():
            table[name], expected[name] = (
                pa.FixedShapeTensorArray.from_numpy_ndarray(values),
                values,
            )
    check(opened(table), expected)


def test_a_missing_tensor_is_filled():
    lists = pa.array([[1, 2], None, [3, None]], pa.list_(pa.int8(), 2))
    table = pa.table({"a": lists, "b": lists.cast(pa.list_(pa.float32(), 2))})
    [batch] = DataLoader(ArrayDataset(table, fill={"a": 9}), 3)
    assert batch["a"].tolist() == [[1, 2], [9, 9], [3, 9]]
    assert batch["b"].nan_to_num(9).tolist() == batch["a"].tolist()
    assert [row["a"] is None or list(row["a"]) for row in ArrayDataset(table)][2] == [3, None]


@pytest.mark.parametrize("size", [7, 300])
def test_ragged_lists_are_padded(opened, size):
    lists = [None if n % 9 == 0 else list(range(n % 5)) for n in range(ROWS)]
    table = {"n": NUMBERS, "seen": pa.array(lists, pa.list_(pa.int32())), "x": NUMBERS.astype("f4")}
    table |= {"city": pa.array(CITIES, mask=HOLES), "v": list(MATRICES[:, 0])}
    dataset = opened(table)
    collate = PadCollate({"seen": -1}, lengths=True, dtype={"x": torch.float64})
    loader = DataLoader(dataset, size, collate_fn=collate)
    batches = list(loader)
    assert_same(batches, list(TorchLoader(dataset, size, collate_fn=collate)))
    assert "one copy per column" in loader.explain()
    assert "in every batch" not in loader.explain()
    assert batches[0]["seen"].dtype == torch.int32
    assert batches[0]["seen"][:3].tolist() == [[-1] * 4, [0, -1, -1, -1], [0, 1, -1, -1]]
    with pytest.raises(RuntimeError, match="PadCollate"):
        next(iter(DataLoader(dataset, size)))


def test_other_values_come_in_a_list(opened):
    tags = [["a"] * (n % 3) for n in range(ROWS)]
    check(
        opened({"n": NUMBERS, "tags": tags, "raw": [b"\0"] * ROWS}),
        {"tags": tags, "raw": [b"\0"] * ROWS},
    )


def test_categories_are_numbered_in_sorted_order(opened):
    late = np.where(NUMBERS == ROWS - 1, "Agra", CITIES)
    table = {
        "n": NUMBERS,
        "city": pa.array(late).dictionary_encode(),
        "user": -1000 * (NUMBERS % 4),
    }
    table["tags"] = [["b", "a"]] * ROWS
    dataset = opened(table, categories=["city", "user", "tags"])
    assert dataset.categories["city"] == ["Agra", "Bern", "Lima", "Oslo"]
    codes = np.searchsorted(dataset.categories["city"], late)
    expected = {"city": codes, "user": 3 - NUMBERS % 4, "tags": np.array([[1, 0]] * ROWS)}
    check(dataset, expected)
    check(pickle.loads(pickle.dumps(dataset)), expected, [64])


def test_the_fill_that_is_advised_for_categories_is_a_free_code(opened):
    table = {"n": NUMBERS, "city": pa.array(CITIES, mask=HOLES)}
    with pytest.raises(ValueError, match=r"fill=\{'city': 3\}"):
        list(DataLoader(opened(table, categories=["city"]), 8))


def test_an_ordered_categorical_keeps_its_codes():
    plans = pd.Categorical(["high", "low", "high"], ["low", "mid", "high"], ordered=True)
    dataset = ArrayDataset(pd.DataFrame({"plan": plans}), categories=["plan"])
    for each in (dataset, pickle.loads(pickle.dumps(dataset))):
        assert each.categories == {"plan": ["low", "mid", "high"]}
        assert next(iter(DataLoader(each, 3)))["plan"].tolist() == plans.codes.tolist()


def test_a_fill_replaces_the_empty_text_of_a_csv_file(tmp_path):
    text = "land,y\nFR,1\n,2\nNA,3\n"

    def lands(**options):
        return [row["land"] for row in csv_of(tmp_path / "lands", text, **options)]

    assert lands(fill={"land": "?"}) == ["FR", "?", "NA"]
    assert lands(categories=["land"]) == [1, 0, 2]
    assert lands(categories=["land"], fill={"land": 2}) == [0, 2, 1]
    assert lands(categories={"land": ["", "FR"]}, fill={"land": 2}) == [1, 0, 2]


def test_other_data_can_take_the_same_codes(opened):
    table = {"n": NUMBERS, "city": pa.array(CITIES, mask=HOLES)}
    dataset = opened(table, categories={"city": ["Oslo", "Bern"]}, fill={"city": 2})
    check(dataset, {"city": np.where(HOLES, 2, np.array([0, 2, 1])[NUMBERS % 3])})


def test_one_column_is_read_alone_for_a_split_or_a_sampler(opened):
    dataset = opened({"city": CITIES, "ids": [[1] * (n % 9 + 1) for n in range(ROWS)]})
    _, test = Pipeline(dataset).split([0.9, 0.1], stratify="city")
    assert sorted(row["city"] for row in test) == sorted(CITIES[:60])
    order = list(seqloader.SortSampler(dataset, key="ids"))
    assert len(set(np.sign(np.diff(NUMBERS[order] % 9)))) == 2


def test_files_that_differ_get_one_type(tmp_path):
    pq.write_table(pa.table({"x": pa.array([1], pa.int8()), "y": [None]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"z": [0.5], "y": ["a"], "x": [300]}), tmp_path / "b.parquet")
    options = {"cache_dir": tmp_path / ".cache"}
    first, second = DataLoader(seqloader.open_shards(tmp_path, **options))
    assert (first["x"].dtype, first["y"], first["z"].isnan().item()) == (torch.int64, [None], True)
    assert (list(second), second["x"].item(), second["y"]) == (["x", "y", "z"], 300, ["a"])
    pq.write_table(pa.table({"x": ["one"]}), tmp_path / "c.parquet")
    with pytest.raises(ValueError, match=r"int8 in .*a\.parquet, and of .*dtypes=\{'x': str\}"):
        seqloader.open_shards(tmp_path, **options)
    shards = seqloader.open_shards(tmp_path, dtypes={"x": str}, **options)
    assert [row["x"] for row in shards] == ["1", "300", "one"]


def test_hive_folders_are_columns(tmp_path):
    table = pa.table({"x": [1, 2, 3], "year": [2023, 2024, 2024], "city": ["a/b", "São", None]})
    pq.write_to_dataset(table, tmp_path / "run=1" / "data", ["year", "city"])

    def rows(path="", **options):
        path = tmp_path / "run=1" / "data" / path
        return list(seqloader.open_shards(path, cache_dir=tmp_path / "cache", **options))

    assert sorted(rows(), key=lambda row: row["x"]) == table.to_pylist()
    assert rows("year=2023") == table.to_pylist()[:1]
    assert rows(columns=["year"], categories=["year"]) == [{"year": n} for n in (0, 1, 1)]


def frame():
    index = pd.date_range("2024-01-01", periods=ROWS, tz="Europe/Oslo", name="day", unit="us")
    columns = {"n": NUMBERS, "x": np.where(HOLES, np.nan, NUMBERS).astype("f4")}
    columns |= {"city": pd.Categorical(CITIES), 7: pd.array(NUMBERS, "Int16"), "m": list(MATRICES)}
    return pd.DataFrame(columns, index)


def test_a_pandas_frame_is_read_by_position():
    df = frame()
    expected = {"day": df.index.tz_convert(None).to_numpy(), "x": df["x"].to_numpy()}
    expected |= {"city": CITIES.tolist(), "7": NUMBERS.astype("i2"), "m": MATRICES}
    for data in (df.iloc[::-1], Pipeline(df), seqloader.stages.shuffle(df), ArrayDataset(df)):
        check(data, expected, [64])
    assert list(next(iter(DataLoader(df.reset_index(drop=True)[5:])))) == [
        "n",
        "x",
        "city",
        "7",
        "m",
    ]
    train, _ = random_split(df, [500, 100])
    assert next(iter(DataLoader(train, 500)))["n"].tolist() == train.indices


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_table_is_cached_until_it_changes(library, tmp_path):
    def built(cities):
        table = library({"n": NUMBERS, "city": cities, "at": NUMBERS.astype("M8[us]")})
        cached = seqloader.cache(table, tmp_path / "cache", progress=False)
        return cached[1], {path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.*")}

    first = built(CITIES)
    assert first[0] == {"n": 1, "city": "Lima", "at": datetime.datetime(1970, 1, 1, microsecond=1)}
    assert built(CITIES.copy()) == first
    assert built(np.roll(CITIES, 1))[0]["city"] == "Oslo"


@pytest.mark.parametrize("library", [pd.Series, pl.Series, pa.array])
def test_a_series_is_a_column(library):
    dataset = ArrayDataset(n=NUMBERS, x=library(NUMBERS.astype("f4")), city=library(CITIES))
    check(copy.deepcopy(dataset), {"x": NUMBERS.astype("f4"), "city": CITIES.tolist()})
    assert dataset[[3, 1]]["x"].tolist() == [3, 1]
    assert "one copy per column" in DataLoader(dataset, 64).explain()


def test_a_map_over_a_table_gives_torchs_batches():
    df = pd.DataFrame({"n": NUMBERS, "x": NUMBERS.astype("f4"), "city": CITIES})
    mapped = Pipeline(df).map(lambda row: (row["x"] / 3, row["n"] + 1, row["city"]))
    assert_same(list(DataLoader(mapped, 64)), list(TorchLoader(mapped, 64)))


def test_what_torchs_loader_reads_is_left_as_it_is():
    class Rows(pd.DataFrame):
        def __getitem__(self, index):
            return self.iat[index, 0] * 2

    df = pl.DataFrame({"n": [1, 2, 3]})
    assert next(iter(DataLoader(df, 3, collate_fn=pl.concat))).equals(df)
    assert next(iter(DataLoader(Rows({"n": [1, 2]}), 2))).tolist() == [2, 4]
    assert next(iter(DataLoader(pd.Series([5, 6], [1, 0]), 2))).tolist() == [6, 5]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame({"a": [1, "x"]}), "column 'a' .* no one type"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "names of their own"),
        (pl.LazyFrame({"a": [1]}), r"collect\(\)"),
        (pl.DataFrame({"a": [object()]}), "column 'a' .* Python's objects"),
    ],
    ids=["mixed", "twice", "lazy", "objects"],
)
def test_a_frame_that_is_no_table_says_why(table, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DataLoader(table)


@pytest.mark.parametrize("collate", [None, PadCollate()])
def test_text_and_its_lists_stay_by_row_however_they_are_read(collate, tmp_path):
    columns = {"tags": [["a", "b"], ["c", "d"], None, []], "note": [None, "x", "y", None]}
    df = pd.DataFrame(columns | {"inner": [{"n": 1}] * 4})
    mapped = Pipeline(df).map(lambda row: dict(row))
    for data in (df, mapped, seqloader.cache(df, tmp_path / "cache", progress=False)):
        batches = list(DataLoader(data, 2, collate_fn=collate))
        for name, values in columns.items():
            assert batches[0][name] + batches[1][name] == values
    assert "one copy per column" in DataLoader(df, 2, collate_fn=collate).explain()
    with pytest.raises(ValueError, match="'n' has missing integers"):
        seqloader.cache(pd.DataFrame({"n": pd.array([1, None])}), tmp_path / "other")


def csv_of(folder, text, **options):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "a.csv").write_text(text)
    return seqloader.open_shards(folder / "a.csv", cache_dir=folder / ".cache", **options)


def test_given_categories_decide_the_type_of_their_column(tmp_path):
    train = csv_of(
        tmp_path / "train", "item,y\n007,1\n102,0\nA7,1\n,0\nNA,0\n", categories=["item"]
    )
    assert next(iter(DataLoader(train, 5)))["item"].tolist() == [1, 2, 3, 0, 4]
    options = {"categories": train.categories, "fill": {"item": 9}}
    valid = csv_of(tmp_path / "valid", "item,y\n007,1\n102,0\n5,0\n", **options)
    assert [row["item"] for row in valid] == [1, 2, 9]
    assert [row["item"] for row in ArrayDataset(pa.table({"item": [102]}), **options)] == [2]


def test_a_folders_value_keeps_its_zeros(tmp_path):
    for name in ("zip=01234", "zip=007"):
        csv_of(tmp_path / name, "x,y\n+1,2\n")

    def zips(**options):
        shards = seqloader.open_shards(tmp_path, cache_dir=tmp_path / ".cache", **options)
        assert type(shards[0]["x"]) is int
        return [row["zip"] for row in shards]

    assert (zips(), zips(dtypes={"zip": str})) == ([7, 1234], ["007", "01234"])
    csv_of(tmp_path / "zip=7", "x,y\n1,2\n")
    assert zips() == ["007", "01234", "7"]


def test_a_year_of_two_digits_is_not_taken_for_one_of_four(tmp_path):
    with pytest.raises(ValueError, match="fits date_format"):
        csv_of(tmp_path, "at,y\n01/02/24,1\n", date_format="%d/%m/%Y")


def test_a_frame_saved_by_column_is_not_one_row(tmp_path):
    pd.DataFrame({"a": range(5)}).to_json(tmp_path / "a.json")
    with pytest.raises(ValueError, match='orient="records"'):
        seqloader.open_shards(tmp_path / "a.json", cache_dir=tmp_path / ".cache")


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_a_pandas_index_is_in_a_file_if_it_has_a_name(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "BLOCK_BYTES", 1)
    indexes = pd.RangeIndex(10, 16, 2, name="user"), pd.Index([1, 2, 9], name="user"), [2, 0, 1]
    for number, index in enumerate(indexes):
        options = {"row_group_size": 2} if suffix == "parquet" else {}
        save = getattr(pd.DataFrame({"y": [0, 1, 2]}, index), f"to_{suffix}")
        save(path := tmp_path / f"{number}.{suffix}", **options)
        rows = list(seqloader.open_shards(path, cache_dir=tmp_path / ".cache"))
        assert rows == [{"y": y} | ({"user": n} if number < 2 else {}) for y, n in enumerate(index)]
