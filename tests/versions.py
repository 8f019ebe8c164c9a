"""What the oldest torch, torchvision and numpy that we support lack."""

import numpy as np
import pytest
import torch

HAS_NUMPY_2 = int(np.__version__.partition(".")[0]) >= 2
# The code of numpy's strings of any length.
STRING_DTYPES = ["T"] if HAS_NUMPY_2 else []


def needs_torch(version):
    """Skips a test of something that came with that torch, or with the torchvision beside it."""
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs torch {version}")
