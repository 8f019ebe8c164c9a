"""The names that bd31887 and 3346460 gave our classes and functions, and what they mean today.

Pickles hold those names, and a cache's fingerprint hashes them. Pickle finds a name by importing
its module, so each module that is gone has an empty stand-in, which resolves only these names.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from seqloader.compat.loaders import AutoWorkers, DrawnSeed
from seqloader.compat.pickles import Arguments, Record

# By module, the names of bd31887. Each is also a tag or a public name, unless another follows `=`.
_FIRST_NAMES = {
    "batches.collate": "default_collate",
    "batches.convert": "into_tensors pin_memory to_device to_numpy registered_into_tensors",
    "batches.pad_collate": "PadCollate",
    "caching.cache": "cache",
    "caching.cached": "CachedDataset open_cache _open_again=reopen_cache",
    "loader.bad_samples": "BadSample without_account=without_replacements",
    "loader.dataloader": "DataLoader",
    "loader.diagnosis": "diagnose Diagnosis",
    "loader.frameworks": "adopt",
    "loader.timeline": "Timeline",
    "loader.stats": "Stats",
    "pipeline.pipeline": "Pipeline mix prefetch",
    "pipeline.profiling": "Profile",
    "reports": "Report",
    "samplers.by_length": "SortSampler SortishSampler TokenBatchSampler",
    "samplers.chunked": "ChunkSampler",
    "samplers.computed": "Computed=ComputedIndices _pick_some=pick_indices",
    "samplers.orders": "Order Plan",
    "samplers.seeded": "_permute=keyed_permutation",
    "samplers.shuffling": (
        "ShardSampler Shuffler=shuffle=True InOrder=shuffle=False _wrapped=wrap_around"
    ),
    "sources.array_files": "open_array",
    "sources.arrays": "ArrayDataset",
    "sources.columns": "ArrayRows ForeignRows HeldRows Records _open_hdf5=open_hdf5",
    "sources.mapped_files": "MappedArray _map_again=reopen_array _view_of=view_of_file",
    "sources.paging": "Adviser",
    "sources.tables": "_named=make_mapping",
    "sources.take": "take",
    "stages.base": "Gather Passing=Identity",
    "stages.batches": "Batch PlannedBatches=Batch",
    "stages.fetching": "Fetcher",
    "stages.functions": "_pin_if_possible=pin",
    "stages.joining": "Concat Zip",
    "stages.mapping": "Map RandomMap StarMap",
    "stages.prefetching": "Prefetch LoaderPrefetch=Prefetch WorkerSettings _Workers=Workers",
    "stages.reshuffling": "Mix Selection Shuffle _blend=mix_order",
    "stages.sampled": "SampledBatches=SampledBatch",
    "stages.streamed": "StreamedBatches=StreamBatch StreamStart Bookmark=StreamCheckpoint",
    "stopwatch": "Stopwatch=EpochStats",
    "storage.decoding": "_new_dataclass=make_dataclass",
    "storage.packing": "pack Packed",
    "storage.stored": "Fixed Nones Pickles Ragged Sequences Texts Union",
    "workers.batch_seeds": "Seeds",
    "workers.executors": "InCaller",
    "wrappers.device_prefetch": "DevicePrefetch _Snapshot=Snapshot",
    "wrappers.limit": "BatchLimit",
    "wrappers.replayed": "Replayed Place",
}
# And those that 3346460 added without a tag.
_UNTAGGED_NAMES = {
    "caching.batched_map": "map_to_cache",
    "caching.directory": "DamagedCacheError",
    "integrations.adoption": "adopt",
    "diagnostics.diagnose": "diagnose",
    "shards.cache": "NoRoomError=CacheFullError",
    "shards.dataset": "open_shards",
    "shards.decoding": "decode_sample",
    "shards.storage": "ChangedFileError",
    "sources.tables": "Column WrongBatchError",
    "sources.transforms": "transform_batch",
    "sources.vectorized": "vectorized",
    "stages.collating": "Collator",
    "stages.generators": "BatchGenerators",
    "stages.pipeline": "Pipeline mix pack_sequences prefetch windows",
    "stages.streamed": "StreamBatch StreamCheckpoint",
    "storage.conversions": "from_storable to_storable",
    "storage.decoding": "_Objects=Objects",
    "storage.kinds": "UnstorableError",
    "text.padding_free": "PaddingFreeCollate",
    "vision": "ImageFolder",
    "workers.failures": "UnquotedMessage",
}
# What pickles no longer hold. It loads as a stand-in, for the upgrade of its holder to read.
_RECORDS = (
    "BatchGenerators BatchesFactory Collator Column EpochStats EpochTracker Fetcher InCaller "
    "LoaderEpochs LoaderRuntime Mixture Place Replayed SamplerStart SequenceFactory Snapshot "
    "Timeline"
)
_ARGUMENTS = (
    "Adviser BatchOptions Blocks DocumentLengths EpochPlan ExecutorSettings MixturePhase Order "
    "Plan Position Seeds StreamCheckpoint StreamStart WorkerSettings Workers make_executor "
    "mix_order"
)
_STAND_INS = dict.fromkeys(_RECORDS.split(), Record) | dict.fromkeys(_ARGUMENTS.split(), Arguments)
_STAND_INS |= {"AutoWorkers": AutoWorkers, "DrawnSeed": DrawnSeed}

_PACKAGE = Path(__file__).parents[1]
_find_today: Callable[[str], Any]
OLD_NAMES: dict[str, dict[str, str]] = {}  # by module and old name, the tag or public name
_hashed_names: dict[str, tuple[str, str]] = {}
for _path, _entries in [*_FIRST_NAMES.items(), *_UNTAGGED_NAMES.items()]:
    for _old, _, _new in (entry.partition("=") for entry in _entries.split()):
        OLD_NAMES.setdefault(f"seqloader.{_path}", {})[_old] = _new or _old
        _hashed_names.setdefault(_new or _old, (f"seqloader.{_path}", _old))


def install(find_today: Callable[[str], Any]) -> None:
    """Let pickle import the old names. `find_today` looks up a tag or a public name."""
    global _find_today
    _find_today = find_today
    for module in OLD_NAMES:
        for path in module, module.rpartition(".")[0]:
            if not _exists(path):
                sys.modules.setdefault(path, ModuleType(path))
        if module in sys.modules:
            add_old_names(module)


def add_old_names(module: str) -> None:
    """Give a module the names that it has lost. One that is imported later must ask for itself."""
    vars(sys.modules[module])["__getattr__"] = partial(_find_in, module)


def find(name: str) -> Any:
    """What an old pickle means by a tag or a public name."""
    return _STAND_INS.get(name) or _find_today(name)


def hashed_name(name: str) -> tuple[str, str]:
    """The module and name that fingerprints have always had for a class or function of ours."""
    return _hashed_names.get(name, ("seqloader", name))


def _find_in(module: str, name: str) -> Any:
    if name not in OLD_NAMES[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return find(OLD_NAMES[module][name])


def _exists(module: str) -> bool:
    path = _PACKAGE.joinpath(*module.split(".")[1:])
    return path.with_suffix(".py").exists() or (path / "__init__.py").exists()
