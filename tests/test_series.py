"""`forecast_windows`, against windows that are cut by hand."""

import datetime
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch

import seqloader
from seqloader import ArrayDataset, DataLoader, forecast_windows

ROLES = {
    "id": "shop",
    "time": "day",
    "targets": "sales",
    "past_covariates": ["visits"],
    "future_covariates": ["holiday"],
    "static_covariates": ["size", "town"],
}
FIRST_DAY, DAY = np.datetime64("2024-01-01"), np.timedelta64(1, "D")


def shops(ids=("b", "a", "c"), lengths=(12, 9, 15)):
    """Columns whose rows are in no order."""
    owners, days = (
        np.repeat(range(len(ids)), lengths),
        np.concatenate(list(map(np.arange, lengths))),
    )
    columns = {
        "shop": np.array(ids)[owners],
        "day": FIRST_DAY + days,
        "sales": np.float32(100 * owners + days),
        "visits": np.int16(-days),
        "holiday": days % 7 == 0,
        "size": np.float32([1.5, np.nan, 3])[owners],
        "town": np.array(["Lund", "Pau", "Ulm"])[owners],
    }
    order = np.random.default_rng(0).permutation(len(days))
    return {name: column[order] for name, column in columns.items()}


def cut(columns=None, kind=lambda columns: ArrayDataset(**columns), **options):
    return forecast_windows(kind(shops() if columns is None else columns), 4, 2, **ROLES | options)


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        for name in expected:
            assert_same(found[name], expected[name])
    else:
        assert type(found) is type(expected)
        assert getattr(found, "dtype", None) == getattr(expected, "dtype", None)
        np.testing.assert_array_equal(found, expected)


def whole(windows):
    return next(iter(DataLoader(windows, len(windows))))


