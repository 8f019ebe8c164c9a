"""`Pipeline`: the stage functions as methods, so that a chain reads from left to right.

A method only calls its function, which checks the arguments and is where they are documented. The
arguments are named again so that editors can offer them. What a pipeline adds is its epoch, which
the stages that are added to it take on, and the reports.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack

import seqtools

from seqloader.arrays.dataset import as_dataset
from seqloader.base.arguments import check_callable, check_sequence, integer
from seqloader.base.stored import Stored, fields, stored_as
from seqloader.reading.composites import Wrapper, unwrapped, walk
from seqloader.stages import functions as stages
from seqloader.stages.base import Gather, Identity, iterate, outline
from seqloader.stages.epochs import added_at, at_epoch
from seqloader.stages.functions import Function
from seqloader.stages.mixing import source_counts
from seqloader.stages.prefetching import Prefetch

if TYPE_CHECKING:  # each feature is imported by the method that uses it
    from seqloader.diagnostics.profile import Profile
    from seqloader.text.packing import Overflow

Columns = str | int | Iterable[str | int] | None


class MixOptions(TypedDict, total=False):
    """The keywords of `stages.mix`."""

    seed: int
    length: int | None
    continuous: bool
    run_length: int
    with_source: bool


class PrefetchOptions(TypedDict, total=False):
    """The keywords of `stages.prefetch`."""

    num_workers: int | None
    worker_method: Literal["multiprocessing", "thread"] | None
    max_buffered: int | None
    start_hook: Callable[[], object] | None
    persistent_workers: bool
    client: Any


@stored_as("Pipeline")
class Pipeline(Wrapper, Stored, Sequence[Any]):
    """An immutable, lazy sequence. Its stages are those of `seqloader.stages`.

    >>> p = Pipeline(range(10)).map(lambda n: n * n).batch(4)
    >>> len(p), p[-1]
    (3, tensor([64, 81]))
    """

    _stored = fields(sequence="_wrapped", epoch="_epoch")

    def __init__(self, sequence: Any) -> None:
        check_sequence(sequence := as_dataset(sequence))
        self._wrapped = unwrapped(sequence)
        self._epoch: int | None = sequence._epoch if isinstance(sequence, Pipeline) else None

    def __len__(self) -> int:
        return len(self._wrapped)

    def __getitem__(self, key: Any) -> Any:
        view = Identity(self._wrapped)
        found = view[key]
        return self._then(found) if isinstance(found, Gather) and found.sequence is view else found

    def __iter__(self) -> Iterator[Any]:
        return iterate(self._wrapped, None)

    def __repr__(self) -> str:
        return outline(self)

    def _repr_html_(self) -> str:
        return outline(self)._repr_html_()

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        """The position of the first item that equals `value`."""
        return Identity(self._wrapped).index(value, start, stop)

    def map(self, function: Function) -> Pipeline:
        """Call `function` on each item."""
        return self._then(stages.smap(function, self))

    def starmap(self, function: Function) -> Pipeline:
        """Call `function` with each item's parts as its arguments."""
        return self._then(stages.starmap(function, self))

    def random_map(self, function: Function, *, seed: int = 0) -> Pipeline:
        """Call `function(item, random)`, with a numpy Generator set by seed, epoch and sample."""
        return self._then(stages.random_map(function, self, seed=seed))

    def seeded_map(self, function: Function, *, seed: int = 0) -> Pipeline:
        """Call `function(item)` with the global generators seeded by seed, epoch and sample."""
        return self._then(stages.seeded_map(function, self, seed=seed))

    def gather(self, indices: Any) -> Pipeline:
        """The items at these indices, or under this mask."""
        return self._then(stages.gather(self, indices))

    def zip(self, *others: Any) -> Pipeline:
        """Tuples of each item with its counterparts in other sequences."""
        return self._then(stages.szip(self, *others), *others)

    def concat(self, *others: Any) -> Pipeline:
        """These items, then those of other sequences."""
        result = Pipeline(stages.concat(self, *others))
        result._epoch = self._epoch  # `_then` would walk the chain, again at each turn of a loop
        return result

    def mix(self, *others: Any, weights: stages.Weights, **options: Unpack[MixOptions]) -> Pipeline:
        """`seqloader.mix` of these items and those of other sequences. Our weight comes first."""
        return mix([self, *others], weights, **options)

    def source_counts(self, stop: int | None = None) -> list[int] | dict[Hashable, int]:
        """How many items of a mix, or of its first `stop`, are from each source in this epoch.

        It is a dict by name if the sources were given as one.
        """
        stop = len(self) if stop is None else min(len(self), integer("stop", stop, 0))
        return source_counts(self, stop)

    def shuffle(self, *, seed: int = 0) -> Pipeline:
        """The items in an order that depends only on the seed and the epoch."""
        return self._then(stages.shuffle(self, seed=seed))

    def shard(self, num_shards: int, index: int) -> Pipeline:
        """One rank's share: every `num_shards`-th item, from `index`."""
        return self._then(stages.shard(self, num_shards, index))

    def split(
        self, sizes: Iterable[float], *, seed: int = 0, stratify: Any = None, group: Any = None
    ) -> list[Pipeline]:
        """Disjoint random parts, by fractions or by counts, optionally stratified or by group."""
        parts = stages.split(self, sizes, seed=seed, stratify=stratify, group=group)
        return [self._then(part) for part in parts]

    def filter(self, predicate: Function, *, progress: bool = True) -> Pipeline:
        """The items that pass. It reads every item now, once, to build its index."""
        return self._then(stages.sfilter(predicate, self, progress=progress))

    def pack_sequences(
        self,
        length: int,
        *,
        lengths: Any = None,
        overflow: Overflow = "error",
        pad_value: int = 0,
        seed: int = 0,
    ) -> Pipeline:
        """These documents in rows of `length` tokens, as `seqloader.pack_sequences` packs them."""
        from seqloader.text.packing import PackedRows

        return self._then(PackedRows(self._wrapped, length, lengths, overflow, pad_value, seed))

    def windows(
        self,
        length: int,
        stride: int | None = None,
        *,
        separator: float | None = None,
        lengths: Any = None,
        labels: bool = False,
        position_ids: bool = False,
    ) -> Pipeline:
        """The whole windows of this series or these documents, as `seqloader.windows` cuts them."""
        from seqloader.text.windows import Windows

        options = separator, lengths, labels, position_ids
        return self._then(Windows(self._wrapped, length, stride, *options))

    def batch(
        self, batch_size: int, *, drop_last: bool = False, collate_fn: Function | None = None
    ) -> Pipeline:
        """Groups of items, stacked by `default_collate` unless you give a `collate_fn`."""
        return self._then(
            stages.batch(self, batch_size, drop_last=drop_last, collate_fn=collate_fn)
        )

    def prefetch(
        self,
        nworkers: int | None = None,
        method: Literal["sharedmem", "thread"] | None = None,
        **options: Unpack[PrefetchOptions],
    ) -> Pipeline:
        """The same items, computed ahead by workers. `stages.prefetch` describes the arguments."""
        return self._then(stages.prefetch(self, nworkers, method, **options))

    def tensors(self) -> Pipeline:
        """Each item with its numpy leaves as tensors."""
        return self._then(stages.tensors(self))

    def pin(self) -> Pipeline:
        """Each item with its tensors pinned, if there is an accelerator."""
        return self._then(stages.pin(self))

    def cache(
        self,
        directory: str | os.PathLike[str],
        *,
        key: str | int | None = None,
        num_workers: int = 0,
        chunk_size: int | None = None,
        client: Any = None,
        progress: bool = True,
        max_errors: int = 0,
    ) -> Pipeline:
        """The same items from a sample cache, which `seqloader.cache` builds now if it has to."""
        from seqloader.caching.cache import cache

        work = {"num_workers": num_workers, "chunk_size": chunk_size, "client": client}
        work["max_errors"] = max_errors
        return self._then(cache(self, directory, key=key, progress=progress, **work))

    def map_to_cache(
        self,
        function: Function,
        directory: str | os.PathLike[str],
        *,
        batch_size: int = 1000,
        dtype: Any = None,
        key: str | int | None = None,
        num_workers: int = 0,
        client: Any = None,
        progress: bool = True,
        max_errors: int = 0,
    ) -> Pipeline:
        """The samples that `function` makes of each list of items, by `seqloader.map_to_cache`."""
        from seqloader.caching.batched_map import map_to_cache

        work = {"batch_size": batch_size, "num_workers": num_workers, "client": client}
        work |= {"progress": progress, "max_errors": max_errors}
        return self._then(map_to_cache(function, self, directory, dtype=dtype, key=key, **work))

    def pipe(self, function: Function, /, *args: Any, **kwargs: Any) -> Pipeline:
        """Apply a function from sequence to sequence, such as any of seqtools'.

        The pipeline goes wherever you write `...`. Otherwise it is the first argument, or for a
        function of seqtools' or seqloader's, the first sequence that it takes.

        >>> import seqtools
        >>> list(Pipeline("ab").pipe(seqtools.cycle, 3).pipe(seqtools.smap, str.upper))
        ['A', 'B', 'A']
        """
        check_callable("function", function)
        return self._then(_call_with(self, function, args, kwargs), *args, *kwargs.values())

    def epoch(self, n: int) -> Pipeline:
        """The same pipeline with that epoch's order and randomness. A new one is at epoch 0."""
        result = Pipeline(at_epoch(self._wrapped, integer("n", n, 0)))
        result._epoch = int(n)
        return result

    def epochs(self, n: int) -> Iterator[Pipeline]:
        """Epochs 0 to `n - 1` in turn. They share the workers of a persistent `prefetch`."""
        return (self.epoch(number) for number in range(integer("n", n, 0)))

    def close(self) -> None:
        """Stop the workers of every prefetch in the chain. Iterating again starts new ones."""
        for stage in walk(self):
            if isinstance(stage, Prefetch):
                stage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def describe(self, index: int = 0) -> str:
        """The structure, shapes, dtypes and bytes of one item."""
        from seqloader.diagnostics.describe import describe

        return describe(self[index], index)

    def show(self, n: int = 8) -> Any:
        """Draw the first `n` images as a labelled grid, and return the matplotlib figure."""
        from seqloader.diagnostics.show import show

        return show(self, integer("n", n, 1))

    def explain(self) -> str:
        """Which fast paths apply to this chain, and what switched the others off."""
        from seqloader.diagnostics.explain import explain

        return explain(self)

    def profile(self, n: int = 20) -> Profile:
        """Time each stage over up to `n` items, in this process, and name the bottleneck."""
        from seqloader.diagnostics.profile import profile

        return profile(self, integer("n", n, 1))

    def _then(self, stage: Any, *others: Any) -> Pipeline:
        """A pipeline that ends in `stage`, at this one's epoch. Other inputs stay at their own."""
        if self._epoch is not None:
            stage = added_at(stage, self._epoch, [self, *others])
        result = Pipeline(stage)
        result._epoch = self._epoch
        return result


