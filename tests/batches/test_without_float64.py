"""Moving to a device that has no float64, for which the meta device stands in."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from seqloader import to_device


class NoFloat64(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_meta and result.dtype is torch.float64:
            raise TypeError("this device has no float64")
        return result


class Graph:
    def __init__(self):
        self.data = torch.ones(2).double()

    def to(self, device):
        self.data = self.data.to(device)
        return self


class Fields(dict):
    device = None

    def to(self, device):
        return self

    @property
    def data(self):
        return self["array"]


@pytest.mark.parametrize(
    "batch",
    [
        torch.ones(2).double(),
        np.ones(2),
        pack_sequence([torch.ones(2).double()]),
        Graph(),
        Fields(array=np.ones(2)),
    ],
    ids=lambda batch: type(batch).__name__,
)
def test_doubles_are_cast_before_they_move(batch):
    with NoFloat64():
        moved = to_device(batch, "meta", torch.float32).data
        with pytest.raises(TypeError, match="no float64"):  # so it was left as it was, too
            to_device(batch, "meta")
    assert (moved.is_meta, moved.dtype) == (True, torch.float32)
