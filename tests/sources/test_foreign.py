import pickle
from concurrent.futures import ThreadPoolExecutor, wait

import h5py
import netCDF4
import numpy as np
import pytest
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st

from seqloader import ArrayDataset, DataLoader, default_collate, take
from seqloader.arrays import foreign
from tests.support import TorchLoader, assert_same

X = np.arange(120, dtype=np.float32).reshape(40, 3) / 4
KEYS = [5, 2, 5, -1, 7, 8, 9, 10, 0, 30, 20, 10, 33]
WORDS = np.array([[f"a{n}", "b" * n] for n in range(40)], object)


def assert_reads(column, expected, make_loader=DataLoader):
    """Single reads, and batches by every way, are those of the numpy array `expected`."""
    dataset = ArrayDataset(column)
    assert_same([dataset[key] for key in KEYS], [(expected[key],) for key in KEYS])
    batches = list(DataLoader(ArrayDataset(expected), 4, sampler=KEYS, vectorize=False))
    assert_same(list(make_loader(dataset, 4, sampler=KEYS)), batches)
    assert_same(list(make_loader(dataset + dataset, 4, sampler=KEYS)), batches)
    assert_same(default_collate(take(dataset, KEYS[:4])), batches[0])
    assert len(dataset[:0][0]) == 0


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "values", [X, X[:, 0].astype(">i2"), np.arange(40).astype("M8[D]")], ids=["2-d", "1-d", "dates"]
)
def test_zarr(tmp_path, make_loader, zarr_format, values):
    chunks = (7, *values.shape[1:])
    array = zarr.create_array(tmp_path, data=values, chunks=chunks, zarr_format=zarr_format)
    assert_reads(array, values.astype(values.dtype.newbyteorder("=")), make_loader)
    assert_same(pickle.loads(pickle.dumps(ArrayDataset(array)))[3], (values[3],))


def test_an_array_without_rows_is_refused():
    with pytest.raises(TypeError, match="needs a length"):
        ArrayDataset(zarr.zeros(()))


