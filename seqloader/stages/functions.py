"""The public stage functions. Each checks its arguments and builds one stage.

The stages' classes trust their arguments, because a loader builds them for every epoch and setting
an epoch copies them. So all that a user can get wrong is caught here, on the line that did it.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from itertools import accumulate, pairwise
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from seqloader.arrays.dataset import as_dataset
from seqloader.base.accelerators import why_not_pin
from seqloader.base.arguments import as_indices, check_callable, check_sequence, integer
from seqloader.base.messages import calling_line, name_of, type_name, warn
from seqloader.base.progress import progress_bar
from seqloader.base.seeding import SeedStream
from seqloader.base.stored import stored_as
from seqloader.batches.collate import default_collate
from seqloader.batches.convert import into_tensors, pin_memory
from seqloader.orders.mixture import Schedule
from seqloader.orders.order import ComputedIndices, Order
from seqloader.orders.seeded import permutation
from seqloader.orders.splits import apportion, assign_parts
from seqloader.reading.composites import source_name, unwrapped
from seqloader.samplers.phases import has_schedule, would_lose_schedule
from seqloader.stages.base import Gather, Stage
from seqloader.stages.batching import Batch
from seqloader.stages.joining import Concat, Zip
from seqloader.stages.mapping import Map, RandomMap, SeededMap, StarMap
from seqloader.stages.mixing import ContinuousMix, Mix, Names
from seqloader.stages.pinning import Pin
from seqloader.stages.prefetching import Prefetch
from seqloader.stages.selecting import Selection, check_selectable, label_codes
from seqloader.stages.shuffling import Shuffle
from seqloader.workers.cluster import Cluster, refuse_workers_beside_client
from seqloader.workers.executor import Executor, ExecutorSettings

Function = Callable[..., Any]
Sources = Iterable[Any] | Mapping[str, Any]
Shares = Iterable[float] | Mapping[str, float]
Weights = Shares | Mapping[int, Shares]


def smap(function: Function, *sequences: Any) -> Stage:
    """Call `function` on each item, or on the items of several sequences together.

    >>> list(smap(max, [1, 5], [3, 4]))
    [3, 5]
    """
    check_callable("function", function)
    return Map(function, _of_one_length(sequences), f"map({name_of(function)})", calling_line())


def starmap(function: Function, sequence: Any) -> Stage:
    """Call `function` with each item's parts as its arguments.

    >>> list(starmap(pow, [(2, 3), (3, 2)]))
    [8, 9]
    """
    check_callable("function", function)
    return StarMap(function, [_source(sequence)], f"starmap({name_of(function)})", calling_line())


def random_map(function: Function, sequence: Any, *, seed: int = 0) -> Stage:
    """Call `function(item, random)`, with a numpy Generator set by the seed, epoch and sample.

    >>> noisy = random_map(lambda x, random: x + random.normal(), [0, 10], seed=1)
    >>> noisy[1] == noisy[1] != 10
    True
    """
    check_callable("function", function)
    label = f"random_map({name_of(function)}, seed={seed})"
    return RandomMap(function, _source(sequence), integer("seed", seed, 0), label, calling_line())


def seeded_map(function: Function, sequence: Any, *, seed: int = 0) -> Stage:
    """Call `function(item)` with the global generators seeded by the seed, epoch and sample.

    It makes transforms that draw from Python, numpy or torch reproducible, as torchvision's do.
    The generators are put back after each call. It refuses to run on worker threads.

    >>> noisy = seeded_map(lambda x: x + np.random.normal(), [0, 10], seed=1)
    >>> noisy[1] == noisy[1] != 10
    True
    """
    check_callable("function", function)
    label = f"seeded_map({name_of(function)}, seed={seed})"
    return SeededMap(function, _source(sequence), integer("seed", seed, 0), label, calling_line())


def gather(sequence: Any, indices: Any) -> Stage:
    """The items at `indices`: integers or a mask, as a list, an array or a tensor.

    >>> list(gather("abc", [2, 0, -1])), list(gather("abc", [True, False, True]))
    (['c', 'a', 'c'], ['a', 'c'])
    """
    source = _source(sequence)
    return Gather(source, as_indices(indices, len(source)))


def szip(*sequences: Any) -> Stage:
    """Tuples of the items of sequences of one length.

    >>> list(szip("ab", [1, 2]))
    [('a', 1), ('b', 2)]
    """
    return Zip(_of_one_length(sequences))


def concat(*sequences: Any) -> Stage:
    """The sequences end to end.

    >>> list(concat("ab", [1]))
    ['a', 'b', 1]
    """
    return Concat([_source(sequence) for sequence in sequences])


def shuffle(sequence: Any, *, seed: int = 0) -> Stage:
    """The items in an order that depends only on the seed and the epoch.

    >>> sorted(shuffle("abc", seed=1))
    ['a', 'b', 'c']
    """
    if has_schedule(sequence):
        raise would_lose_schedule("shuffle()", "Leave it out, as the mix is shuffled already.")
    return Shuffle(_source(sequence), integer("seed", seed, 0))


def shard(sequence: Any, num_shards: int, index: int) -> Stage:
    """One rank's share: every `num_shards`-th item, from `index`. It has nothing to do with files.

    The shares differ in length by at most one.

    >>> list(shard("abcde", 2, 1))
    ['b', 'd']
    """
    source = _source(sequence)
    if integer("index", index, 0) >= integer("num_shards", num_shards, 1):
        raise ValueError(f"index must be less than num_shards={num_shards}, not {index}")
    positions = range(index, len(source), num_shards)
    return Gather(source, positions, f"shard({num_shards}, {index})", distinct=True, is_shard=True)


def split(
    sequence: Any, sizes: Iterable[float], *, seed: int = 0, stratify: Any = None, group: Any = None
) -> list[Stage]:
    """Disjoint random parts, by fractions or by counts, which keep their items in every epoch.

    >>> [len(part) for part in split(range(10), [0.8, 0.2])]
    [8, 2]
    >>> ["".join(part) for part in split("aaaabb", [0.5, 0.5], stratify=str)]
    ['aab', 'aab']

    Args:
        stratify: labels of which each part gets its share. Give a label for each item, the name of
            a field, or a function of an item.
        group: in the same way, labels whose items all go to one part, such as a patient's. The
            parts' sizes are then only as near as whole groups allow.
    """
    source, shares = _source(sequence), _amounts("sizes", sizes)
    counts, seed = _counts(shares, len(source)), integer("seed", seed, 0)
    check_selectable(source, "split")
    if stratify is not None or group is not None:
        labels = label_codes("stratify", stratify, source)
        groups = label_codes("group", group, source)
        assigned = assign_parts(labels, groups, counts, shares, seed)
        places = [np.flatnonzero(assigned == number) for number in range(len(counts))]
        orders, counts = list(map(Order.of, places)), list(map(len, places))
    else:
        whole = Order(functools.partial(permutation, len(source), SeedStream.SPLIT, seed))
        bounds = pairwise([0, *accumulate(counts)])
        orders = [Order(functools.partial(whole.block, *each)) for each in bounds]
    return [
        Selection(source, order, counts[number], f"split(seed={seed})[{number}]")
        for number, order in enumerate(orders)
    ]


def sfilter(predicate: Function, sequence: Any, *, progress: bool = True) -> Stage:
    """The items that pass. It reads every item now, once, to build its index.

    >>> list(sfilter(str.isupper, "aBcD", progress=False))
    ['B', 'D']
    """
    check_callable("predicate", predicate)
    source, label = _source(sequence), f"filter({name_of(predicate)})"
    check_selectable(source, "filter")
    passes = Map(lambda item: bool(predicate(item)), [source], label, calling_line())
    title = f"Filtering {source_name(source)} with {name_of(predicate)}"
    with progress_bar(title, "item", len(passes), passes, is_shown=progress) as counted:
        positions = np.flatnonzero(list(counted))
    return Selection(source, Order.of(positions), len(positions), label)


def mix(
    sequences: Sources,
    weights: Weights,
    *,
    seed: int = 0,
    length: int | None = None,
    continuous: bool = False,
    run_length: int = 1,
    with_source: bool = False,
) -> Stage:
    """A shuffled blend in which each source's share of the items follows its weight.

    A source is repeated or thinned as need be, afresh in each epoch. `length` is by default that
    of all the sources together.

    >>> sorted(mix(["a", "bbb"], [3, 1]))
    ['a', 'a', 'a', 'b']

    Args:
        sequences: a list of the sources, or a dict of them by name.
        weights: one for each source, as a list or by name. A continuous mix also takes a schedule,
            which is a dict from a number of items to the weights from then on, such as
            `{0: [9, 1], 10**6: [1, 1]}`.
        continuous: make the epochs stretches of one endless blend, which goes through all of a
            source before it starts on it again. Its order takes no memory, and its start stays the
            same if it is given a greater `length` or a longer schedule. A loader's state resumes
            in it even if its weights or its length have changed, or it has gained a source.
        run_length: how many items in a row a continuous mix takes from one source. The batch size
            times the number of ranks gives one source to each step.
        with_source: give each item as a pair with its source's number.
    """
    names, given = named_sources(sequences)
    parts, seed = list(map(_source, given)), integer("seed", seed, 0)
    sources = Concat([_numbered(*each) for each in enumerate(parts)] if with_source else parts)
    run = integer("run_length", run_length, 1)
    if has_schedule(sources):
        raise would_lose_schedule("Mixing again", "Put all the sources in one mix.")
    total = len(sources) + -len(sources) % run if length is None else integer("length", length, 0)
    if run > 1 and not continuous:
        raise ValueError("run_length needs continuous=True.")
    if total % run:
        raise ValueError(
            f"length must be a multiple of run_length, such as {total + -total % run}."
        )
    # The keys cannot tell a schedule from weights by name, as names may be numbers too.
    is_schedule = isinstance(weights, Mapping) and any(map(_are_shares, weights.values()))
    if continuous:
        phases: Any = weights if is_schedule else {0: weights}
        schedule = _schedule(phases, sources.sources, names)
        return ContinuousMix(sources, schedule, total, seed, names, run)
    if is_schedule:
        raise ValueError("A schedule of weights needs continuous=True. Or pass a list of weights.")
    return Mix(sources, apportion(_weights(weights, sources.sources, names), total), seed, names)


def _numbered(number: int, source: Any) -> Stage:
    """Pairs of each item and `number`, which is stored once and can be read by the batch."""
    zeros = ComputedIndices(np.zeros_like, range(len(source)))
    return Zip([source, Gather(np.array([number], np.int64), zeros, "source")])


def named_sources(sequences: Sources) -> tuple[Names, list[Any]]:
    """The names of a mix's sources, if they have any, and the sources."""
    if isinstance(sequences, Mapping):
        return tuple(sequences), list(sequences.values())
    if isinstance(sequences, str | bytes | Set):
        raise TypeError(
            f"mix needs a list of datasets or a dict of them by name, not a {type_name(sequences)}."
        )
    return (), list(sequences)


