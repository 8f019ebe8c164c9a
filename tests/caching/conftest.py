from functools import partial

import pytest

import seqloader
from tests.support import assert_same


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def cache(directory):
    return partial(seqloader.cache, directory=directory, progress=False)


@pytest.fixture
def why_rebuilt(cache, caplog):
    def attempt(dataset, **options):
        caplog.clear()
        cached = cache(dataset, **options)
        assert_same(list(cached), [dataset[n] for n in range(len(dataset))])
        return caplog.text

    return attempt