@pytest.fixture
def hdf5(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        yield file


@pytest.mark.parametrize("userblock", [0, 512])
@pytest.mark.parametrize("dtype", ["f4", ">i2", "u1", "?", h5py.enum_dtype({"a": 0}, "i4")])
def test_hdf5_rows_that_lie_plainly_in_their_file(tmp_path, make_loader, dtype, userblock):
    with h5py.File(tmp_path / "data.h5", "w", userblock_size=userblock) as file:
        file["x"] = values = X.astype(dtype)
        file.create_dataset("unwritten", X.shape, "f4", fillvalue=7)
    with h5py.File(tmp_path / "data.h5") as file:
        assert_reads(file["x"], np.array(values, values.dtype.name), make_loader)
        assert_reads(file["unwritten"], np.full_like(X, 7))


def test_a_closed_hdf5_files_descriptor_is_not_read(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"] = X
    with h5py.File(tmp_path / "data.h5") as file:
        dataset = ArrayDataset(file["x"])
    with open(tmp_path / "data.h5", "rb"), pytest.raises((RuntimeError, ValueError)):
        dataset[[1, 30]]


@given(
    st.sampled_from([None, (1, 700), (1, 100), (7, 700), (40, 1)]),
    st.sampled_from([1, 700]),
    st.lists(st.integers(-40, 39), min_size=1, max_size=30),
)
def test_hdf5_in_any_chunks(chunks, width, keys):
    values = np.arange(40 * width).reshape(40, width)
    with h5py.File.in_memory() as file:
        x = file.create_dataset(
            "x", data=values, chunks=chunks and (chunks[0], min(width, chunks[1]))
        )
        [[batch]] = DataLoader(ArrayDataset(x), batch_sampler=[keys])
    assert_same(batch, torch.from_numpy(values[keys]))


def test_hdf5_views_and_strings(hdf5):
    words = hdf5.create_dataset("words", data=WORDS, dtype=h5py.string_dtype(), chunks=(4, 2))
    assert_reads(words.asstr(), WORDS)
    ragged = hdf5.create_dataset("ragged", (9,), h5py.vlen_dtype("i4"), chunks=(2,))
    for n in range(9):
        ragged[n] = [n] * (1 + n // 8)
    samples = take(ArrayDataset(ragged), [8, 0, 1, 4])
    assert [row.tolist() for [row] in samples] == [[8, 8], [0], [1], [4]]
    assert_reads(hdf5.create_dataset("x", data=X, chunks=(4, 3)).astype("f8"), X.astype("f8"))


@pytest.mark.parametrize(
    ("chunks", "compression", "expected"),
    [
        ((1, 1 << 17), None, [slice(0, 2), 9, 79]),
        ((72, 1 << 17), "lzf", [slice(0, 10), 79]),
    ],
    ids=["small chunks", "chunks beyond the cache"],
)
def test_hdf5_chunks_are_read_by_slices(hdf5, monkeypatch, chunks, compression, expected):
    x = hdf5.create_dataset("x", (80, 1 << 17), "u1", chunks=chunks, compression=compression)
    x[:, 0] = np.arange(80)
    keys, read = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *a: keys.append(a[1]) or read(*a))
    [[batch]] = DataLoader(ArrayDataset(x), batch_sampler=[[9, 0, 79, 1]])
    assert batch[:, 0].tolist() == [9, 0, 79, 1]
    assert keys == expected


@pytest.fixture(params=["NETCDF4", "NETCDF3_CLASSIC"])
def netcdf(request, tmp_path):
    with netCDF4.Dataset(tmp_path / "data.nc", "w", format=request.param) as file:
        group = file.createGroup("inner") if request.param == "NETCDF4" else file
        group.createDimension("time", None), group.createDimension("place", 3)
        for name, dtype in [("scaled", "i2"), ("gaps", "i2"), ("counts", "i4")]:
            variable = group.createVariable(name, dtype, ("time", "place"), fill_value=-99)
            if dtype == "i2":
                variable.scale_factor, variable.add_offset = np.float32(0.25), np.float32(1)
            variable[:] = X if name == "scaled" else np.ma.masked_equal(X * 4, 6)
    with netCDF4.Dataset(tmp_path / "data.nc") as file:
        yield file.groups.get("inner", file)


def test_netcdf_is_scaled_in_batches_too(netcdf, make_loader):
    assert_reads(netcdf["scaled"], X, make_loader)
    assert "one copy per column" in DataLoader(ArrayDataset(netcdf["scaled"]), 4).explain()


def test_missing_netcdf_values_are_nan_or_refused(netcdf):
    dataset = ArrayDataset(netcdf["gaps"], netcdf["counts"])
    with pytest.raises(ValueError, match="set_auto_mask"):
        next(iter(DataLoader(dataset, 4)))
    netcdf["counts"].set_auto_mask(False)
    gaps, counts = next(iter(DataLoader(dataset, 4)))
    for row in (gaps[2], dataset[2][0]):
        np.testing.assert_array_equal(row, [np.nan, 7, 8])
    assert counts[2].tolist() == dataset[2][1].tolist() == [-99, 7, 8]


@pytest.mark.parametrize("scale", [True, False])
def test_netcdf_is_pickled_by_path_with_its_switches(netcdf, scale):
    netcdf["scaled"].set_auto_scale(scale)
    pickled = pickle.dumps(ArrayDataset(netcdf["scaled"]))
    assert len(pickled) < X.nbytes + 200
    assert_same(pickle.loads(pickled)[:][0], X if scale else (X * 4 - 4).astype("i2"))


def test_an_unpickled_netcdf_file_is_closed_between_reads(netcdf):
    copies = [pickle.loads(pickle.dumps(foreign.ForeignRows(netcdf["scaled"])))]
    file = copies[0]._array.group()
    file = file.parent or file
    with ThreadPoolExecutor(1) as thread:
        with foreign._netcdf_lock:
            dropped = thread.submit(copies.clear)
            wait([dropped], timeout=0.1)
            assert file.isopen()
        dropped.result()
    assert not file.isopen()


def test_netcdf_is_read_by_one_thread_at_a_time(netcdf):
    dataset = ArrayDataset(netcdf["scaled"])
    with ThreadPoolExecutor(4) as threads:
        rows = [row for [row] in threads.map(dataset.__getitem__, list(range(40)) * 10)]
    assert_same(np.stack(rows), np.tile(X, (10, 1)))


@pytest.mark.parametrize(("dtype", "shape"), [("i2", (40, 3)), ("f4", (40, 1, 3))])
def test_what_an_array_gives_counts_and_not_what_it_declares(make_loader, dtype, shape):
    class Decoded:
        def __getitem__(self, key):
            return X[key]

    column = Decoded()
    column.dtype, column.shape = np.dtype(dtype), shape
    assert_reads(column, X, make_loader)
    assert_same(next(iter(TorchLoader(ArrayDataset(column), 40))), [torch.from_numpy(X)])
