"""What the tests of tracing observe: batches, errors, a dataset's contents and its report."""

import re
from collections.abc import Mapping
from unittest import mock

import h5py
import numpy as np
import pandas as pd
import torch
from torch.utils._pytree import tree_leaves

from tests.support import assert_matches_torch


def dataset_of(getitem, length, /, **attributes):
    """An instance of a new class that has this `__getitem__`."""
    methods = {"__getitem__": getitem, "__len__": lambda self: length}
    dataset = type("Written", (torch.utils.data.Dataset,), methods)()
    vars(dataset).update(attributes)
    return dataset


def steps(iterator, count):
    """The next batches, with the type of its error in place of each one that raises."""
    found = []
    for _ in range(count):
        try:
            found.append(next(iterator))
        except Exception as error:
            found.append(type(error))
    return found


def epoch_of(loader):
    """The steps of a whole epoch, and the `StopIteration` that ends it."""
    return steps(iter(loader), len(loader) + 1)


def used_up(batches):
    """The batches' containers, strides and values.

    Each tensor is zeroed once it has been copied, as a training loop may do. That shows if it
    shares its memory with another tensor or with the dataset.
    """
    tensors, values = list(filter(torch.is_tensor, tree_leaves(batches))), []
    for tensor in tensors:
        values.append(tensor.clone())
        tensor.detach().zero_()
    # The strides of an empty tensor mean nothing.
    return [batches, [tensor.stride() for tensor in tensors if tensor.numel()], values]


def contents(value):
    """A copy of some data that `==` compares bit for bit."""
    if isinstance(value, torch.Tensor):
        plain = value.detach()
        plain = plain.view(torch.int16) if plain.dtype is torch.bfloat16 else plain
        return value.dtype, contents(plain.numpy())
    if isinstance(value, np.ndarray):
        held = contents(value.tolist()) if value.dtype == object else value.tobytes()
        return value.dtype, value.shape, held
    if isinstance(value, h5py.Dataset):
        return contents(value[...])
    if isinstance(value, pd.DataFrame):
        return [(name, contents(column)) for name, column in value.items()]
    if isinstance(value, pd.Series):
        return contents(value.to_numpy())
    if isinstance(value, Mapping):
        return [(key, contents(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return [contents(part) for part in value]
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, torch.Generator):
        return contents(value.get_state())
    if value is None or isinstance(value, int | float | str | bytes | np.generic):
        return repr(value)
    return type(value).__name__


def row_of(loader, path):
    """A row of the loader's report without its name, or "" if there is none."""
    # The advice on the next step has tests of its own, and takes two forks to find.
    with mock.patch("seqloader.diagnostics.explain.next_best_step", return_value=None):
        found = re.search(rf"^ +{path}  +(.*)$", loader.explain(), re.MULTILINE)
    return " ".join(found[1].split()) if found else ""


def is_traced(loader):
    row = row_of(loader, "read by the batch")
    return row.startswith("on ") and " was traced" in row


def refusals(loader):
    """How many batches of the latest epoch were read by sample after all."""
    row = row_of(loader, "in every batch")
    return int(row.split()[1].replace(",", "")) if row else 0


def assert_traced(loader, refused=0):
    assert is_traced(loader), loader.explain()
    assert refusals(loader) == refused, loader.explain()


def assert_reads_like_torch(build, epochs=1, **options):
    """Compare the loaders, each on its own `build()`. It returns ours, and its errors."""
    loaders, kinds = [], []

    def scenario(loader_class):
        loaders.append(loader := loader_class(build(), **options))
        batches = [step for _ in range(epochs) for step in epoch_of(loader)]
        kinds.append([step if isinstance(step, type) else None for step in batches])
        return used_up(batches), contents(vars(loader.dataset))

    assert_matches_torch(scenario)
    return loaders[0], [kind for kind in kinds[0] if kind not in (None, StopIteration)]
