"""A faster drop-in DataLoader for PyTorch, made of lazy seqtools stages.

The names in `__all__` and in `stages.__all__` are the whole public interface.
"""

from seqloader import stages
from seqloader.batches import dispatch
from seqloader.batches.collate import default_collate
from seqloader.batches.convert import into_tensors, pin_memory, to_device, to_numpy
from seqloader.batches.pad_collate import PadCollate
from seqloader.caching.cache import cache
from seqloader.caching.cached import CachedDataset, open_cache
from seqloader.compat import released
from seqloader.diagnostics.diagnose import diagnose
from seqloader.integrations.adoption import adopt
from seqloader.loader.dataloader import DataLoader
from seqloader.samplers.by_length import SortishSampler, SortSampler, TokenBatchSampler
from seqloader.samplers.chunked import ChunkSampler
from seqloader.samplers.shuffling import ShardSampler
from seqloader.sources.array_files import open_array
from seqloader.sources.arrays import ArrayDataset
from seqloader.sources.take import take
from seqloader.sources.transforms import transform_batch
from seqloader.sources.vectorized import vectorized
from seqloader.stages.pipeline import Pipeline, mix, prefetch
from seqloader.storage.conversions import from_storable, to_storable
from seqloader.storage.packing import pack
from seqloader.wrappers.device_prefetch import DevicePrefetch
from seqloader.wrappers.limit import BatchLimit

__version__ = "0.1.0"
__all__ = [
    "ArrayDataset",
    "BatchLimit",
    "CachedDataset",
    "ChunkSampler",
    "DataLoader",
    "DevicePrefetch",
    "PadCollate",
    "Pipeline",
    "ShardSampler",
    "SortSampler",
    "SortishSampler",
    "TokenBatchSampler",
    "adopt",
    "cache",
    "default_collate",
    "diagnose",
    "from_storable",
    "into_tensors",
    "mix",
    "open_array",
    "open_cache",
    "pack",
    "pin_memory",
    "prefetch",
    "stages",
    "take",
    "to_device",
    "to_numpy",
    "to_storable",
    "transform_batch",
    "vectorized",
]

# Pipelines hold these functions, and so their pickles name them.
for _function in (default_collate, into_tensors, pin_memory, to_device, to_numpy):
    _function.__module__ = __name__
dispatch.PLUGINS["PIL."] = "seqloader.integrations.pillow"
dispatch.PLUGINS["torchvision."] = "seqloader.vision"
dispatch.PLUGINS["datasets.arrow_dataset"] = "seqloader.integrations.datasets"
released.install({name: globals()[name] for name in __all__})
