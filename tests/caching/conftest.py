from functools import partial

import pytest

import seqloader


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def cache(directory):
    return partial(seqloader.cache, directory=directory, progress=False)