def mix(
    sequences: stages.Sources, weights: stages.Weights, **options: Unpack[MixOptions]
) -> Pipeline:
    """A shuffled blend of sources by weight, as a pipeline at the epoch of the first source.

    The options are `seed`, `length`, `continuous`, `run_length` and `with_source`, which
    `stages.mix` describes.

    >>> sorted(mix(["a", "bbb"], [3, 1]))
    ['a', 'a', 'a', 'b']
    """
    names, sources = stages.named_sources(sequences)
    given = sequences if names else sources  # an iterator can be read only once
    blend = stages.mix(given, weights, **options)
    return Pipeline(sources[0])._then(blend, *sources)


def pack_sequences(
    documents: Any,
    length: int,
    *,
    lengths: Any = None,
    overflow: Overflow = "error",
    pad_value: int = 0,
    seed: int = 0,
) -> Pipeline:
    """Documents packed into rows of `length` tokens, for `model(**batch)`.

    Each row is a dict of int64 `input_ids`, `labels` and `position_ids`. A batch also has the
    arguments with which a transformers model keeps the documents apart. The seed and the epoch
    decide the order of the rows and which documents share one, but not how many rows there are.
    It is unrelated to `pack`, which makes a compact list of any samples.

    Args:
        documents: sequences of tokens, or dicts with `input_ids`. Their `labels` and other
            per-token fields are packed too. `attention_mask`, text and single numbers are not.
            A token has no label where a `completion_mask` or `assistant_masks` is 0.
        lengths: the number of tokens in each document, or the name of a field that has it. A cache
            or an Arrow dataset knows them, and shards keep them once found. Without them, any
            other dataset is read through once, now.
        overflow: whether a document longer than a row is an error, loses its end, or is split
            into pieces that are packed as documents.
        pad_value: the token that fills the rest of a row.

    >>> row = pack_sequences([[5, 6, 7], [8, 9]], 6)[0]
    >>> row["input_ids"].tolist(), row["position_ids"].tolist()
    ([8, 9, 5, 6, 7, 0], [0, 1, 0, 1, 2, 0])
    """
    return Pipeline(documents).pack_sequences(
        length, lengths=lengths, overflow=overflow, pad_value=pad_value, seed=seed
    )


