import pytest

from seqloader.vision.kernels import library


@pytest.fixture(autouse=True, scope="session")
def kernels_are_compiled():
    library.load(wait=True)
