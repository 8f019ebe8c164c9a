"""What seqloader 0.1.0 stored, before there were tags: its names, and its objects' attributes.

Its pickles import those names, its cache fingerprints hash them, and its states hold two of them.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Self

from seqloader.compat import tags

State = dict[str, Any]

# By module. Each is also today's tag or public name, unless another follows `=`.
_NAMES = {
    "batches.collate": "default_collate",
    "batches.convert": "into_tensors pin_memory to_device to_numpy registered_into_tensors",
    "batches.pad_collate": "PadCollate",
    "caching.cache": "cache",
    "caching.cached": "CachedDataset open_cache _open_again=reopen_cache",
    "loader.bad_samples": "BadSample without_account=without_replacements",
    "loader.dataloader": "DataLoader",
    "loader.diagnosis": "diagnose Diagnosis",
    "loader.frameworks": "adopt",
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
    "stages.functions": "_pin_if_possible=pin",
    "stages.joining": "Concat Zip",
    "stages.mapping": "Map RandomMap StarMap",
    "stages.prefetching": "Prefetch LoaderPrefetch=Prefetch",
    "stages.reshuffling": "Mix Selection Shuffle _blend=mix_order",
    "stages.sampled": "SampledBatches=SampledBatch",
    "stopwatch": "Stopwatch=EpochStats",
    "storage.decoding": "_new_dataclass=make_dataclass",
    "storage.packing": "pack Packed",
    "storage.stored": "Fixed Nones Pickles Ragged Sequences Texts Union",
    "workers.batch_seeds": "Seeds",
    "wrappers.device_prefetch": "DevicePrefetch",
    "wrappers.limit": "BatchLimit",
    "wrappers.replayed": "Replayed",
}
# These classes are gone. Their pickles load as plain records, for the upgrades below to read.
_GONE = {
    "loader.timeline": "Timeline",
    "stages.fetching": "Fetcher",
    "stages.prefetching": "WorkerSettings _Workers",
    "workers.executors": "InCaller",
    "wrappers.device_prefetch": "_Snapshot",
    "wrappers.replayed": "Place",
}
# Its fingerprints also hashed the code of these functions of ours.
_HASHED_CODE = "Adviser.of into_tensors pin_memory take to_device to_numpy"


def install(public: dict[str, Any]) -> None:
    """Make each old name importable again, and have fingerprints and states go on knowing it."""
    for module, names in _NAMES.items():
        for entry in names.split():
            old, _, tag = entry.partition("=")
            definition = getattr(tags, tag) if tag else public.get(old) or getattr(tags, old)
            tags.hashed_names.setdefault(definition, (f"seqloader.{module}", old))
            _add_name(module, old, definition)
    _add_name("sources.tables", "Column", sys.modules["seqloader.reading.tables"].Column)
    for module, names in _GONE.items():
        for old in names.split():
            _add_name(module, old, _Record)
    for tag, (attribute, upgrade) in _UPGRADES.items():
        _upgrade_on_loading(getattr(tags, tag), attribute, upgrade)
    tags.renamed_samplers.update(Shuffler="shuffle=True", InOrder="shuffle=False")
    for name in _HASHED_CODE.split():
        tags.retired_parts.update((f"the code of {name}", f"a default of {name}"))


class _Record:
    """An object of a class that is gone: the arguments that made it, and its attributes."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> Self:
        record = super().__new__(cls)
        record.arguments = arguments
        return record


def _upgrade_on_loading(cls: Any, new_attribute: str, upgrade: Callable[[State], State]) -> None:
    def set_state(self: Any, state: State) -> None:
        if new_attribute not in state:
            kept = {name: value for name, value in state.items() if type(value) is not _Record}
            state = kept | upgrade(state)
        vars(self).update(state)

    cls.__setstate__ = set_state


def _tracker(state: State) -> State:
    place = state["_place"]
    tracker = tags.EpochTracker(place.epoch + 1)
    if not place.has_begun:
        tracker.load(tags.Position(place.epoch, place.position))
    return {"_tracker": tracker}


def _device_prefetch(state: State) -> State:
    return {"_tracker": tags.EpochTracker(), "_stats": state["_stopwatch"]}


def _loader(state: State) -> State:
    if "_timeline" not in state:  # a subclass that skips `__init__`
        return {}
    old = vars(state["_timeline"])
    epochs, loaded = tags.LoaderEpochs(old["seed"]), old["loaded"]
    batches = loaded["position"].get("batches", 0) if loaded else 0
    epochs.tracker.load(tags.Position(old["next_epoch"], batches, loaded))
    vars(epochs).update({name: old[name] for name in ("datasets_epoch", "_last_seen")})
    vars(epochs).update(_was_resumed=old["was_resumed"])
    return {"_seqloader": tags.LoaderRuntime(epochs), "vectorize": True}


def _batch(state: State) -> State:
    old, first = state["fetcher"], state["_plan"].first if "_plan" in state else 0
    options = tags.BatchOptions(old.batched, old.max_errors, old.seeds, first)
    upgraded = {"options": options, "collate_fn": old.collate_fn, "_pulls": None}
    return {**upgraded, "_made_at": state.get("_made_at", "")}


def _prefetch(state: State) -> State:
    if "_workers" in state:
        first_sequence, settings = state["_workers"].arguments
        executor = tags.prefetch_executor(*settings.arguments)
    else:  # a loader's, which could be pickled only if it had no workers
        first_sequence, executor = state["sequence"], tags.make_executor(tags.ExecutorSettings())
    upgraded: State = vars(tags.Prefetch(first_sequence, executor))
    return upgraded | {"sequence": state["sequence"], "_epoch_state": state.get("_epoch")}


def _gather(state: State) -> State:
    return {"is_shard": state["label"].startswith("shard(")}


def _zip(state: State) -> State:
    return {"sequences": state["_sequences"]}


def _concat(state: State) -> State:
    return {"sequences": state["_sequences"], "offsets": state["starts"]}


# By tag: an attribute that the old objects lack, and what gives all those that they lack.
_UPGRADES: dict[str, tuple[str, Callable[[State], State]]] = {
    "Batch": ("options", _batch),
    "BatchLimit": ("_tracker", _tracker),
    "Concat": ("sequences", _concat),
    "DataLoader": ("_seqloader", _loader),
    "DevicePrefetch": ("_tracker", _device_prefetch),
    "Gather": ("is_shard", _gather),
    "Prefetch": ("executor", _prefetch),
    "Replayed": ("_tracker", _tracker),
    "SampledBatch": ("options", _batch),
    "Zip": ("sequences", _zip),
}


def _add_name(module: str, name: str, definition: Any) -> None:
    path = f"seqloader.{module}"
    if path not in sys.modules and "." in module:
        package, _, last = module.rpartition(".")
        _add_name(package, last, sys.modules.setdefault(path, ModuleType(path)))
    vars(sys.modules.setdefault(path, ModuleType(path))).setdefault(name, definition)