def windows(
    tokens: Any,
    length: int,
    stride: int | None = None,
    *,
    separator: float | None = None,
    lengths: Any = None,
    labels: bool = False,
    position_ids: bool = False,
) -> Pipeline:
    """The whole windows of `length` steps in a series, or in documents joined end to end.

    Integers come as int64, and floats keep their dtype. Only what a batch needs is copied. For a
    past and a future from each of many time series, use `forecast_windows`.

    Args:
        tokens: a series, which is an array or a tensor along its first axis, the path of a `.npy`
            file, or a sequence of numbers. Or documents, as `pack_sequences` takes them.
        stride: the steps from the start of one window to that of the next. By default, `length`.
        separator: a token to put after each document. A series has its own, so there this only
            tells `position_ids` which token ends a document.
        lengths: the number of tokens in each document, as for `pack_sequences`.
        labels: make each window a dict of `input_ids` and `labels`, which are the same tokens.
        position_ids: make it a packed row, whose documents a model keeps apart. The positions
            start again at each document, and that token has no label.

    >>> [window.tolist() for window in windows([[1, 2, 3], [4, 5]], 3, 2, separator=0)]
    [[1, 2, 3], [3, 0, 4], [4, 5, 0]]
    """
    from seqloader.text.windows import mapped_if_path

    source = Pipeline(mapped_if_path(tokens))
    return source.windows(
        length,
        stride,
        separator=separator,
        lengths=lengths,
        labels=labels,
        position_ids=position_ids,
    )


