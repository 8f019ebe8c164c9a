"""Turning the attributes in the pickles of bd31887 and 3346460 into today's fields.

Those releases pickled each object's private attributes, and the private objects in them. The
latter load as the stand-ins below, and `base.stored` passes each holder's state to `upgrade`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

State = dict[str, Any]


class Record:
    """Stands for an object of a class that is gone: its arguments, and its attributes."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> Self:
        record = super().__new__(cls)
        record.arguments = arguments
        return record


class Arguments:
    """Stands for a named tuple or a function, and gives just the arguments that it was given."""

    def __new__(cls, *arguments: Any) -> Any:
        return arguments

    @staticmethod
    def of(argument: Any) -> Any:
        """An `Order` was pickled as `Order.of(indices)`, and an `Adviser` likewise."""
        return argument


def upgrade(tag: str, state: State) -> tuple[State | None, State]:
    """The fields in an old state of the class with this tag, and the attributes that are left."""
    if tag not in _UPGRADES:
        return None, state
    names, finish = _UPGRADES[tag]
    fields = {name.lstrip("_"): state.pop(name) for name in names.split() if name in state}
    return fields | finish(fields), state


def _nothing_more(old: State) -> State:
    return {}


def _renamed(**old_names: str) -> Callable[[State], State]:
    return lambda old: {new: old[name] for new, name in old_names.items() if name in old}


def _gather(old: State) -> State:
    return {"indices": old["indexes"], "is_shard": old["label"].startswith("shard(")}


def _mix(old: State) -> State:
    starts, counts, _ = old["draw"].args
    blocks = old["draw"].keywords.get("blocks", ())
    return {"indices": old["indexes"], "starts": starts, "counts": counts, "blocks": blocks}


def _continuous_mix(old: State) -> State:
    mixture = vars(old["mixture"])
    starts = mixture["_starts"].tolist()
    return {"starts": starts, "blocks": list(map(mixture["_blocks"].get, range(len(starts) - 1)))}


def _batch(old: State) -> State:
    if "fetcher" not in old:
        names = "batched", "max_errors", "seeds", "first", "vectorize"
        return {"options": dict(zip(names, old["options"], strict=True))}
    fetcher, first = old["fetcher"], old["plan"][3] if "plan" in old else 0  # of bd31887
    options = {name: getattr(fetcher, name) for name in ("batched", "max_errors", "seeds")}
    options |= {"first": first, "vectorize": True}
    return {"options": options, "collate_fn": fetcher.collate_fn, "made_at": old.get("made_at", "")}


def _prefetch(old: State) -> State:
    if "has_fixed_epoch" in old:
        [values] = old["executor"]
        names = "num_workers depth threads persistent start_hook base_seed in_order timeout "
        names += "multiprocessing_context any_worker"
        return {"settings": dict(zip(names.split(), values, strict=False))}
    if "workers" not in old:  # of a loader of bd31887, which could be pickled only without workers
        return {"settings": {}, "has_fixed_epoch": False}
    num_workers, method, depth, hook = old["workers"][1]
    settings = {"num_workers": num_workers, "depth": depth, "threads": method == "thread"}
    settings |= {"persistent": True, "start_hook": hook and partial(without_worker_id, hook)}
    return {"settings": settings, "has_fixed_epoch": False}


def without_worker_id(hook: Callable[[], object], worker_id: int) -> None:
    """Calls the `start_hook` of a prefetch of bd31887. Pickles name this function."""
    hook()


def _windows(old: State) -> State:
    column = vars(old["column"])
    return {"column": tuple(map(column.get, ("row_type", "row_shape", "dtype", "view_dtype")))}


def _array_dataset(old: State) -> State:
    names = old["arrange"].args[1] if isinstance(old["arrange"], partial) else None
    return {"names": names}


def _stream_batch(old: State) -> State:
    # The start of bd31887 had the epoch in front.
    return {"start": old["start"][-4:], "first_states": old.get("first_states", {})}


