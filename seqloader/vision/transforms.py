"""The batched forms of torchvision's transforms. A batch of images is (N, C, H, W)."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision import transforms as v1

from seqloader.batches.memory import Memory
from seqloader.sources.tables import Column, NotATable
from seqloader.sources.transforms import Step, batched_form, steps_of

_FLOAT = np.dtype(np.float32)


@batched_form.register(v1.Compose)
def _compose(transform: Any, column: Column) -> list[Step]:
    steps: list[Step] = []
    for part in transform.transforms:
        steps += steps_of(part, steps[-1].column if steps else column)
    return steps


@batched_form.register(v1.ToTensor)
def _to_tensor(transform: Any, column: Column) -> list[Step]:
    if column.row_type is not Image.Image:
        raise NotATable("ToTensor is not given a PIL image")

    def apply(batch: NDArray[Any], memory: Memory) -> NDArray[Any]:
        out = memory.array(batch.shape, _FLOAT)
        out[...] = batch
        out /= 255
        return out

    return [Step("ToTensor", replace(column, row_type=torch.Tensor, dtype=_FLOAT), apply)]


@batched_form.register(v1.Normalize)
def _normalize(transform: Any, column: Column) -> list[Step]:
    if column.row_type is not torch.Tensor or column.dtype != _FLOAT:
        raise NotATable("Normalize is not given a float32 tensor")
    mean, std = (
        np.asarray(each, _FLOAT).reshape(-1, 1, 1) for each in (transform.mean, transform.std)
    )

    def apply(batch: NDArray[Any], memory: Memory) -> NDArray[Any]:
        batch -= mean
        batch /= std
        return batch

    return [Step("Normalize", column, apply, in_place=True)]