def forecast_windows(
    series: Any,
    past: int,
    future: int,
    *,
    stride: int = 1,
    id: str | None = None,
    time: str | None = None,
    targets: Columns = None,
    past_covariates: Columns = None,
    future_covariates: Columns = None,
    static_covariates: Columns = None,
    gaps: Literal["error", "split", "ignore"] = "error",
    start: Any = None,
    stop: Any = None,
) -> Pipeline:
    """Windows of `past` steps and the `future` steps that follow, each within one series.

    An item is a dict of `id`, `past` and `future`, and `static` if there are such columns. From a
    table, the last three are dicts of columns. From arrays, `past` and `future` are arrays, with
    the targets first, then the past covariates, then the future ones. Dtypes are kept. A warning
    names the series that are too short. For plain windows of tokens, use `windows`.

    Args:
        series: a list of arrays whose first axis is time, or a table with a row for each step: a
            DataFrame, an Arrow table or any dataset of dicts. Its named columns are read now.
        stride: the steps from the start of one window to that of the next.
        id: the column that tells the series apart. Without it, a table is one series. The id of an
            array is its place in the list.
        time: the column to order each series by. Without it, the rows keep their order.
        targets: the columns to forecast. For arrays they are numbers, and by default all.
        past_covariates: columns that are known only in the past. The future never has them.
        future_covariates: columns that are known ahead, such as holidays.
        static_covariates: columns of a table that have one value for each series.
        gaps: what to do where a step takes over 1.5 times as long as the table's shortest: refuse,
            cut no window across it, or take each row as one step.
        start: the time at which the futures begin. A past may reach further back.
        stop: the time before which the windows end. Give one time as `stop` for training and as
            `start` for validation. With no time column, both count steps as a slice does.

    >>> pairs = forecast_windows([[1, 2, 3], [4, 5, 6, 7]], 2, 1)
    >>> [(int(pair["id"]), pair["past"].tolist(), pair["future"].tolist()) for pair in pairs]
    [(0, [1, 2], [3]), (1, [4, 5], [6]), (1, [5, 6], [7])]
    """
    from seqloader.series.steps import Roles
    from seqloader.series.windows import ForecastWindows, as_names

    named = map(as_names, [targets, past_covariates, future_covariates, static_covariates])
    roles = Roles(id, time, *named)
    return Pipeline(ForecastWindows(series, (past, future), stride, roles, gaps, start, stop))