def as_rows(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@pytest.mark.parametrize("kind", [lambda columns: ArrayDataset(**columns), pd.DataFrame, as_rows])
@pytest.mark.parametrize("ids", [("b", "a", "c"), (2**62 + 1, 2**62, 2**62 + 2)])
@pytest.mark.parametrize("stride", [1, 3])
def test_a_table_gives_each_series_windows(kind, ids, stride):
    windows = cut(shops(ids), kind, stride=stride)
    runs = [(1, 9), (0, 12), (2, 15)]
    owners, firsts = np.array([(n, at) for n, size in runs for at in range(0, size - 5, stride)]).T
    days, batch = firsts[:, None] + np.arange(6), whole(windows)
    sales = torch.tensor(100 * owners[:, None] + days, dtype=torch.float32)
    assert np.asarray(batch["id"]).tolist() == [ids[n] for n in owners]
    assert list(batch["past"]) == ["day", "sales", "visits", "holiday"]
    assert list(batch["future"]) == ["day", "sales", "holiday"]
    assert_same(batch["past"]["sales"], sales[:, :4])
    assert_same(batch["future"]["sales"], sales[:, 4:])
    assert_same(batch["past"]["visits"], torch.tensor(-days[:, :4], dtype=torch.int16))
    assert_same(batch["future"]["holiday"], torch.tensor(days[:, 4:] % 7 == 0))
    assert (batch["future"]["day"] == FIRST_DAY + days[:, 4:]).all()
    assert_same(batch["static"]["size"], torch.tensor([1.5, np.nan, 3])[owners])
    assert batch["static"]["town"] == [["Lund", "Pau", "Ulm"][n] for n in owners]
    assert_same(batch, seqloader.default_collate(list(windows)))


def test_arrays_give_their_columns_by_role():
    series = [np.arange(4 * size, dtype=np.uint8).reshape(-1, 4) for size in (5, 4)]
    batch = whole(forecast_windows(series, 3, 1, targets=3, past_covariates=0, future_covariates=1))
    expected = torch.tensor(np.stack([series[0][:4], series[0][1:], series[1]]))
    assert batch["id"].tolist() == [0, 0, 1]
    assert_same(batch["past"], expected[:, :3, [3, 0, 1]])
    assert_same(batch["future"], expected[:, 3:, [3, 1]])
    assert_same(
        whole(forecast_windows(list(map(torch.tensor, series)), 3, 1))["past"], expected[:, :3]
    )


@pytest.mark.parametrize(
    "time",
    ["2024-01-08", datetime.date(2024, 1, 8), pd.Timestamp("2024-01-08 01:00", tz="Europe/Paris")],
)
def test_a_split_by_time_does_not_leak(time):
    train, valid = whole(cut(stop=time)), whole(cut(start=time, stride=2))
    assert train["future"]["day"].max() == FIRST_DAY + 6 * DAY
    assert valid["future"]["day"].min() == FIRST_DAY + 7 * DAY
    assert valid["past"]["day"].min() == FIRST_DAY + 3 * DAY


@pytest.mark.parametrize("kind", ["frame", "subset", "shards", "rows"])
def test_a_limit_needs_a_zone_if_the_column_has_one(kind, tmp_path):
    frame = pd.DataFrame(shops())
    frame["day"] = frame["day"].dt.tz_localize("Asia/Tokyo")
    frame.to_parquet(path := tmp_path / "shops.parquet")
    table = {
        "frame": lambda: frame,
        "subset": lambda: torch.utils.data.Subset(ArrayDataset(frame), range(len(frame))),
        "shards": lambda: seqloader.open_shards(path, cache_dir=tmp_path / "cache"),
        "rows": lambda: frame.to_dict("records"),
    }[kind]()
    with pytest.raises(ValueError, match=r"zone Asia/Tokyo, and stop has none"):
        forecast_windows(table, 4, 2, stop="2024-01-08", **ROLES)
    stop = pd.Timestamp("2024-01-08", tz="Asia/Tokyo")
    windows = forecast_windows(table, 4, 2, stop=stop, **ROLES)
    assert whole(windows)["future"]["day"].max() == np.datetime64("2024-01-06T15")


def test_a_split_by_steps_is_like_a_slice():
    series = [np.arange(8), np.arange(10, 16)]
    assert whole(forecast_windows(series, 2, 2, start=-2))["future"].tolist() == [[6, 7], [14, 15]]
    assert whole(forecast_windows(series, 2, 2, stop=-2))["future"][:, 1].tolist() == [3, 4, 5, 13]


def test_gaps():
    def futures(times, **options):
        table = ArrayDataset(t=times, y=np.arange(len(times)))
        return [
            w["future"]["y"][0]
            for w in forecast_windows(table, 1, 1, time="t", targets="y", **options)
        ]

    times = np.array([0, 2, 4, 8, 10])
    with pytest.raises(ValueError, match="a gap in series 0 at 4"):
        futures(times)
    assert futures(times, gaps="split") == [1, 2, 4]
    assert futures(times, gaps="ignore") == [1, 2, 3, 4]
    assert futures(np.arange("2023-01", "2023-05", dtype="M8[M]").astype("M8[ns]")) == [1, 2, 3]


def test_short_series_are_named():
    with pytest.warns(UserWarning, match="1 of 3 series are too short .* left out: a"):
        windows = cut(shops(lengths=(6, 5, 6)))
    assert whole(windows)["id"] == ["b", "c"]
    assert "1 of 3 series" in windows.batch(2).explain()
    with pytest.warns(UserWarning, match="left out: 0, 2"):
        assert forecast_windows([[], [1, 2], []], 1, 1)[0]["id"] == 1


def changed(name, value):
    columns = shops()
    columns[name][(columns["shop"] == "a") & (columns["day"] == FIRST_DAY + 1 * DAY)] = value
    return columns


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cut(changed("day", FIRST_DAY)), "'day' repeats a time: series 'a' at 2024-01-01"),
        (lambda: cut(changed("day", "NaT")), "'day' has no value in row"),
        (lambda: cut(changed("town", "Gap")), "'town' changes in series 'a' at 2024-01-02"),
        (lambda: cut(shops((1, np.nan, 2))), "'shop' has no value"),
        (lambda: cut(id=None), "pass the id column"),
        (lambda: cut(future_covariates="visits"), "'visits' is named twice"),
        (lambda: cut(targets="sale"), "no column 'sale'"),
        (lambda: cut(targets=None), "Name the columns"),
        (lambda: cut(targets="shop"), "must hold numbers"),
        (lambda: cut(time="shop"), "dates or numbers"),
        (lambda: cut(stop=-3), "stop must be a time like 2024-01-01"),
        (lambda: cut(stop="2024-01-03"), "No series has 4 \\+ 2 steps"),
        (lambda: cut(gaps="fill"), "gaps must be"),
        (lambda: forecast_windows(np.zeros((9, 9)), 1, 1), "one series or several"),
        (lambda: forecast_windows([1, 2, 3], 1, 1), "not an array"),
        (lambda: forecast_windows([[1, 2], [1.5, 2]], 1, 1), "Series 1 has steps of dtype float64"),
        (lambda: forecast_windows([np.eye(3)], 1, 1, targets=2, past_covariates=-1), "column -1"),
        (lambda: forecast_windows([np.eye(3)], 1, 1, past_covariates=1), "the targets' columns"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_it_is_a_stage_like_the_others(tmp_path):
    windows = cut()
    expected = list(DataLoader(windows, 4, shuffle=True, seed=1))
    loader = DataLoader(windows, 4, shuffle=True, seed=1)
    next(iter(loader))
    resumed = DataLoader(pickle.loads(pickle.dumps(windows)), 4, shuffle=True, seed=1)
    resumed.load_state_dict(loader.state_dict())
    in_workers = windows.shuffle().epoch(1).batch(4).prefetch(2)
    pairs = [
        (resumed, expected[1:]),
        (in_workers.tensors(), windows.shuffle().epoch(1).batch(4)),
        (windows.cache(tmp_path, progress=False), windows),
    ]
    for found, wanted in pairs:
        for one, other in zip(found, wanted, strict=True):
            assert list(one["id"]) == list(other["id"])
            assert_same(one["past"]["sales"], other["past"]["sales"])
    assert "forecast_windows(4, 2, stride=1)" in repr(windows)
    assert windows.batch(4).profile(2)
    assert loader.explain()


def test_a_cache_follows_the_values(tmp_path):
    for value in (7, 8):
        cached = cut(changed("sales", value)).cache(tmp_path, progress=False)
        assert cached[0]["past"]["sales"][1] == value


@pytest.mark.parametrize("as_table", [False, True])
def test_mapped_arrays_are_not_copied(as_table, tmp_path):
    values = np.arange(4_000_000, dtype=np.float32).reshape(2000, -1)
    np.save(tmp_path / "y.npy", values)
    mapped = seqloader.open_array(tmp_path / "y.npy")
    forecast_windows([[1, 2]], 1, 1)  # its imports are not counted
    tracemalloc.start()
    try:
        if as_table:
            table = ArrayDataset(y=mapped, id=np.arange(2000) % 2)
            windows = forecast_windows(table, 2, 1, id="id", targets="y")
        else:
            windows = forecast_windows([mapped[0::2], mapped[1::2]], 2, 1)
        stored = pickle.dumps(windows)
        future = pickle.loads(stored)[-1]["future"]
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 8
    finally:
        tracemalloc.stop()
    assert_same(future["y"] if as_table else future, values[-1:])


def test_unsorted_rows_stay_in_order_when_a_pickle_copies_their_file(tmp_path):
    np.save(tmp_path / "y.npy", np.array([30, 10, 20]))
    table = ArrayDataset(y=np.load(tmp_path / "y.npy", mmap_mode="c"), t=[3, 1, 2])
    windows = forecast_windows(table, 2, 1, time="t", targets="y")
    for each in (windows, pickle.loads(pickle.dumps(windows))):
        assert each[0]["past"]["y"].tolist() == [10, 20]
