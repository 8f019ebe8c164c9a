"""A faster drop-in DataLoader for PyTorch, made of lazy seqtools stages.

The names in `__all__`, `stages.__all__` and `vision.__all__` are the whole public interface. Every
other public name of `torch.utils.data` can be imported from here too, and is torch's own object.
Shards, caches, text, images, reports, wrappers and integrations are imported at their first use.
"""

from seqloader.launcher import command

# Before torch is imported: that takes seconds, and can bind the process to one core.
if command.is_launching():
    command.main()

import importlib
import sys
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

from seqloader.base import import_seqtools  # noqa: F401

# isort: split
from seqloader import stages
from seqloader.arrays.array_files import open_array
from seqloader.arrays.dataset import ArrayDataset
from seqloader.base import dispatch, stored
from seqloader.base.messages import Report
from seqloader.batches.collate import default_collate
from seqloader.batches.convert import into_tensors, pin_memory, to_device, to_numpy
from seqloader.batches.pad_collate import PadCollate
from seqloader.compat import released, tags
from seqloader.dataloader import DataLoader
from seqloader.loader.skipping import skip_steps
from seqloader.loader.stats import Stats
from seqloader.pipeline import Pipeline, forecast_windows, mix, pack_sequences, prefetch, windows
from seqloader.reading.tables import WrongBatchError
from seqloader.reading.take import take
from seqloader.reading.transforms import transform_batch
from seqloader.reading.vectorized import vectorized
from seqloader.samplers.by_length import SortishSampler, SortSampler, TokenBatchSampler
from seqloader.samplers.shuffling import ChunkSampler, ShardSampler
from seqloader.stages.replacement import BadSample

if TYPE_CHECKING:
    from seqloader import vision as vision
    from seqloader.caching.batched_map import map_to_cache
    from seqloader.caching.cache import cache
    from seqloader.caching.cached import CachedDataset, open_cache
    from seqloader.caching.directory import DamagedCacheError
    from seqloader.caching.packing import pack
    from seqloader.caching.storage.conversions import from_storable, to_storable
    from seqloader.caching.storage.kinds import UnstorableError
    from seqloader.diagnostics.profile import Profile
    from seqloader.integrations.adoption import adopt
    from seqloader.integrations.diagnose import Diagnosis, diagnose
    from seqloader.shards.cache import CacheFullError
    from seqloader.shards.dataset import Shards
    from seqloader.shards.decoding import decode_sample
    from seqloader.shards.opening import open_shards
    from seqloader.shards.storage import ChangedFileError
    from seqloader.text.padding_free import PaddingFreeCollate
    from seqloader.wrappers.device_prefetch import DevicePrefetch
    from seqloader.wrappers.limit import BatchLimit

__version__ = "0.2.0"
__all__ = [
    "ArrayDataset",
    "BadSample",
    "BatchLimit",
    "BatchSampler",
    "CacheFullError",
    "CachedDataset",
    "ChainDataset",
    "ChangedFileError",
    "ChunkSampler",
    "ConcatDataset",
    "DamagedCacheError",
    "DataLoader",
    "Dataset",
    "DevicePrefetch",
    "Diagnosis",
    "DistributedSampler",
    "IterableDataset",
    "PadCollate",
    "PaddingFreeCollate",
    "Pipeline",
    "Profile",
    "RandomSampler",
    "Report",
    "Sampler",
    "SequentialSampler",
    "ShardSampler",
    "Shards",
    "SortSampler",
    "SortishSampler",
    "StackDataset",
    "Stats",
    "Subset",
    "SubsetRandomSampler",
    "TensorDataset",
    "TokenBatchSampler",
    "UnstorableError",
    "WeightedRandomSampler",
    "WrongBatchError",
    "adopt",
    "cache",
    "decode_sample",
    "default_collate",
    "default_convert",
    "diagnose",
    "forecast_windows",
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
    "skip_steps",
    "stages",
    "take",
    "to_device",
    "to_numpy",
    "to_storable",
    "transform_batch",
    "vectorized",
    "windows",
]

