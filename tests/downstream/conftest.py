import importlib
import os
import sys
from functools import cache

import pytest
from torch.utils.data import BatchSampler, DataLoader

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def pytest_collection_modifyitems(items):
    for item in items:
        if "downstream" in item.path.parts:
            # These libraries warn about a great deal that is not ours to fix.
            item.add_marker(pytest.mark.filterwarnings("default"))
            item.add_marker(pytest.mark.timeout(180))


@pytest.fixture(autouse=True, scope="session")
def lightning_looks_around_once():
    """Each trainer would read every package's entry points, and each forked rank import these."""
    if registry := sys.modules.get("lightning.fabric.utilities.registry"):
        for name in ("adlfs", "gcsfs", "s3fs"):  # to ask whether a checkpoint's folder is theirs
            importlib.import_module(name)
        registry.entry_points = cache(registry.entry_points)
        registry.entry_points(group="lightning.pytorch.callbacks_factory")
        registry.entry_points(group="lightning.fabric.callbacks_factory")


@pytest.fixture(autouse=True)
def in_a_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def accelerate_lets_go_of_loaders():
    """An older one keeps, with their workers, those that were not read past their last batch."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.GradientState._reset_state()


@pytest.fixture(autouse=True)
def lightning_puts_the_loaders_methods_back():
    """It leaves its patches on them if a hook raises, and later tests would then meet those."""
    yield
    classes = [DataLoader, BatchSampler]
    for cls in classes:
        classes += cls.__subclasses__()
        for name in ("__setattr__", "__delattr__", "__init__"):
            if f"__old{name}" in vars(cls):
                setattr(cls, name, getattr(cls, f"__old{name}"))
                delattr(cls, f"__old{name}")
