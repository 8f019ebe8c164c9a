import os
import shutil
import sys

# Between two calls torch's threads would spin, on the cores that other tests are waiting for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import numpy as np
import pytest
import torch

import seqloader

# The tutorial draws a figure, which must not open a window and wait.
os.environ["MPLBACKEND"] = "agg"
# torchvision would import it. It is only for GPUs, and its 80 MB slow down every fork.
if not shutil.which("nvidia-smi"):
    sys.modules["triton"] = None
# Its example is collected with the module that pickles know it by, once it has been imported there.
seqloader.decode_sample  # noqa: B018


@pytest.fixture(autouse=True)
def names_for_docstrings(request, doctest_namespace):
    """The docstrings of what `seqloader` claims as its own run in that module's namespace."""
    doctest_namespace.clear()
    if request.path.name == "__init__.py":
        doctest_namespace.update(np=np, torch=torch)
