"""`tv_tensors` in the cache, with the class and metadata that tell transforms what to do."""

from typing import Any

import torch
from torchvision.tv_tensors import TVTensor

from seqloader.caching.storage.conversions import from_storable, to_storable


@to_storable.register(TVTensor)
def _parts(tensor: TVTensor) -> dict[str, Any]:
    return {"data": tensor.as_subclass(torch.Tensor), "metadata": vars(tensor)}


@from_storable.register(TVTensor)
def _make(cls: type[TVTensor], parts: dict[str, Any]) -> TVTensor:
    tensor = parts["data"].as_subclass(cls)
    vars(tensor).update(parts["metadata"])
    return tensor
