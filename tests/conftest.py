import copy
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import traceback

import pytest
import torch
from hypothesis import HealthCheck, settings

import seqloader
from seqloader.base import torch_internals
from tests import setting

pytest.register_assert_rewrite("tests.support")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` has it ignored
    if os.name == "posix":
        multiprocessing.set_forkserver_preload(["torch"])  # which takes each worker seconds
    config.addinivalue_line("markers", "posix: needs fork, POSIX signals or resource limits")
    config.addinivalue_line("markers", "linux: needs /proc, or something else of Linux's")
    config.addinivalue_line("markers", "descriptors: needs the transport that passes descriptors")


def pytest_ignore_collect(collection_path, config):
    """To run just the programs, there is no need to import the files that have none."""
    if config.getoption("markexpr") == "programs" and collection_path.match("test_*.py"):
        return b"mark.programs" not in collection_path.read_bytes() or None
    return None


def pytest_collection_finish():
    """With all those libraries loaded, each full collection of garbage would take a second."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs Linux")
    if item.get_closest_marker("descriptors") and setting.IS_PORTABLE:
        pytest.skip("needs the transport that passes descriptors")
    if os.name != "posix":
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        forks = any(type(value) is str and value in ("fork", "forkserver") for value in values)
        if forks or item.get_closest_marker("posix"):
            pytest.skip("needs fork or POSIX signals")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Without fork, skip what torch's loader cannot pickle, and the reports that need a fork."""
    try:
        return (yield)
    except (pickle.PicklingError, AttributeError, NotImplementedError) as error:
        files = {os.path.normpath(f.filename) for f in traceback.extract_tb(error.__traceback__)}
        is_torchs = torch.utils.data.dataloader.__file__ in files and "Can't " in str(error)
        if os.name != "posix" and (is_torchs or "needs fork" in str(error)):
            pytest.skip("needs fork")
        raise


@pytest.fixture(autouse=True)
def no_worker_outlives_its_test():
    yield
    if multiprocessing.active_children():
        gc.collect()  # a caught exception's traceback may hold an iterator
    assert not multiprocessing.active_children()


@pytest.fixture(autouse=True, scope="session")
def kernels_are_compiled():
    """Otherwise what `explain()` says would depend on whether the compiler has finished."""
    if "torchvision" in sys.modules:  # which would make every fork slower, if no test needs it
        from seqloader.vision.kernels import library

        library.load(wait=True)


@pytest.fixture(scope="module")
def dask_workers_start_afresh():
    import dask

    from tests.support import AFRESH

    if AFRESH == "forkserver":
        from multiprocessing import forkserver

        forkserver.ensure_running()  # before Dask can choose what it preloads
    with dask.config.set({"distributed.worker.multiprocessing-method": AFRESH}):
        yield


@pytest.fixture
def quick_smap(monkeypatch):
    """seqtools notes where each map is made with `inspect.stack()`, which takes ages in here."""
    monkeypatch.setattr("seqtools.mapping.format_stack", lambda skip: "")


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr("seqloader.vision.proof.why_unproved_here", lambda: "they are switched off")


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
