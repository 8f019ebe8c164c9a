"""The names under which seqloader 0.1.0 stored things, before there were tags.

Its pickles import them, its cache fingerprints hash them, and its states hold two of them.
"""

import sys
from types import ModuleType
from typing import Any

from seqloader.compat import tags

# By module. Each is also today's tag or public name, unless another follows `=`.
_NAMES = {
    "batches.collate": "default_collate",
    "batches.convert": "into_tensors pin_memory to_device to_numpy",
    "batches.pad_collate": "PadCollate",
    "caching.cache": "cache",
    "caching.cached": "CachedDataset open_cache _open_again=reopen_cache",
    "loader.dataloader": "DataLoader",
    "loader.diagnosis": "diagnose",
    "loader.frameworks": "adopt",
    "pipeline.pipeline": "Pipeline mix prefetch",
    "samplers.by_length": "SortSampler SortishSampler TokenBatchSampler",
    "samplers.chunked": "ChunkSampler",
    "samplers.computed": "Computed=ComputedIndices _pick_some=pick_indices",
    "samplers.orders": "Order Plan",
    "samplers.seeded": "_permute=keyed_permutation",
    "samplers.shuffling": "ShardSampler Shuffler=shuffle InOrder=sequential _wrapped=wrap_around",
    "sources.array_files": "open_array",
    "sources.arrays": "ArrayDataset",
    "sources.columns": "ArrayRows ForeignRows HeldRows Records _open_hdf5=open_hdf5",
    "sources.mapped_files": "MappedArray _map_again=reopen_array _view_of=view_of_file",
    "sources.paging": "Adviser",
    "sources.tables": "_named=make_mapping",
    "sources.take": "take",
    "stages.base": "Gather Passing=Identity",
    "stages.batches": "Batch",
    "stages.functions": "_pin_if_possible=pin",
    "stages.joining": "Concat Zip",
    "stages.mapping": "Map RandomMap StarMap",
    "stages.prefetching": "Prefetch",
    "stages.reshuffling": "Mix Selection Shuffle _blend=mix_order",
    "storage.decoding": "_new_dataclass=make_dataclass",
    "storage.packing": "pack Packed",
    "storage.stored": "Fixed Nones Pickles Ragged Sequences Texts Union",
    "workers.batch_seeds": "Seeds",
    "wrappers.device_prefetch": "DevicePrefetch",
    "wrappers.limit": "BatchLimit",
    "wrappers.replayed": "Replayed",
}
# Its fingerprints also hashed the code of these functions of ours.
_HASHED_CODE = "Adviser.of into_tensors pin_memory take to_device to_numpy"


def restore_names(public: dict[str, Any]) -> None:
    """Make each old name importable again, and have fingerprints go on hashing it."""
    for module, names in _NAMES.items():
        for entry in names.split():
            old, _, tag = entry.partition("=")
            definition = getattr(tags, tag) if tag else public.get(old) or getattr(tags, old)
            tags.hashed_names[definition] = f"seqloader.{module}", old
            _add_name(module, old, definition)
    for name in _HASHED_CODE.split():
        tags.retired_parts.update((f"the code of {name}", f"a default of {name}"))


def _add_name(module: str, name: str, definition: Any) -> None:
    path = f"seqloader.{module}"
    if path not in sys.modules and "." in module:
        package, _, last = module.rpartition(".")
        _add_name(package, last, sys.modules.setdefault(path, ModuleType(path)))
    vars(sys.modules.setdefault(path, ModuleType(path))).setdefault(name, definition)