# The features are imported at their first use. These are the public names and the tags in each.
_FEATURES = {
    "caching.batched_map": "map_to_cache",
    "caching.cache": "cache",
    "caching.cached": "CachedDataset open_cache reopen_cache",
    "caching.directory": "DamagedCacheError",
    "caching.packing": "Packed pack",
    "caching.storage.columns": "Fixed Nones Pickles Ragged Sequences Texts Union",
    "caching.storage.conversions": "from_storable to_storable",
    "caching.storage.decoding": "Objects make_dataclass",
    "caching.storage.kinds": "UnstorableError",
    "integrations.diagnose": "Diagnosis diagnose",
    "diagnostics.profile": "Profile",
    "integrations.adoption": "adopt",
    "series.windows": "ForecastWindows",
    "shards.cache": "CacheFullError",
    "shards.dataset": "Shards reopen_shards",
    "shards.decoding": "decode_sample",
    "shards.opening": "open_shards",
    "shards.storage": "ChangedFileError",
    "text.packing": "BestFit PackedRows",
    "text.padding_free": "PaddingFreeCollate",
    "text.windows": "Windows",
    "vision": "CachedImage CachedImages ImageCache ImageFolder",
    "wrappers.base": "new_wrapper",
    "wrappers.device_prefetch": "DevicePrefetch",
    "wrappers.limit": "BatchLimit",
}
_MODULE_OF = {
    name: f"seqloader.{module}" for module, names in _FEATURES.items() for name in names.split()
}

# Pipelines hold these functions, whose pickles must name no module that could move.
for _function in (default_collate, into_tensors, open_array, pin_memory, to_device, to_numpy):
    _function.__module__ = __name__
dispatch.PLUGINS["PIL."] = "seqloader.integrations.pillow"
dispatch.PLUGINS["dask.array"] = "seqloader.integrations.dask_arrays"
dispatch.PLUGINS["distributed.client"] = "seqloader.integrations.dask_cluster"
dispatch.PLUGINS["torchvision."] = dispatch.PLUGINS["timm.data."] = "seqloader.vision"
dispatch.PLUGINS["datasets.arrow_dataset"] = "seqloader.integrations.datasets"
dispatch.PLUGINS["datasets.iterable_dataset"] = "seqloader.integrations.dataset_streams"
for _framework in ("accelerate.", "lightning", "transformers."):
    dispatch.PLUGINS[_framework] = "seqloader.integrations.samplers"
dispatch.TRACING_PLUGINS["PIL."] = "seqloader.reading.tracing.pictures"
dispatch.TRACING_PLUGINS["pandas"] = "seqloader.integrations.tracing.pandas"
dispatch.TRACING_PLUGINS["h5py."] = "seqloader.integrations.tracing.h5py"
for _functions in ("utils", "transforms.functional", "transforms.v2.functional"):
    dispatch.TRACING_PLUGINS[f"torchvision.{_functions}"] = "seqloader.vision"
stored.FEATURE_TAGS.update(_MODULE_OF)

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        """A name of a feature, or one of torch's that come and go with its versions."""
        if name == "vision":
            return importlib.import_module("seqloader.vision")
        if name in __all__:
            globals()[name] = getattr(importlib.import_module(_MODULE_OF[name]), name)
            return globals()[name]
        if name not in torch.utils.data.__all__:
            raise AttributeError(f"module 'seqloader' has no attribute {name!r}")
        return getattr(torch.utils.data, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _find(name: str) -> object:
    """What a public name or a tag stands for."""
    return getattr(sys.modules[__name__], name) if name in __all__ else stored.definition_of(name)


released.install(_find)
# `torch.load(weights_only=True)` still fills in only the classes that the user has allowed.
torch.serialization.add_safe_globals([stored.new, tags.new])
