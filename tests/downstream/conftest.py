import os
import sys

import pytest

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def pytest_collection_modifyitems(items):
    for item in items:
        if "downstream" in item.path.parts:
            # These libraries warn about a great deal that is not ours to fix.
            item.add_marker(pytest.mark.filterwarnings("default"))
            item.add_marker(pytest.mark.timeout(180))


@pytest.fixture(autouse=True)
def in_a_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def accelerate_lets_go_of_loaders():
    """An older one keeps, with their workers, those that were not read past their last batch."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.GradientState._reset_state()
