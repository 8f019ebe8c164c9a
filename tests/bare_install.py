"""`nox -s package` runs this where seqloader is installed without its extras."""

import importlib.resources
import pathlib
import sys
import tempfile

import numpy as np

import seqloader


def error_of(feature):
    try:
        feature()
    except ImportError as error:
        return str(error)
    return "no error"


if __name__ == "__main__":
    assert seqloader.__file__.startswith(sys.prefix)
    assert importlib.resources.files(seqloader).joinpath("py.typed").is_file()
    with tempfile.TemporaryDirectory() as folder:
        cached = seqloader.cache([np.ones((2, 2))], folder)
        assert 'pip install "seqloader[dask]"' in error_of(cached.to_dask)
        assert 'pip install "seqloader[plot]"' in error_of(seqloader.Pipeline(cached).show)
        (parquet := pathlib.Path(folder, "a.parquet")).write_bytes(b"PAR1" + bytes(4) + b"PAR1")
        error = error_of(lambda: seqloader.open_shards(parquet, cache_dir=f"{folder}/shards"))
        assert 'pip install "seqloader[shards]"' in error