def batch(
    sequence: Any, batch_size: int, *, drop_last: bool = False, collate_fn: Function | None = None
) -> Stage:
    """Groups of `batch_size` items, stacked by `default_collate` unless you give a `collate_fn`.

    >>> list(batch(range(5), 2, collate_fn=list))
    [[0, 1], [2, 3], [4]]
    """
    collate = default_collate if collate_fn is None else collate_fn
    check_callable("collate_fn", collate)
    if not isinstance(drop_last, bool):
        raise TypeError(f"drop_last must be True or False, not {drop_last!r}")
    size = integer("batch_size", batch_size, 1)
    return Batch(_source(sequence), size, drop_last, collate, made_at=calling_line())


def prefetch(
    sequence: Any,
    nworkers: int | None = None,
    method: Literal["sharedmem", "thread"] | None = None,
    *,
    num_workers: int | None = None,
    worker_method: Literal["multiprocessing", "thread"] | None = None,
    max_buffered: int | None = None,
    start_hook: Callable[[], object] | None = None,
    persistent_workers: bool = False,
    client: Any = None,
) -> Prefetch:
    """The same items, computed ahead by workers when iterated. `close()` stops the workers.

    It is for a chain that you iterate yourself. A `DataLoader` does the same by its `num_workers`
    and `prefetch_factor`, and `DevicePrefetch` is what copies batches to a GPU ahead of time.

    >>> list(prefetch(range(3), 2))
    [0, 1, 2]

    Args:
        nworkers: how many processes or threads. With 0, items are computed in the training process.
        method: `"sharedmem"` for processes, which is the default, or `"thread"`.
        num_workers: the loader's name for `nworkers`.
        worker_method: the loader's name for `method`, with `"multiprocessing"` for processes.
        max_buffered: how many items may be ready or under way, by default two for each worker.
        start_hook: called with no arguments in each worker as it starts.
        persistent_workers: keep the processes for later iterations, which then see the data and
            your globals as they were at the first. Threads see any change, and are always kept.
        client: a `dask.distributed.Client`, whose workers compute the items in place of `nworkers`.
    """
    kind = _worker_kind(method, worker_method)
    if start_hook is not None:
        check_callable("start_hook", start_hook)
    if client is not None:
        refuse_workers_beside_client(nworkers or num_workers)
        limit = None if max_buffered is None else integer("max_buffered", max_buffered, 1)
        executor = cluster_executor(client, kind, limit, start_hook, persistent_workers)
        return Prefetch(_source(sequence), executor)
    nworkers = _worker_count(nworkers, num_workers)
    depth = integer(
        "max_buffered", 2 * nworkers if max_buffered is None else max_buffered, nworkers
    )
    persistent = persistent_workers or kind == "thread"
    return Prefetch(
        _source(sequence), prefetch_executor(nworkers, kind, depth, start_hook, persistent)
    )