def prefetch(
    sequence: Any,
    nworkers: int | None = None,
    method: Literal["sharedmem", "thread"] | None = None,
    **options: Unpack[PrefetchOptions],
) -> Pipeline:
    """A pipeline of the same items, which workers compute ahead while it is iterated.

    A `DataLoader` has `num_workers` and `prefetch_factor` for that, and `DevicePrefetch` is what
    copies batches to a GPU. The options are `num_workers`, `worker_method`, `max_buffered`,
    `start_hook`, `persistent_workers` and `client`, which `stages.prefetch` describes.

    >>> list(prefetch(range(3), 2))
    [0, 1, 2]
    """
    return Pipeline(sequence).prefetch(nworkers, method, **options)


# The functions of seqtools' and ours whose first argument is not a sequence. `pipe` puts the
# pipeline second for those that take a function first, and at the head of the list for the others.
_TAKE_A_FUNCTION = (
    *(seqtools.smap, seqtools.starmap),
    *(stages.smap, stages.starmap, stages.random_map, stages.seeded_map, stages.sfilter),
)
_TAKE_A_LIST = (seqtools.collate, seqtools.concatenate, stages.mix, mix)


def _call_with(
    pipeline: Pipeline, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call `function` with the pipeline in place of `...`, or else as its first sequence."""
    if not any(map(_has_placeholder, (*args, *kwargs.values()))):
        if _takes_a_function(function):
            args = (*args[:1], ..., *args[1:])
        else:
            args = ([..., *args],) if function in _TAKE_A_LIST else (..., *args)

    def fill(argument: Any) -> Any:
        if argument is ...:
            return pipeline
        return [fill(each) for each in argument] if _has_placeholder(argument) else argument

    function = _seqtools_prefetch if function is seqtools.prefetch else function
    return function(*map(fill, args), **{name: fill(value) for name, value in kwargs.items()})


def _takes_a_function(function: Function) -> bool:
    from seqloader.caching.batched_map import map_to_cache

    return function in _TAKE_A_FUNCTION or function is map_to_cache


def _has_placeholder(argument: Any) -> bool:
    return argument is ... or (type(argument) in (list, tuple) and any(e is ... for e in argument))


def _seqtools_prefetch(
    sequence: Any, nworkers: int = 0, method: str = "thread", max_buffered: int = 10, **rest: Any
) -> Prefetch:
    """Our `prefetch`, with seqtools' defaults. Theirs starts at once, and stays at one epoch."""
    nworkers = nworkers if nworkers > 0 else max(1, (os.cpu_count() or 1) + nworkers)
    ours: Any = "sharedmem" if method == "process" else method
    depth = max(nworkers, max_buffered)
    return stages.prefetch(sequence, nworkers, ours, max_buffered=depth, **rest)
