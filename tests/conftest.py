import copy
import gc
import multiprocessing

import pytest
import torch
from hypothesis import HealthCheck, settings

import seqloader
from seqloader.compat import torch_internals

pytest.register_assert_rewrite("tests.support")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def no_worker_outlives_its_test():
    yield
    if multiprocessing.active_children():
        gc.collect()  # a caught exception's traceback may hold an iterator
    assert not multiprocessing.active_children()


@pytest.fixture
def torch_collate_map():
    """torch's `default_collate_fn_map`, put back afterwards."""
    original = copy.copy(torch_internals.collate_map)
    yield torch_internals.collate_map
    torch_internals.collate_map.clear()
    torch_internals.collate_map.update(original)


@pytest.fixture(params=[0, 2], ids=["in caller", "two workers"])
def make_loader(request):
    def make(*args, **options):
        return seqloader.DataLoader(*args, num_workers=request.param, **options)

    return make