def tensors(sequence: Any) -> Stage:
    """Each item with its numpy leaves as tensors.

    >>> tensors([{"x": np.arange(2)}])[0]
    {'x': tensor([0, 1])}
    """
    return Map(into_tensors, [_source(sequence)], "tensors", calling_line())


def pin(sequence: Any) -> Stage:
    """Each item with its tensors pinned. Without an accelerator it warns and changes nothing."""
    return Pin(_pin_if_possible, _source(sequence), calling_line())


def _worker_count(nworkers: Any, num_workers: Any) -> int:
    given = {"nworkers": nworkers, "num_workers": num_workers}
    counts = {integer(name, value, 0) for name, value in given.items() if value is not None}
    if not counts:
        raise TypeError(
            "prefetch needs a number of workers. Pass nworkers or num_workers, or a client."
        )
    if len(counts) > 1:
        raise ValueError(
            f"nworkers={nworkers} and num_workers={num_workers} are two names for one setting. "
            "Pass only one."
        )
    return counts.pop()


def _worker_kind(method: Any, worker_method: Any) -> str:
    if method not in (None, "sharedmem", "thread"):
        raise ValueError(f'method must be "sharedmem" or "thread", not {method!r}')
    if worker_method not in (None, "multiprocessing", "thread"):
        raise ValueError(
            f'worker_method must be "multiprocessing" or "thread", not {worker_method!r}'
        )
    if method and worker_method and (method == "thread") != (worker_method == "thread"):
        raise ValueError(
            f"method={method!r} and worker_method={worker_method!r} are two names for one setting. "
            "Pass only one."
        )
    return "thread" if "thread" in (method, worker_method) else "sharedmem"