_ORDER = "sequence label indexes"
_MAP = "f sequences stack label _made_at"
_BATCH = (
    "sequence collate_fn options fetcher label _plan _made_at _reading _generators _fetch_ahead"
)
_BY_LENGTH = "_times_set _shortfalls _checksum"
_TOKENS = "sequence label _reader _lengths"
_SPANS = "_length _values _offsets"
_INDICES = _renamed(indices="indexes")

# By tag: the attributes that those releases gave it, each of which is the field of that name
# without its underscore, and what gives the other fields.
_UPGRADES: dict[str, tuple[str, Callable[[State], State]]] = {
    tag: (names, finish)
    for tags, names, finish in [
        ("Pipeline", "_wrapped _epoch", _renamed(sequence="wrapped")),
        ("Identity", "sequence", _nothing_more),
        ("Gather SamplerGather", f"{_ORDER} distinct", _gather),
        ("Shuffle", f"{_ORDER} _length seed _blocks is_shuffled_in_lanes", _INDICES),
        ("Selection", f"{_ORDER} _length _kept", _INDICES),
        ("Mix", f"{_ORDER} _length seed names _draw is_shuffled_in_lanes", _mix),
        (
            "ContinuousMix",
            f"{_ORDER} _length _seed names _schedule _mixture _start is_shuffled_in_lanes",
            _continuous_mix,
        ),
        ("Map StarMap Pin Unpack LoaderTensors", _MAP, _renamed(function="f")),
        ("RandomMap SeededMap", f"{_MAP} _seed _epoch _rank", _renamed(function="f")),
        ("Zip Concat", "_sequences starts", _nothing_more),
        ("Batch", f"{_BATCH} batch_size drop_last pad", _batch),
        ("SampledBatch", f"{_BATCH} sampler _pulls", _batch),
        (
            "StreamBatch",
            "sequence label collate_fn _collate_fn _size _drop_last _start _seeds _first_states "
            "first_worker _collator _generators _samples _read _made _may_be_finished "
            "_takes_checkpoints _holds_loaded_state _checkpointed_at _next_checkpoint_time "
            "_checkpoint_seconds _may_be_spent _is_marking _marked_at _next_mark",
            _stream_batch,
        ),
        (
            "Prefetch",
            "sequence label executor has_fixed_epoch _factory _epoch_state reads_ahead "
            "settings _workers _epoch _executor _under_way",
            _prefetch,
        ),
        (
            "PackedRows",
            f"{_TOKENS} _length _overflow _pad_value _seed _epoch _plan _tokens",
            _nothing_more,
        ),
        ("Windows", f"{_TOKENS} _stride _column _count _separator", _windows),
        ("BestFit", "_first_rows _each _first_ranks _bounds _steps _offsets", _nothing_more),
        ("ComputedIndices", "_lookup _positions _window", _nothing_more),
        ("LaneOrder", "_members _keys _lanes _windows _ends _shifts", _nothing_more),
        ("ChunkSampler shuffle=True shuffle=False", "_times_set", _nothing_more),
        ("ShardSampler", "_times_set _given", _nothing_more),
        ("SortSampler", _BY_LENGTH, _nothing_more),
        ("SortishSampler", f"{_BY_LENGTH} _given", _nothing_more),
        ("TokenBatchSampler", f"{_BY_LENGTH} _given _starts _longest", _nothing_more),
        ("ArrayDataset", "_columns _arrange _length", _array_dataset),
        (
            "ImageFolder",
            "_seqloader_cache _seqloader_decode",
            _renamed(image_cache="seqloader_cache", decode="seqloader_decode"),
        ),
        ("HeldRows", "_length _sequence", _nothing_more),
        ("ArrayRows ForeignRows", "_length _array _adviser", _nothing_more),
        ("Packed", "_root _length", _nothing_more),
        ("Records", "_columns _arrange _length", _nothing_more),
        ("Nones", "_length", _nothing_more),
        ("Fixed", "_length values row_type disguised _adviser", _nothing_more),
        ("Ragged Texts Pickles", f"{_SPANS} _shapes _dtype row_type", _nothing_more),
        ("Sequences", "_length items extents _cls", _nothing_more),
        ("Union", "_length _variants _tags _places", _nothing_more),
        ("Objects", "_length _parts _name _classes _cls", _nothing_more),
    ]
    for tag in tags.split()
}
