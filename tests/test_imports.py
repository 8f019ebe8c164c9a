"""`import seqloader` loads the core, and each feature waits for its first use."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import seqloader
from seqloader.base import stored

FEATURES = "caching", "diagnostics", "integrations", "shards", "text", "vision", "wrappers"
PACKAGE = Path(seqloader.__file__).parent
# The stand-ins for the modules of old pickles have no file.
LIST_MODULES = """
import sys, seqloader
list(seqloader.DataLoader(seqloader.Pipeline(range(4)).shuffle(), 2, shuffle=True, seed=0))
print(*(name for name, module in sys.modules.items() if hasattr(module, "__file__")))
"""


@pytest.mark.programs
def test_importing_it_and_loading_batches_imports_no_feature():
    command = [sys.executable, "-c", LIST_MODULES]
    modules = subprocess.check_output(command, cwd=PACKAGE.parent, text=True).split()
    assert "seqloader.dataloader" in modules
    features = tuple(f"seqloader.{name}" for name in FEATURES)
    libraries = "dask", "datasets", "distributed", "fsspec", "PIL", "pyarrow", "torchvision"
    assert [name for name in modules if name.startswith(features) or name in libraries] == []


def test_each_public_name_is_there():
    assert set(seqloader.__all__) <= set(dir(seqloader))
    for name in seqloader.__all__:
        assert getattr(seqloader, name).__name__.rpartition(".")[2] == name


def test_a_pickle_can_find_each_tag_of_a_feature():
    for path in (path for name in FEATURES for path in (PACKAGE / name).rglob("*.py")):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        for tag in re.findall(r'@stored_as\("(.*)"\)', path.read_text("utf-8")):
            assert f"{module}.".startswith(f"{stored.FEATURE_TAGS[tag]}.")