def prefetch_executor(
    nworkers: int, method: str, depth: int, start_hook: Any, persistent: bool = True
) -> Executor:
    hook = start_hook and functools.partial(_without_worker_id, start_hook)
    return Executor(ExecutorSettings(nworkers, depth, method == "thread", persistent, hook))


def cluster_executor(
    client: Any, method: str, depth: int | None, start_hook: Any, persistent: bool = True
) -> Executor:
    """A prefetch's executor on a cluster. With no `depth`, it has two jobs for each worker."""
    settings = prefetch_executor(1, method, depth or 2, start_hook, persistent).settings
    return Executor(settings._replace(cluster=Cluster(client), is_depth_per_worker=not depth))


@stored_as("without_worker_id")
def _without_worker_id(hook: Callable[[], object], _: int) -> None:
    hook()


@stored_as("pin")
def _pin_if_possible(item: Any) -> Any:
    return pin_memory(item) if _can_pin() else item


@functools.cache
def _can_pin() -> bool:
    if reason := why_not_pin():
        warn(f"The pin stage does nothing here: {reason}.")
    return reason is None


def _source(sequence: Any) -> Any:
    check_sequence(sequence := as_dataset(sequence))
    return unwrapped(sequence)


def _of_one_length(sequences: Sequence[Any]) -> list[Any]:
    sources = [_source(sequence) for sequence in sequences]
    lengths = [len(source) for source in sources]
    if len(set(lengths)) != 1:
        raise ValueError(
            f"This stage needs sequences of one length, but their lengths are {lengths}"
        )
    return sources


