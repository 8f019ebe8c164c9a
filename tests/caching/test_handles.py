"""A dataset that holds only another library's handle is still tied to the file behind it."""

import h5py
import lmdb
import netCDF4
import numpy as np
import pytest

from seqloader import ArrayDataset, cache


class Holding:
    def __init__(self, handle):
        self.handle = handle

    def __len__(self):
        return 100

    def __getitem__(self, index):
        if isinstance(self.handle, lmdb.Environment):
            with self.handle.begin() as reading:
                return float(reading.get(b"%d" % index))
        is_file = isinstance(self.handle, netCDF4.Dataset)
        return float((self.handle["v"] if is_file else self.handle)[index])


def write_netcdf(folder, values, mode="r"):
    with netCDF4.Dataset(folder / "a.nc", "w") as file:
        file.createDimension("row", 100)
        file.createVariable("v", "f8", ("row",), chunksizes=[10])[:] = values
    return netCDF4.Dataset(folder / "a.nc", mode)


def write_lmdb(folder, values):
    with lmdb.open(str(folder / "db")) as environment, environment.begin(write=True) as writing:
        for index, value in enumerate(values):
            writing.put(b"%d" % index, b"%d" % value)
    return lmdb.open(str(folder / "db"), readonly=True)


def write_virtual(folder, values):
    with h5py.File(folder / "source.h5", "w") as file:
        file["v"] = values
    if not (folder / "virtual.h5").exists():
        layout = h5py.VirtualLayout((100,), values.dtype)
        layout[:] = h5py.VirtualSource("source.h5", "v", (100,))
        with h5py.File(folder / "virtual.h5", "w") as file:
            file.create_virtual_dataset("v", layout)
    return h5py.File(folder / "virtual.h5")


@pytest.mark.parametrize(
    ("write", "key"),
    [(write_netcdf, None), (write_netcdf, "v"), (write_lmdb, None), (write_virtual, "v")],
)
def test_a_change_to_the_file_rebuilds_and_nothing_else_does(tmp_path, caplog, write, key):
    for value in (37, -1):
        with write(tmp_path, np.where(np.arange(100) == 37, value, 0)) as handle:
            dataset = Holding(handle[key] if key else handle)
            assert cache(dataset, tmp_path / "cache", progress=False)[37] == value
            assert ("has open" in caplog.text) == (value == -1)
            caplog.clear()
            cache(dataset, tmp_path / "cache", progress=False)
            assert not caplog.text


def test_an_edit_that_netcdf_holds_back_is_noticed(tmp_path):
    with write_netcdf(tmp_path, np.zeros(100), "r+") as file:
        for value in (1, 2):
            file["v"][37] = value
            cached = cache(ArrayDataset(file["v"]), tmp_path / "cache", progress=False)
            assert cached[37] == (value,)
