"""A faster drop-in DataLoader for PyTorch, made of lazy seqtools stages.

The names in `__all__`, `stages.__all__` and `vision.__all__` are the whole public interface. Every
other public name of `torch.utils.data` can be imported from here too, and is torch's own object.
"""

from seqloader.launcher import command

# Before torch is imported: that takes seconds, and can bind the process to one core.
if command.is_launching():
    command.main()

import importlib
from typing import TYPE_CHECKING

import torch.utils.data
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    ConcatDataset,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
    StackDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_convert,
    get_worker_info,
    random_split,
)

from seqloader import stages
from seqloader.arrays.array_files import open_array
from seqloader.arrays.dataset import ArrayDataset
from seqloader.base import dispatch, stored
from seqloader.batches.collate import default_collate
from seqloader.batches.convert import into_tensors, pin_memory, to_device, to_numpy
from seqloader.batches.pad_collate import PadCollate
from seqloader.caching.batched_map import map_to_cache
from seqloader.caching.cache import cache
from seqloader.caching.cached import CachedDataset, open_cache
from seqloader.caching.packing import pack
from seqloader.caching.storage.conversions import from_storable, to_storable
from seqloader.compat import released
from seqloader.dataloader import DataLoader
from seqloader.diagnostics.diagnose import diagnose
from seqloader.integrations.adoption import adopt
from seqloader.pipeline import Pipeline, mix, pack_sequences, prefetch, windows
from seqloader.reading.take import take
from seqloader.reading.transforms import transform_batch
from seqloader.reading.vectorized import vectorized
from seqloader.samplers.by_length import SortishSampler, SortSampler, TokenBatchSampler
from seqloader.samplers.shuffling import ChunkSampler, ShardSampler
from seqloader.shards.dataset import open_shards
from seqloader.shards.decoding import decode_sample
from seqloader.text.padding_free import PaddingFreeCollate
from seqloader.wrappers.device_prefetch import DevicePrefetch
from seqloader.wrappers.limit import BatchLimit

__version__ = "0.2.0"
__all__ = [
    "ArrayDataset",
    "BatchLimit",
    "BatchSampler",
    "CachedDataset",
    "ChainDataset",
    "ChunkSampler",
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "DevicePrefetch",
    "DistributedSampler",
    "IterableDataset",
    "PadCollate",
    "PaddingFreeCollate",
    "Pipeline",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "ShardSampler",
    "SortSampler",
    "SortishSampler",
    "StackDataset",
    "Subset",
    "SubsetRandomSampler",
    "TensorDataset",
    "TokenBatchSampler",
    "WeightedRandomSampler",
    "adopt",
    "cache",
    "decode_sample",
    "default_collate",
    "default_convert",
    "diagnose",
    "from_storable",
    "get_worker_info",
    "into_tensors",
    "map_to_cache",
    "mix",
    "open_array",
    "open_cache",
    "open_shards",
    "pack",
    "pack_sequences",
    "pin_memory",
    "prefetch",
    "random_split",
    "stages",
    "take",
    "to_device",
    "to_numpy",
    "to_storable",
    "transform_batch",
    "vectorized",
    "windows",
]

# Pipelines hold these functions, and so their pickles name them.
for _function in (decode_sample, default_collate, into_tensors, pin_memory, to_device, to_numpy):
    _function.__module__ = __name__
dispatch.PLUGINS["PIL."] = "seqloader.integrations.pillow"
dispatch.PLUGINS["dask.array"] = "seqloader.integrations.dask_arrays"
dispatch.PLUGINS["distributed.client"] = "seqloader.integrations.dask_cluster"
dispatch.PLUGINS["torchvision."] = "seqloader.vision"
dispatch.PLUGINS["datasets.arrow_dataset"] = "seqloader.integrations.datasets"
dispatch.PLUGINS["datasets.iterable_dataset"] = "seqloader.integrations.dataset_streams"
for _framework in ("accelerate.", "lightning", "transformers."):
    dispatch.PLUGINS[_framework] = "seqloader.integrations.samplers"
released.install(lambda name: globals()[name] if name in __all__ else stored.definition_of(name))

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        """`vision`, which is slow to import, and torch's names that come and go with versions."""
        if name == "vision":
            return importlib.import_module("seqloader.vision")
        if name not in torch.utils.data.__all__:
            raise AttributeError(f"module 'seqloader' has no attribute {name!r}")
        return getattr(torch.utils.data, name)