def _amounts(name: str, given: Any) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    is_list = isinstance(given, Iterable) and not isinstance(given, Mapping | bytes | Set)
    amounts = list(given) if is_list else [None]
    if not all(isinstance(each, Real) and 0 <= float(each) < math.inf for each in amounts):
        raise ValueError(f"{name} must be a list of numbers, none of them negative, not {given!r}")
    return amounts


def _are_shares(value: object) -> bool:
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0


def _weights(given: Any, sources: Sequence[Any], names: Names) -> list[Any]:
    if isinstance(given, Mapping):
        if set(given) != set(names):
            raise ValueError(
                f"There are weights for {list(given)}, but the sources' names are {list(names)}. "
                "Pass the sources as a dict, and a weight for each name, which may be 0."
            )
        given = [given[name] for name in names]
    shares = _amounts("weights", given)
    if len(shares) != len(sources) or not any(shares):
        raise ValueError(
            f"mix needs one weight for each of its {len(sources)} sequences, and not all of them "
            f"zero. It got {shares}."
        )
    for name, source, share in zip(names or range(len(sources)), sources, shares, strict=True):
        if share and not len(source):
            raise ValueError(f"Sequence {name!r} is empty. Leave it out, or give it weight 0.")
    return shares


def _schedule(phases: Mapping[int, Shares], sources: Sequence[Any], names: Names) -> Schedule:
    if 0 not in phases:
        raise ValueError(
            "A schedule maps a number of items to the weights from then on, and starts at 0, as in "
            f"{{0: [9, 1], 1000: [1, 1]}}. This one has the keys {list(phases)}."
        )
    return sorted(
        (
            integer("a key of the schedule", start, 0),
            list(map(float, _weights(weights, sources, names))),
        )
        for start, weights in phases.items()
    )


def _counts(sizes: Iterable[float], total: int) -> list[int]:
    amounts = _amounts("sizes", sizes)
    if all(isinstance(each, Integral) for each in amounts) and sum(amounts) == total:
        return [int(each) for each in amounts]
    if math.isclose(sum(amounts), 1, rel_tol=1e-6):
        return apportion(amounts, total)
    raise ValueError(
        f"sizes must be fractions that add up to 1, or counts that add up to {total}. "
        f"{amounts} add up to {sum(amounts):g}."
    )
